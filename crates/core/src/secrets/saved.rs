//! The master's files as they are saved, checked without being changed or put to use.

use std::path::Path;

use anyhow::{Context, ensure};
use saltgate_proto::crypto::{
    Backend, PrivateKey, PrivateKeyError, PubSig, PublicKey, pub_key_text,
};
use saltgate_proto::text::Escaped;
use zeroize::Zeroizing;

use super::master_files::{KeyPair, MAX_FILE_BYTES, MasterKeySettings};
use crate::os::files;

/// A file's content, wiped when dropped.
pub type Bytes = Zeroizing<Vec<u8>>;

/// A key pair whose halves, as far as they can be opened, belong together.
pub struct SavedPair {
    pub names: KeyPair,
    pub key: PublicKey,
    /// The public file, or what it would hold.
    pub public: Bytes,
    pub private: Option<Bytes>,
    /// The private key has a passphrase, and that is not at hand.
    pub locked: bool,
}

impl SavedPair {
    pub fn in_folder(
        names: KeyPair,
        folder: &Path,
        settings: &MasterKeySettings,
    ) -> anyhow::Result<Option<Self>> {
        Self::read(names, &folder.join(names.private), &folder.join(names.public), settings)
    }

    /// Reads a pair, if either half is there.
    pub fn read(
        names: KeyPair,
        private_path: &Path,
        public_path: &Path,
        settings: &MasterKeySettings,
    ) -> anyhow::Result<Option<Self>> {
        let (private, public) = (read(private_path)?, read(public_path)?);
        let passphrase = names.passphrase(settings.passphrase_file_of(names))?;
        let passphrase = passphrase.as_ref();
        let locked = passphrase.is_none()
            && public.is_some()
            && private.as_ref().is_some_and(|pem| {
                let opened = PrivateKey::from_pem(pem, None, settings.backend);
                matches!(opened, Err(PrivateKeyError::NeedsPassphrase))
            });
        let opened = (private.as_ref().filter(|_| !locked))
            .map(|pem| names.open(private_path, pem, passphrase, settings.backend))
            .transpose()?;
        let public = match (public, &opened) {
            (Some(public), _) => public,
            (None, Some(opened)) => opened.public().to_pem()?.into_bytes().into(),
            (None, None) => return Ok(None),
        };
        let shown = Escaped::path(public_path);
        let key = PublicKey::from_pem(&public).with_context(|| shown.to_string())?;
        ensure!(
            opened.is_none_or(|opened| *opened.public() == key),
            "{shown} is not the public half of {}; restore the one that is wrong",
            Escaped::path(private_path)
        );
        Ok(Some(Self { names, key, public, private, locked }))
    }

    /// Checks a precomputed signature of this public key. The error is a problem and its remedy.
    pub fn check_signature(
        &self,
        signature: &[u8],
        signing: Option<&Self>,
    ) -> Result<(), (&'static str, &'static str)> {
        let signing = signing.ok_or((
            "the daemon cannot check it without master_sign.pub",
            "copy that file from a minion to the state folder",
        ))?;
        let signer = signing.key.ready(Backend::default()).ok();
        let checked = (signer.zip(pub_key_text(&self.public)))
            .and_then(|(signer, pub_key)| PubSig::precomputed(signature, &signer, &pub_key));
        checked.map(drop).ok_or((
            "it does not match the master public key as that is sent, so the daemon will not use it",
            "remove it from the state folder and run `saltgate key --gen-signature`",
        ))
    }
}

/// Reads a key or a signature. A broken link is an error, not an absent file.
pub fn read(path: &Path) -> anyhow::Result<Option<Bytes>> {
    let file = files::optional(path.symlink_metadata())
        .and_then(|found| found.map(|_| files::read(path, MAX_FILE_BYTES)).transpose());
    let file = file.with_context(|| format!("cannot read {}", Escaped::path(path)))?;
    Ok(file.map(|file| file.bytes.into()))
}
