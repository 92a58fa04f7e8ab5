//! The master's key, with the parts of a reply that are the same for every minion.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{Hash, KeyString, Pem, PrivateKey, ReadyKey, RsaError};
use crate::text;

/// What a master presents to minions.
#[derive(Debug)]
pub struct MasterKey {
    /// The private key.
    pub key: PrivateKey,
    /// The public key as minions cache it; see [`pub_key_text`].
    pub pub_key: String,
    /// A second key's signature of `pub_key`.
    pub pub_sig: Option<PubSig>,
}

/// The text to send for a `master.pub` file.
///
/// Minions compare it with their cached copy as text, so the file's own line breaks are kept,
/// and there is no final newline.
pub fn pub_key_text(file: &[u8]) -> Option<String> {
    Pem::find(&text::decode(file)).map(|pem| pem.text())
}

/// The `pub_sig` field for each hash.
#[derive(Debug)]
pub struct PubSig {
    sha1: String,
    sha224: String,
}

impl PubSig {
    /// Signs `pub_key` with each hash.
    pub fn sign(signing_key: &PrivateKey, pub_key: &str) -> Result<Self, RsaError> {
        let sign = |hash| {
            let signature = signing_key.sign(hash, pub_key.as_bytes())?;
            Ok(BASE64_STANDARD.encode(signature) + "\n")
        };
        Ok(Self { sha1: sign(Hash::Sha1)?, sha224: sign(Hash::Sha224)? })
    }

    /// Takes a signature made elsewhere, if it is `signer`'s signature of `pub_key`.
    ///
    /// It has one hash, and is sent to every minion as it is.
    pub fn precomputed(file: &[u8], signer: &ReadyKey, pub_key: &str) -> Option<Self> {
        let text = text::decode(file);
        let lines = text.lines().map(str::trim);
        let encoded: String = lines.filter(|line| !line.starts_with('#')).collect();
        let signature = BASE64_STANDARD.decode(&encoded).ok()?;
        let valid =
            Hash::ALL.iter().any(|&hash| signer.verifies(hash, pub_key.as_bytes(), &signature));
        valid.then(|| Self { sha1: encoded.clone(), sha224: encoded })
    }

    /// The field for a minion that signs with `hash`.
    pub fn text(&self, hash: Hash) -> &str {
        match hash {
            Hash::Sha1 => &self.sha1,
            Hash::Sha224 => &self.sha224,
        }
    }
}

/// The fleet-wide key, signed once for all the sign-ins until the next rotation.
#[derive(Debug)]
pub struct PublishKey {
    /// The `aes` secret.
    pub secret: KeyString,
    /// The inner `sig`.
    pub signature: Vec<u8>,
}

impl PublishKey {
    /// Signs `secret` with the master's key.
    pub fn sign(secret: KeyString, master: &PrivateKey) -> Result<Self, RsaError> {
        let signature = master.sign_x931(KeyString::signed_digest(secret.expose()).as_bytes())?;
        Ok(Self { secret, signature })
    }
}
