//! RSA public keys. Two are equal when modulus and exponent are, whatever their encoding.

use std::ops::RangeInclusive;
use std::sync::Arc;

use rand::CryptoRng;
use rsa::pkcs1::der::asn1::{BitStringRef, UintRef};
use rsa::pkcs1::der::{Decode, Encode};
use rsa::pkcs1::{ALGORITHM_ID, ALGORITHM_OID, RsaPublicKeyRef};
use rsa::pkcs8::SubjectPublicKeyInfoRef;
use sha2::{Digest, Sha256};

use super::backend::{Backend, PublicOperation};
use super::{Hash, Pem, RsaError, Signing, oaep, pem, signature};
use crate::text;

/// The largest key text: the largest key, in UTF-16, with room for a comment.
pub const MAX_KEY_FILE_BYTES: usize = 16 * 1024;
/// The sizes that can be used at all. New keys meet a stricter rule.
pub const PUBLIC_KEY_BITS: RangeInclusive<usize> = 1024..=16384;

/// Why a text is not a usable public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("the key is larger than 16 KiB")]
    TooLarge,
    #[error("the key is not a whole PEM public key")]
    NotPem,
    #[error("the key is not an RSA public key")]
    NotRsa,
    #[error("the key has {0} bits, which is outside the allowed range")]
    Size(usize),
    #[error("the key's exponent is {0}, which is not allowed")]
    Exponent(u64),
}

/// Stands for a key: the first half of its [`PublicKey::digest`].
pub type KeyMark = [u8; 16];

/// An RSA public key that is safe to encrypt to. Cloning is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey {
    /// Big-endian, with no leading zero.
    modulus: Arc<[u8]>,
    exponent: u32,
}

impl PublicKey {
    /// Reads SubjectPublicKeyInfo or PKCS#1, under either label.
    pub fn from_pem(bytes: &[u8]) -> Result<Self, KeyError> {
        if bytes.len() > MAX_KEY_FILE_BYTES {
            return Err(KeyError::TooLarge);
        }
        let text = text::decode(bytes);
        let der = Pem::find(&text)
            .filter(|pem| matches!(pem.label(), "PUBLIC KEY" | "RSA PUBLIC KEY"))
            .and_then(|pem| pem.der())
            .ok_or(KeyError::NotPem)?;
        let pkcs1 = match SubjectPublicKeyInfoRef::from_der(&der) {
            Ok(info) => rsa_content(&info).ok_or(KeyError::NotRsa)?,
            Err(_) => &der,
        };
        let key = RsaPublicKeyRef::from_der(pkcs1).map_err(|_| KeyError::NotRsa)?;
        Self::from_parts(key.modulus.as_bytes(), key.public_exponent.as_bytes())
    }

    /// The SHA-256 of the exponent, in four bytes, and the modulus. Files and databases hold it.
    pub fn digest(&self) -> [u8; 32] {
        let exponent = Sha256::new().chain_update(self.exponent.to_be_bytes());
        exponent.chain_update(&self.modulus).finalize().into()
    }

    /// The same for each spelling of the key.
    pub fn mark(&self) -> KeyMark {
        let digest = self.digest();
        std::array::from_fn(|place| digest[place])
    }

    /// Checks a modulus and an exponent, both big-endian.
    pub fn from_parts(modulus: &[u8], exponent: &[u8]) -> Result<Self, KeyError> {
        let modulus = UintRef::new(modulus).map_err(|_| KeyError::NotRsa)?.as_bytes();
        let wide = exponent
            .iter()
            .fold(0_u64, |sum, &byte| sum.saturating_mul(256).saturating_add(byte.into()));
        // With exponent 1, a secret encrypted to the key would travel in clear.
        let exponent = u32::try_from(wide).ok().filter(|e| *e > 1 && e % 2 == 1);
        let key =
            Self { modulus: modulus.into(), exponent: exponent.ok_or(KeyError::Exponent(wide))? };
        if modulus.last().is_none_or(|low| low % 2 == 0) {
            return Err(KeyError::NotRsa);
        }
        if !PUBLIC_KEY_BITS.contains(&key.bits()) {
            return Err(KeyError::Size(key.bits()));
        }
        Ok(key)
    }

    /// The modulus, big-endian. Its length is that of a ciphertext or a signature.
    pub fn modulus(&self) -> &[u8] {
        &self.modulus
    }

    pub fn exponent(&self) -> u32 {
        self.exponent
    }

    /// The size of the modulus.
    pub fn bits(&self) -> usize {
        let unused = self.modulus.first().map_or(0, |high| high.leading_zeros());
        self.modulus.len() * 8 - unused as usize
    }

