//! `--gen-keys` and `--gen-signature`. Neither writes over a file.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{self, MASTER, MAX_FILE_BYTES, SIGNATURE_FILE, SIGNING};
use saltgate_core::state::Disk;
use saltgate_proto::crypto::{
    Backend, Fingerprint, Hash, PRIVATE_KEY_BITS, PrivateKey, PubSig, PublicKey, pub_key_text,
};
use saltgate_proto::id::MinionId;
use zeroize::Zeroizing;

use super::arguments::{Generation, SigningAlgorithm};
use crate::cli::say;
use crate::config::Config;

pub(super) fn key_pair(name: &str, options: &Generation) -> anyhow::Result<()> {
    let name = MinionId::stored(name.as_bytes())
        .context("--gen-keys takes a minion id; give the folder with --gen-keys-dir")?;
    let folder = &options.gen_keys_dir;
    let [private, public] = ["pem", "pub"].map(|end| folder.join([name.as_str(), end].join(".")));
    [&private, &public].into_iter().try_for_each(|path| ensure_free(path))?;
    let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))?;

    let bits = options.keysize.map_or(*PRIVATE_KEY_BITS.start(), usize::from);
    let pem = PrivateKey::generate_pem(bits, None)?;
    let text = PrivateKey::from_pem(&pem, None, Backend::default())?.public().to_pem()?;
    write_new(&private, &pem, 0o400)?;
    write_new(&public, text.as_bytes(), 0o644).inspect_err(|_| drop(fs::remove_file(&private)))?;
    let fingerprint = Fingerprint::of_file(text.as_bytes()).context("the new key is not PEM")?;
    say(format!("Wrote {} and {}.", private.display(), public.display()));
    say(format!("{name}.pub:  {fingerprint}"));
    Ok(())
}

pub(super) fn signature(config: &Config, options: &Generation) -> anyhow::Result<()> {
    let state_dir = config.state_dir();
    let in_state = |given: &Option<PathBuf>, name| given.clone().unwrap_or(state_dir.join(name));
    let target = options.signature_path.as_ref().unwrap_or(&state_dir).join(SIGNATURE_FILE);
    ensure_free(&target)?;
    let public = in_state(&options.public, MASTER.public);
    let file = read(&public).context("no key to sign; name one with --pub")?;
    PublicKey::from_pem(&file).with_context(|| public.display().to_string())?;
    let pub_key = pub_key_text(&file).context("the key to sign is not PEM")?;

    let signer = signing_key(config, options, &in_state(&options.private, SIGNING.private))?;
    let signatures = PubSig::sign(&signer, &pub_key)?;
    let hash = match options.signing_algorithm {
        SigningAlgorithm::Sha1 => Hash::Sha1,
        SigningAlgorithm::Sha224 => Hash::Sha224,
    };
    let signature = signatures.text(hash.into()).as_bytes();
    if options.signature_path.is_some() {
        write_new(&target, signature, 0o644)?;
    } else {
        let disk = Disk::open_state(&state_dir)?;
        keep_signer(&disk, signer.public())?;
        disk.add_file(SIGNATURE_FILE, signature)?;
    }
    say(format!("Wrote {}.", target.display()));
    say(master_files::PUB_SIG_NOTICE);
    Ok(())
}

fn signing_key(config: &Config, options: &Generation, path: &Path) -> anyhow::Result<PrivateKey> {
    let mut settings = config.master_key();
    settings.bits = options.keysize.map_or(settings.bits, usize::from);
    let passphrase_file = settings.signing_passphrase_file.as_deref();
    if options.auto_create && options.private.is_none() {
        let disk = Disk::open_state(&config.state_dir())?;
        return Ok(SIGNING.open_or_make(&disk, &settings, passphrase_file)?.0);
    }
    let pem = read(path).context("no signing key; name one with --priv, or add --auto-create")?;
    let passphrase = SIGNING.passphrase(passphrase_file)?;
    SIGNING.open(path, &pem, passphrase.as_ref(), settings.backend)
}

/// The daemon checks the signature against master_sign.pub, and does not start if that fails.
fn keep_signer(disk: &Disk, signer: &PublicKey) -> anyhow::Result<()> {
    let Some(file) = master_files::read(disk, SIGNING.public)? else {
        return Ok(disk.add_file(SIGNING.public, signer.to_pem()?.as_bytes())?);
    };
    ensure!(
        PublicKey::from_pem(&file.bytes).as_ref() == Ok(signer),
        "{} in the state folder is not the public half of the signing key; remove it, or write \
         the signature elsewhere with --signature-path",
        SIGNING.public
    );
    Ok(())
}

fn read(path: &Path) -> anyhow::Result<Zeroizing<Vec<u8>>> {
    let file = files::read(path, MAX_FILE_BYTES).with_context(|| path.display().to_string())?;
    Ok(Zeroizing::new(file.bytes))
}

fn ensure_free(path: &Path) -> anyhow::Result<()> {
    ensure!(path.symlink_metadata().is_err(), "{} exists; remove it first", path.display());
    Ok(())
}

fn write_new(path: &Path, bytes: &[u8], mode: u32) -> anyhow::Result<()> {
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
        let written = file.write_all(bytes).and_then(|()| file.sync_all());
        written.inspect_err(|_| drop(fs::remove_file(path)))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
