//! RSA private keys: their files, and the three operations that Salt does with them.

use std::fmt;
use std::ops::RangeInclusive;

use rsa::pkcs1::RsaPrivateKeyRef;
use rsa::pkcs1::der::Decode;
use zeroize::Zeroizing;

use super::backend::{Backend, PrivateOperation, key_file};
use super::{Hash, KeyError, Pem, PublicKey, RsaError, oaep, signature};
use crate::text;

/// The sizes of master and signing keys.
pub const PRIVATE_KEY_BITS: RangeInclusive<usize> = 2048..=8192;

/// Why a private key cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says it")]
pub enum PrivateKeyError {
    #[error("the file is damaged: it holds no valid RSA private key")]
    Damaged,
    #[error("the key needs a passphrase")]
    NeedsPassphrase,
    #[error("the passphrase is wrong, or the file is damaged")]
    WrongPassphrase,
    #[error("the key has {0} bits; it must have 2048 to 8192")]
    Size(usize),
    #[error(transparent)]
    Public(#[from] KeyError),
}

/// An RSA private key, loaded into a back end. Threads can share one.
pub struct PrivateKey {
    public: PublicKey,
    backend: Backend,
    operation: Box<dyn PrivateOperation>,
}

impl PrivateKey {
    /// Makes a key with exponent 65537, as the PKCS#1 PEM that Salt writes.
    pub fn generate_pem(
        bits: usize,
        passphrase: Option<&[u8]>,
    ) -> Result<Zeroizing<Vec<u8>>, RsaError> {
        key_file::generate(bits, passphrase)
    }

    /// Reads PKCS#1 or PKCS#8, plain or encrypted.
    pub fn from_pem(
        bytes: &[u8],
        passphrase: Option<&[u8]>,
        backend: Backend,
    ) -> Result<Self, PrivateKeyError> {
        let text = Zeroizing::new(text::decode(bytes).into_owned());
        let pem = Zeroizing::new(Pem::find(&text).ok_or(PrivateKeyError::Damaged)?.text() + "\n");
        let encrypted = pem.contains("BEGIN ENCRYPTED") || pem.contains("4,ENCRYPTED");
        let der =
            key_file::open(pem.as_bytes(), passphrase.unwrap_or_default()).map_err(|_| {
                match (encrypted, passphrase) {
                    (false, _) => PrivateKeyError::Damaged,
                    (true, None) => PrivateKeyError::NeedsPassphrase,
                    (true, Some(_)) => PrivateKeyError::WrongPassphrase,
                }
            })?;
        Self::from_der(&der, backend)
    }

    /// Reads PKCS#1 DER.
    pub fn from_der(der: &[u8], backend: Backend) -> Result<Self, PrivateKeyError> {
        let parts = RsaPrivateKeyRef::from_der(der).map_err(|_| PrivateKeyError::Damaged)?;
        let public =
            PublicKey::from_parts(parts.modulus.as_bytes(), parts.public_exponent.as_bytes())?;
        if !PRIVATE_KEY_BITS.contains(&public.bits()) {
            return Err(PrivateKeyError::Size(public.bits()));
        }
        let operation = backend.private(der).map_err(|_| PrivateKeyError::Damaged)?;
        Ok(Self { public, backend, operation })
    }

    /// The public half.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// The back end that does this key's arithmetic.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Decrypts with OAEP. Every failure gives `None`.
    pub fn decrypt(&self, hash: Hash, ciphertext: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        if ciphertext.len() != self.size() {
            return None;
        }
        let mut block = Zeroizing::new(self.operation.apply(ciphertext).ok()?);
        oaep::decode(hash, &mut block).map(|message| Zeroizing::new(message.to_vec()))
    }

    /// Signs with PKCS#1 v1.5.
    pub fn sign(&self, hash: Hash, message: &[u8]) -> Result<Vec<u8>, RsaError> {
        self.operation.apply(&signature::pkcs1_block(hash, message, self.size())?)
    }

    /// Signs with X9.31.
    pub fn sign_x931(&self, message: &[u8]) -> Result<Vec<u8>, RsaError> {
        let signed = self.operation.apply(&signature::x931_block(message, self.size())?)?;
        Ok(signature::negated(&signed, self.public.modulus()).min(signed))
    }

    fn size(&self) -> usize {
        self.public.modulus().len()
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateKey({} bits)", self.public.bits())
    }
}
