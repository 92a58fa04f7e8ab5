//! Fingerprints in each of Salt's hash types. Everywhere else, saltgate knows a key by SHA-256.

use std::collections::HashSet;

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use saltgate_core::state::Folder;
use saltgate_core::store::{Selection, Store};
use saltgate_proto::crypto::{Fingerprint, Pem};
use saltgate_proto::text::{self, Escaped};
use sha2::Digest;
use zeroize::Zeroizing;

use crate::deployment::Deployment;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum HashType {
    Md5,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

/// A fingerprint as an operator has typed it. Its length tells its type.
#[derive(Clone)]
pub(super) struct AnyFingerprint(HashType, Vec<u8>);

impl HashType {
    /// The `hash_type` of the master, if there is one, or else Salt's default.
    pub(super) fn of(deployment: &Deployment) -> anyhow::Result<Self> {
        let Some(name) = deployment.master()?.and_then(|master| master.hash_type.as_ref()) else {
            return Ok(Self::Sha256);
        };
        Self::from_str(name, true).map_err(|_| {
            anyhow!(
                "saltgate cannot make fingerprints with the master's hash_type, {}; choose another \
                 with --hash-type, or use salt-key",
                Escaped(name.as_bytes())
            )
        })
    }

    /// As Salt prints it, if the file holds PEM.
    pub(super) fn show(self, file: &[u8]) -> Option<String> {
        let digits = hex::encode(self.of_file(file)?);
        let pairs = (0..digits.len()).step_by(2).map(|at| &digits[at..at + 2]);
        Some(Vec::from_iter(pairs).join(":"))
    }

    fn of_file(self, file: &[u8]) -> Option<Vec<u8>> {
        let text = Zeroizing::new(text::decode(file).into_owned());
        Some(self.digest(Zeroizing::new(Pem::find(&text)?.body()).as_bytes()))
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::Md5 => md5::Md5::digest(bytes).to_vec(),
            Self::Sha1 => sha1::Sha1::digest(bytes).to_vec(),
            Self::Sha224 => sha2::Sha224::digest(bytes).to_vec(),
            Self::Sha256 => sha2::Sha256::digest(bytes).to_vec(),
            Self::Sha384 => sha2::Sha384::digest(bytes).to_vec(),
            Self::Sha512 => sha2::Sha512::digest(bytes).to_vec(),
        }
    }
}

impl AnyFingerprint {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let bytes = hex::decode(text.trim().replace(':', "")).unwrap_or_default();
        let fits = |kind: &&HashType| kind.digest(b"").len() == bytes.len();
        let kind = HashType::value_variants().iter().find(fits).ok_or(
            "give the whole fingerprint, as `saltgate key -f` prints it: 32 pairs of hex digits for SHA-256",
        )?;
        Ok(Self(*kind, bytes))
    }

    /// Narrows `selection` to the key that has this fingerprint.
    pub(super) fn narrow(&self, selection: Selection, store: &Store) -> anyhow::Result<Selection> {
        if let Ok(sha256) = <[u8; 32]>::try_from(&self.1[..]) {
            return Ok(selection.with_fingerprint(Some(sha256.into())));
        }
        let mut found = HashSet::new();
        for folder in Folder::ALL {
            store.each(&selection.ids(store, folder)?, |store, id| {
                let file = match store.read(folder, id) {
                    Err(error) if error.is_odd_file() => None,
                    file => file?.map(|(_, file)| file),
                };
                let file = file.filter(|file| self.0.of_file(file).as_ref() == Some(&self.1));
                found.extend(file.and_then(|file| Fingerprint::of_file(&file)));
                anyhow::Ok(())
            })?;
        }
        // MD5 and SHA-1 can be made to collide.
        ensure!(found.len() < 2, "different keys have that fingerprint; use --hash-type sha256");
        Ok(match found.into_iter().next() {
            Some(sha256) => selection.with_fingerprint(Some(sha256)),
            None => Selection::default(),
        })
    }
}