    /// What a proof names this key by: the SHA-256 of its DER SubjectPublicKeyInfo.
    pub fn audience(&self) -> Result<String, RsaError> {
        Ok(format!("saltgate:{}", hex::encode(Sha256::digest(self.to_der()?))))
    }

    /// SubjectPublicKeyInfo, as Salt writes it, with a final newline.
    pub fn to_pem(&self) -> Result<String, RsaError> {
        Ok(pem::encode("PUBLIC KEY", &self.to_der()?))
    }

    fn to_der(&self) -> Result<Vec<u8>, RsaError> {
        let pkcs1 = self.to_pkcs1()?;
        let info = SubjectPublicKeyInfoRef {
            algorithm: ALGORITHM_ID,
            subject_public_key: BitStringRef::from_bytes(&pkcs1).map_err(|_| RsaError)?,
        };
        info.to_der().map_err(|_| RsaError)
    }

    fn to_pkcs1(&self) -> Result<Vec<u8>, RsaError> {
        let exponent = self.exponent.to_be_bytes();
        let key = RsaPublicKeyRef {
            modulus: UintRef::new(&self.modulus).map_err(|_| RsaError)?,
            public_exponent: UintRef::new(&exponent).map_err(|_| RsaError)?,
        };
        key.to_der().map_err(|_| RsaError)
    }

    /// Does the set-up that several operations with this key can share.
    pub fn ready(&self, backend: Backend) -> Result<ReadyKey, RsaError> {
        Ok(ReadyKey { key: self.clone(), operation: backend.public(&self.to_pkcs1()?)? })
    }
}

/// The PKCS#1 inside. Parameters would be room for any bytes to be stored along with a key.
fn rsa_content<'a>(info: &SubjectPublicKeyInfoRef<'a>) -> Option<&'a [u8]> {
    let is_bare = info.algorithm.oid == ALGORITHM_OID && info.algorithm.parameters.is_none();
    info.subject_public_key.as_bytes().filter(|_| is_bare || info.algorithm == ALGORITHM_ID)
}

/// A public key, loaded into a back end.
pub struct ReadyKey {
    key: PublicKey,
    operation: Box<dyn PublicOperation>,
}

impl ReadyKey {
    /// Encrypts with OAEP.
    pub fn encrypt(
        &self,
        hash: Hash,
        message: &[u8],
        rng: &mut impl CryptoRng,
    ) -> Result<Vec<u8>, RsaError> {
        self.operation.apply(&oaep::encode(hash, message, self.key.modulus.len(), rng)?)
    }

    /// Checks a PKCS#1 v1.5 or PSS signature.
    pub fn verifies(&self, scheme: impl Into<Signing>, message: &[u8], signed: &[u8]) -> bool {
        self.apply(signed)
            .is_ok_and(|block| scheme.into().matches(&block, message, self.key.bits()))
    }

    /// Checks an X9.31 signature.
    pub fn verifies_x931(&self, message: &[u8], signed: &[u8]) -> bool {
        let expected = signature::x931_block(message, self.key.modulus.len());
        self.apply(signed).ok().zip(expected.ok()).is_some_and(|(block, expected)| {
            block == expected || signature::negated(&block, &self.key.modulus) == expected
        })
    }

    /// `block^e mod n`.
    pub(super) fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError> {
        if block.len() != self.key.modulus.len() {
            return Err(RsaError);
        }
        self.operation.apply(block)
    }
}

/// Messages for one key.
pub struct Plaintext<'a> {
    pub to: &'a PublicKey,
    pub hash: Hash,
    /// Each is encrypted on its own.
    pub messages: Vec<&'a [u8]>,
}

impl Plaintext<'_> {
    /// Each letter's ciphertexts. They end before the first message that is too long for the key.
    pub fn encrypt_all(
        letters: &[Self],
        backend: Backend,
        rng: &mut impl CryptoRng,
    ) -> Vec<Vec<Result<Vec<u8>, RsaError>>> {
        let pad = |letter: &Self| {
            let pad =
                |text: &&[u8]| oaep::encode(letter.hash, text, letter.to.modulus().len(), rng);
            letter.messages.iter().map(pad).map_while(Result::ok).collect()
        };
        let blocks: Vec<Vec<_>> = letters.iter().map(pad).collect();
        let work = letters.iter().zip(&blocks).map(|(letter, blocks)| (letter.to, &blocks[..]));
        backend.public_all(&work.collect::<Vec<_>>())
    }
}
