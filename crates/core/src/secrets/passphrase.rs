//! Passphrases are bytes. Earlier releases took them as text, and their keys still open.

use std::path::Path;

use anyhow::ensure;
use saltgate_proto::crypto::{Backend, PrivateKey, PrivateKeyError};

use crate::os::files::{self, Secret};

/// The longest passphrase that OpenSSL and AWS-LC open a key with.
const MAX_BYTES: usize = 1023;

pub struct Passphrase {
    secret: Secret,
    is_from_file: bool,
}

/// How a key's file is protected, compared with the passphrase that was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protection {
    AsAsked,
    /// It was never encrypted, as after an import.
    None,
    /// An earlier release made it in clear, since it took the passphrase as unset.
    Ignored,
    /// An earlier release encrypted it with the passphrase as mangled text.
    Mangled,
}

impl Passphrase {
    pub(super) fn read(
        setting: &str,
        file: Option<&Path>,
        variable: &str,
    ) -> anyhow::Result<Option<Self>> {
        let secret = files::secret(setting, file, variable)?;
        Ok(secret.map(|secret| Self { secret, is_from_file: file.is_some() }))
    }

    /// The bytes to encrypt a key with, unless that key could not be opened again.
    pub(super) fn for_writing(&self) -> anyhow::Result<&[u8]> {
        let bytes = &self.secret.bytes;
        ensure!(
            !bytes.contains(&0) && bytes.len() <= MAX_BYTES,
            "a passphrase must have no NUL byte and at most {MAX_BYTES} bytes; make one with \
             `openssl rand -base64 32`"
        );
        Ok(bytes)
    }

    pub(super) fn open(
        &self,
        pem: &[u8],
        backend: Backend,
    ) -> Result<(PrivateKey, Protection), PrivateKeyError> {
        let with = |passphrase: &[u8]| PrivateKey::from_pem(pem, Some(passphrase), backend);
        let Secret { bytes, mangled } = &self.secret;
        match (PrivateKey::from_pem(pem, None, backend), mangled) {
            (Ok(key), Some(_)) if !self.is_from_file => Ok((key, Protection::Ignored)),
            (Ok(key), _) => Ok((key, Protection::None)),
            (Err(PrivateKeyError::NeedsPassphrase), _) => match (with(bytes), mangled) {
                (Err(PrivateKeyError::WrongPassphrase), Some(mangled)) if self.is_from_file => {
                    Ok((with(mangled.as_bytes())?, Protection::Mangled))
                }
                (opened, _) => Ok((opened?, Protection::AsAsked)),
            },
            (Err(error), _) => Err(error),
        }
    }

    /// The file `pem` again, encrypted with the true bytes, and checked to open with them.
    pub(super) fn encrypt_anew(
        &self,
        pem: &[u8],
        key: &PrivateKey,
    ) -> anyhow::Result<zeroize::Zeroizing<Vec<u8>>> {
        let old = self.secret.mangled.as_ref().map(|mangled| mangled.as_bytes());
        let new = PrivateKey::encrypt_pem(
            pem,
            old.filter(|_| self.is_from_file),
            Some(self.for_writing()?),
        )?;
        let (opened, protection) = self.open(&new, key.backend())?;
        ensure!(
            protection == Protection::AsAsked && opened.public() == key.public(),
            "the new file does not open"
        );
        Ok(new)
    }
}
