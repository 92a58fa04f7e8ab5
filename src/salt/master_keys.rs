//! The master key, the signing key and the signature in a Salt master's key folder.
//!
//! Files are carried byte for byte: minions compare the public key as text.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use zeroize::Zeroizing;

use super::Observer;
use crate::crypto::{Backend, PrivateKey, PrivateKeyError, PubSig, PublicKey, pub_key_text};
use crate::files;
use crate::secrets::master_files::{
    KeyPair, MASTER, MAX_FILE_BYTES, MasterKeySettings, SIGNATURE_FILE, SIGNING,
};
use crate::store::Folder;
use crate::text::Escaped;

type Bytes = Zeroizing<Vec<u8>>;

/// A key pair whose halves, as far as they can be opened, belong together.
pub(super) struct Pair {
    pub names: KeyPair,
    pub key: PublicKey,
    pub public: Bytes,
    pub private: Option<Bytes>,
    /// The private key has a passphrase, and that is not at hand.
    pub locked: bool,
}

/// All that a master presents to its minions.
pub(super) struct MasterKeys {
    pub master: Pair,
    pub signing: Option<Pair>,
    pub signature: Option<Bytes>,
}

impl Pair {
    /// Reads the pair whose private key is `private`, if either half is there.
    pub(super) fn read(
        names: KeyPair,
        private: &Path,
        settings: &MasterKeySettings,
    ) -> anyhow::Result<Option<Self>> {
        let (private_path, public_path) =
            (resolve(private), resolve(&private.with_extension("pub")));
        let (private, public) = (read(&private_path)?, read(&public_path)?);
        let passphrase = names.passphrase(settings.passphrase_file_of(names))?;
        let passphrase = passphrase.as_deref().map(String::as_str);
        let locked = passphrase.is_none()
            && public.is_some()
            && private.as_ref().is_some_and(|pem| {
                let opened = PrivateKey::from_pem(pem, None, settings.backend);
                matches!(opened, Err(PrivateKeyError::NeedsPassphrase))
            });
        let opened = (private.as_ref().filter(|_| !locked))
            .map(|pem| names.open(&private_path, pem, passphrase, settings.backend))
            .transpose()?;
        let public = match (public, &opened) {
            (Some(public), _) => public,
            (None, Some(opened)) => opened.public().to_pem()?.into_bytes().into(),
            (None, None) => return Ok(None),
        };
        let shown = Escaped::path(&public_path);
        let key = PublicKey::from_pem(&public).with_context(|| shown.to_string())?;
        ensure!(
            opened.is_none_or(|opened| *opened.public() == key),
            "{shown} is not the public half of {}; restore the one that is wrong",
            Escaped::path(&private_path)
        );
        Ok(Some(Self { names, key, public, private, locked }))
    }
}

impl MasterKeys {
    pub(super) fn read(
        pki: &Path,
        settings: &MasterKeySettings,
        observer: &impl Observer,
    ) -> anyhow::Result<Self> {
        let list = || pki.read_dir()?.map(|entry| Ok(entry?.path())).collect();
        let paths: std::io::Result<BTreeSet<PathBuf>> = list();
        let paths = paths.with_context(|| format!("cannot read {}", pki.display()))?;
        let ending = |end: &str| -> Vec<&PathBuf> {
            let ends =
                |path: &&PathBuf| path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes());
            paths.iter().filter(ends).collect()
        };
        let signing_path = pki.join(SIGNING.private);
        let mut private_keys = ending(".pem");
        private_keys.retain(|path| **path != signing_path);

        // Salt 3008 names these files after the master's id.
        let has_minions = pki.join(Folder::Accepted.salt_name()).exists();
        let master_path = match private_keys[..] {
            [only] if has_minions => only.clone(),
            _ => pki.join(MASTER.private),
        };
        let master = Pair::read(MASTER, &master_path, settings)?;
        let Some(master) = master.filter(|master| master.private.is_some()) else {
            bail!(
                "{} holds no {}; name the master's pki_dir, such as /etc/salt/pki/master",
                pki.display(),
                MASTER.private
            );
        };
        let signatures = ending("_pubkey_signature");
        let signature_path = match signatures[..] {
            [only] => only.clone(),
            _ => pki.join(SIGNATURE_FILE),
        };
        let used = [&master_path, &signing_path, &signature_path].map(|path| resolve(path));
        for path in private_keys.iter().chain(&signatures) {
            if !used.contains(&resolve(path)) {
                observer.warn(format!(
                    "{}: left out; if minions rely on it, import a copy of the folder in which it \
                     is called {}, {} or {SIGNATURE_FILE}",
                    Escaped::path(path),
                    MASTER.private,
                    SIGNING.private
                ));
            }
        }
        let signing = Pair::read(SIGNING, &signing_path, settings)?;
        let keys = Self { master, signing, signature: read(&resolve(&signature_path))? };
        if let Some(problem) = keys.signature_problem(settings.backend) {
            observer.warn(format!("{}: {problem}", Escaped::path(&signature_path)));
        }
        Ok(keys)
    }

    fn signature_problem(&self, backend: Backend) -> Option<&'static str> {
        let signature = self.signature.as_ref()?;
        let Some(signing) = &self.signing else {
            return Some("serve needs master_sign.pub to check it; copy that from any minion");
        };
        let signer = signing.key.ready(backend).ok();
        let checked = (signer.zip(pub_key_text(&self.master.public)))
            .and_then(|(signer, pub_key)| PubSig::precomputed(signature, &signer, &pub_key));
        checked.is_none().then_some(
            "it does not match the master public key as that is sent, so serve will refuse to use \
             it; remove it from the state folder and run `saltgate key --gen-signature`",
        )
    }
}

/// Salt 3008 links by absolute path, which in a copy of the folder leads out of the copy.
fn resolve(path: &Path) -> PathBuf {
    let target = path.read_link().ok();
    let sibling = target.and_then(|target| Some(path.with_file_name(target.file_name()?)));
    let is_file = |sibling: &PathBuf| sibling.symlink_metadata().is_ok_and(|file| file.is_file());
    sibling.filter(is_file).unwrap_or_else(|| path.to_owned())
}

/// A broken link is an error, not an absent file.
fn read(path: &Path) -> anyhow::Result<Option<Bytes>> {
    let file = files::optional(path.symlink_metadata())
        .and_then(|found| found.map(|_| files::read(path, MAX_FILE_BYTES)).transpose());
    let file = file.with_context(|| format!("cannot read {}", Escaped::path(path)))?;
    Ok(file.map(|file| file.bytes.into()))
}
