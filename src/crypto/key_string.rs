//! Salt's form for a symmetric key.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

/// An AES-192 key and an HMAC key, as 76 characters of base64.
///
/// The text, not the bytes behind it, is what gets encrypted and hashed.
#[derive(Clone)]
pub struct KeyString(Zeroizing<String>);

impl KeyString {
    /// How many random bytes one takes.
    pub const RANDOM_BYTES: usize = 56;

    /// Encodes random bytes.
    pub fn new(random: &[u8; Self::RANDOM_BYTES]) -> Self {
        Self(Zeroizing::new(BASE64_STANDARD.encode(random)))
    }

    /// The secret text.
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// What a master signs, with X9.31, to vouch for the key with this text.
    pub fn signed_digest(text: &[u8]) -> String {
        hex::encode(Sha256::digest(text))
    }
}

impl fmt::Debug for KeyString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyString(..)")
    }
}
