//! Salt's form for a symmetric key.

use std::fmt;

use aws_lc_rs::cipher::{
    AES_192, AES_192_KEY_LEN, DecryptionContext, PaddedBlockDecryptingKey,
    PaddedBlockEncryptingKey, UnboundCipherKey,
};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

/// What Salt puts before the msgpack that it encrypts.
const PLAIN_PREFIX: &[u8] = b"pickle::";

/// An AES-192 key and an HMAC key, as 76 characters of base64.
///
/// The text, not the bytes behind it, is what gets encrypted and hashed.
#[derive(Clone)]
pub struct KeyString(Zeroizing<String>);

impl KeyString {
    /// How many random bytes one takes.
    pub const RANDOM_BYTES: usize = 56;

    pub fn new(random: &[u8; Self::RANDOM_BYTES]) -> Self {
        Self(Zeroizing::new(BASE64_STANDARD.encode(random)))
    }

    /// Takes the text of a key that Salt made.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let random = Zeroizing::new(BASE64_STANDARD.decode(text).ok()?);
        random.as_slice().try_into().ok().map(Self::new)
    }

    /// Encrypts msgpack as Salt does for a request, under a fresh IV.
    pub fn seal(&self, packed: &[u8]) -> Option<Vec<u8>> {
        let random = Zeroizing::new(BASE64_STANDARD.decode(self.expose()).ok()?);
        let (cipher_key, tag_key) = random.split_at_checked(AES_192_KEY_LEN)?;
        let cipher = UnboundCipherKey::new(&AES_192, cipher_key).ok()?;
        let mut text = [PLAIN_PREFIX, packed].concat();
        let context = PaddedBlockEncryptingKey::cbc_pkcs7(cipher).ok()?.encrypt(&mut text).ok()?;
        let iv: &[u8] = (&context).try_into().ok()?;
        let mut sealed = [iv, &text].concat();
        sealed.extend(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, tag_key), &sealed).as_ref());
        Some(sealed)
    }

    /// Checks and decrypts what Salt encrypted under this key, and gives the msgpack inside.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let random = Zeroizing::new(BASE64_STANDARD.decode(self.expose()).ok()?);
        let (cipher_key, tag_key) = random.split_at_checked(AES_192_KEY_LEN)?;
        let (body, tag) = sealed.split_last_chunk::<32>()?;
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, tag_key), body, tag).ok()?;
        let (iv, ciphertext) = body.split_first_chunk::<16>()?;
        let cipher = UnboundCipherKey::new(&AES_192, cipher_key).ok()?;
        let mut plain = ciphertext.to_vec();
        let context = DecryptionContext::Iv128(iv.into());
        let cipher = PaddedBlockDecryptingKey::cbc_pkcs7(cipher).ok()?;
        let length = cipher.decrypt(&mut plain, context).ok()?.len();
        plain.truncate(length);
        plain.starts_with(PLAIN_PREFIX).then(|| {
            plain.drain(..PLAIN_PREFIX.len());
            plain
        })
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
