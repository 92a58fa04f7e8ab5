//! A stock master's own keys, read where they are. Nothing is ever made or changed here.

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{MASTER, MAX_FILE_BYTES, SIGNATURE_FILE};
use saltgate_proto::crypto::{Backend, MasterKey, PrivateKey, PubSig, PublicKey, pub_key_text};
use zeroize::Zeroizing;

use crate::engine::Hello;
use crate::settings::{MasterSettings, Passphrase};

/// What the master that said `hello` presents to minions.
pub fn load(
    settings: &MasterSettings,
    hello: &Hello,
    backend: Backend,
) -> anyhow::Result<MasterKey> {
    let read = |name: &str| {
        let path = settings.pki_dir.join(name);
        let file = files::read(&path, MAX_FILE_BYTES).with_context(|| path.display().to_string());
        file.map(|file| Zeroizing::new(file.bytes))
    };
    let private = |name: &str, passphrase: &Option<Passphrase>| {
        let passphrase = passphrase.as_ref().map(|passphrase| passphrase.0.as_bytes());
        PrivateKey::from_pem(&read(name)?, passphrase, backend).with_context(|| name.to_owned())
    };
    // From 3008 the files are named for the master, and the old names are only links.
    let stem = hello.id.strip_suffix("_master").unwrap_or(&hello.id);
    let [pem, public] = match hello.is_3008() {
        true => ["pem", "pub"].map(|end| format!("{stem}.{end}")),
        false => [MASTER.private, MASTER.public].map(String::from),
    };
    let (key, public_file) = (private(&pem, &settings.key_pass)?, read(&public)?);
    ensure!(
        PublicKey::from_pem(&public_file).as_ref() == Ok(key.public()),
        "{public} is not the public half of {pem}"
    );
    let pub_key = pub_key_text(&public_file).context("the public key is not PEM")?;

    let signer = &settings.master_sign_key_name;
    let pub_sig = match (settings.master_sign_pubkey, settings.master_use_pubkey_signature) {
        (false, _) => None,
        (true, false) => Some(PubSig::sign(
            &private(&format!("{signer}.pem"), &settings.signing_key_pass)?,
            &pub_key,
        )?),
        (true, true) => {
            let default = || {
                if hello.is_3008() {
                    format!("{}_pubkey_signature", hello.id)
                } else {
                    SIGNATURE_FILE.into()
                }
            };
            let name = settings.master_pubkey_signature.clone().unwrap_or_else(default);
            let signer = PublicKey::from_pem(&read(&format!("{signer}.pub"))?)?.ready(backend)?;
            let checked = PubSig::precomputed(&read(&name)?, &signer, &pub_key);
            Some(
                checked.with_context(|| {
                    format!("{name} does not match the public key as it is sent")
                })?,
            )
        }
    };
    Ok(MasterKey { key, pub_key, pub_sig })
}
