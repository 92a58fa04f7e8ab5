//! The keys besides RSA that Salt has from 3008.7. saltgate can only recognise them.

use rsa::pkcs1::der::Decode;
use rsa::pkcs8::SubjectPublicKeyInfoRef;
use sha2::{Digest, Sha256};

use super::{KeyMark, MAX_KEY_FILE_BYTES, Pem};
use crate::text;

/// The algorithm and the size in bytes of Ed25519 (RFC 8410), and of ML-DSA-44, 65 and 87.
const KINDS: [(&str, usize); 4] = [
    ("1.3.101.112", 32),
    ("2.16.840.1.101.3.4.3.17", 1312),
    ("2.16.840.1.101.3.4.3.18", 1952),
    ("2.16.840.1.101.3.4.3.19", 2592),
];

/// Whether `bytes` is one such public key, with no other text that a master would store too.
pub fn is_other_key(bytes: &[u8]) -> bool {
    let text = str::from_utf8(bytes).unwrap_or_default();
    other_key_mark(bytes).is_some()
        && Pem::find(text).is_some_and(|pem| pem.text().lines().eq(text.trim().lines()))
}

/// What stands for such a key: the first half of the SHA-256 of its DER.
pub fn other_key_mark(bytes: &[u8]) -> Option<KeyMark> {
    let text = (bytes.len() <= MAX_KEY_FILE_BYTES).then(|| text::decode(bytes))?;
    let der = Pem::find(&text).filter(|pem| pem.label() == "PUBLIC KEY")?.der()?;
    let info = SubjectPublicKeyInfoRef::from_der(&der).ok()?;
    let size = info.subject_public_key.as_bytes()?.len();
    let is_known = KINDS.contains(&(&info.algorithm.oid.to_string(), size))
        && info.algorithm.parameters.is_none();
    Sha256::digest(&der).first_chunk().copied().filter(|_| is_known)
}
