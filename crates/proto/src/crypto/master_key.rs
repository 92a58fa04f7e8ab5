//! The master's key, with the parts of a reply that are the same for every minion.

use std::sync::{Arc, Mutex, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{Hash, KeyString, Pem, PrivateKey, PublicKey, ReadyKey, RsaError, Signing};
use crate::text;

/// What a master presents to minions.
#[derive(Debug)]
pub struct MasterKey {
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

/// The `pub_sig` field for each scheme.
#[derive(Debug)]
pub struct PubSig(Vec<(Signing, String)>);

impl PubSig {
    /// Signs `pub_key` with each scheme.
    pub fn sign(signing_key: &PrivateKey, pub_key: &str) -> Result<Self, RsaError> {
        let sign = |scheme| {
            let signature = signing_key.sign(scheme, pub_key.as_bytes())?;
            Ok((scheme, BASE64_STANDARD.encode(signature) + "\n"))
        };
        Signing::ALL.into_iter().map(sign).collect::<Result<_, _>>().map(Self)
    }

    /// Takes a signature made elsewhere, if it is `signer`'s signature of `pub_key`.
    ///
    /// It has one scheme, and is sent to every minion as it is.
    pub fn precomputed(file: &[u8], signer: &ReadyKey, pub_key: &str) -> Option<Self> {
        let text = text::decode(file);
        let lines = text.lines().map(str::trim);
        let encoded: String = lines.filter(|line| !line.starts_with('#')).collect();
        let signature = BASE64_STANDARD.decode(&encoded).ok()?;
        let is_used = |&scheme: &Signing| signer.verifies(scheme, pub_key.as_bytes(), &signature);
        Signing::ALL.into_iter().find(is_used).map(|scheme| Self(vec![(scheme, encoded)]))
    }

    /// The scheme of one that was made elsewhere.
    pub fn scheme(&self) -> Signing {
        self.0.first().map_or(Hash::default().into(), |(scheme, _)| *scheme)
    }

    /// The field for a minion that signs with `scheme`.
    pub fn text(&self, scheme: Signing) -> &str {
        let own = self.0.iter().find(|(each, _)| *each == scheme);
        own.or(self.0.first()).map_or("", |(_, text)| text)
    }
}

/// The fleet-wide key.
#[derive(Debug)]
pub struct PublishKey {
    /// The `aes` secret.
    pub secret: KeyString,
    /// By the last two master keys, so that it is signed once until the next rotation.
    signatures: Mutex<Vec<(PublicKey, Arc<[u8]>)>>,
}

impl PublishKey {
    pub fn new(secret: KeyString) -> Arc<Self> {
        Arc::new(Self { secret, signatures: Mutex::default() })
    }

    /// The inner `sig`.
    pub fn signature(&self, master: &PrivateKey) -> Result<Arc<[u8]>, RsaError> {
        let mut signatures = self.signatures.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, signature)) = signatures.iter().find(|(key, _)| key == master.public()) {
            return Ok(Arc::clone(signature));
        }
        let digest = KeyString::signed_digest(self.secret.expose());
        let signature = Arc::from(master.sign_x931(digest.as_bytes())?);
        signatures.insert(0, (master.public().clone(), Arc::clone(&signature)));
        signatures.truncate(2);
        Ok(signature)
    }
}
