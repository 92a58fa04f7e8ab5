//! RSA private keys: their files, and the three operations that Salt does with them.

use std::fmt;
use std::ops::RangeInclusive;

use hkdf::Hkdf;
use rsa::pkcs1::RsaPrivateKeyRef;
use rsa::pkcs1::der::Decode;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::backend::{Backend, PrivateOperation, VectorKey, key_file};
use super::{Hash, KeyError, Pem, PublicKey, RsaError, Signing, oaep, signature};
use crate::text;

/// The sizes of master and signing keys.
pub const PRIVATE_KEY_BITS: RangeInclusive<usize> = 2048..=8192;

/// Why a private key cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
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

type Secret = Zeroizing<Vec<u8>>;

/// An RSA private key, loaded into a back end. Threads can share one.
pub struct PrivateKey {
    public: PublicKey,
    backend: Backend,
    operation: Box<dyn PrivateOperation>,
    vector: Option<VectorKey>,
    /// A hash of the larger prime, which is the same however the file is written.
    essence: Zeroizing<[u8; 32]>,
}

impl PrivateKey {
    /// Makes a key with exponent 65537, as the PKCS#1 PEM that Salt writes.
    pub fn generate_pem(bits: usize, passphrase: Option<&[u8]>) -> Result<Secret, RsaError> {
        key_file::generate(bits, passphrase)
    }

    /// A saved key again, in that form, under a `new` passphrase.
    pub fn encrypt_pem(bytes: &[u8], old: Option<&[u8]>, new: &[u8]) -> Result<Secret, RsaError> {
        let pem = pem_block(bytes).ok_or(RsaError)?;
        key_file::encrypt(pem.as_bytes(), old.unwrap_or_default(), new)
    }

    /// Reads PKCS#1 or PKCS#8, plain or encrypted.
    pub fn from_pem(
        bytes: &[u8],
        passphrase: Option<&[u8]>,
        backend: Backend,
    ) -> Result<Self, PrivateKeyError> {
        let pem = pem_block(bytes).ok_or(PrivateKeyError::Damaged)?;
        let encrypted = pem.contains("BEGIN ENCRYPTED") || pem.contains("4,ENCRYPTED");
        let failure = match (encrypted, passphrase) {
            (false, _) => PrivateKeyError::Damaged,
            (true, None) => PrivateKeyError::NeedsPassphrase,
            (true, Some(_)) => PrivateKeyError::WrongPassphrase,
        };
        let der = key_file::open(pem.as_bytes(), passphrase.unwrap_or_default());
        Self::from_der(&der.map_err(|_| failure)?, backend)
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
        let vector = backend.kernel().and_then(|kernel| VectorKey::new(kernel, &parts, &public));
        let primes = [parts.prime1, parts.prime2].map(|prime| prime.as_bytes());
        let larger = primes.into_iter().max_by_key(|prime| (prime.len(), *prime));
        let essence = Zeroizing::new(Sha256::digest(larger.unwrap_or_default()).into());
        Ok(Self { public, backend: backend.resolved(), operation, vector, essence })
    }

    /// Secret bytes that every holder of this key, and nobody else, gets from `purpose` and `seed`.
    ///
    /// Nodes of different releases must agree on them, so this can never change.
    pub fn derive<const N: usize>(&self, purpose: &str, seed: &[u8]) -> Zeroizing<[u8; N]> {
        const { assert!(N <= 255 * 32, "HKDF gives no more") };
        let mut bytes = Zeroizing::new([0; N]);
        Hkdf::<Sha256>::new(Some(seed), self.essence.as_ref())
            .expand_multi_info(&[b"saltgate ", purpose.as_bytes()], bytes.as_mut())
            .expect("the length is checked above");
        bytes
    }

    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// The back end that does this key's batches now.
    pub fn backend(&self) -> Backend {
        let is_chosen = self.vector().is_some() || self.backend == Backend::Portable;
        if is_chosen { self.backend } else { Backend::AwsLc }
    }

    /// Tests the vector lanes on known answers. A wrong one is a fault.
    pub fn self_test(&self) {
        self.vector().inspect(|vector| vector.self_test(&self.public));
    }

    /// How many faults there have been since the last call. From the first, AWS-LC does the work.
    pub fn take_faults(&self) -> u64 {
        self.vector.as_ref().map_or(0, VectorKey::take_faults)
    }

    /// For tests: spoils the first result of the next batch in vector lanes.
    pub fn inject_fault(&self) {
        self.vector().inspect(|vector| vector.inject_fault());
    }

    /// `input^d mod n` for each input. One that is out of range gives `None`, and
    /// a fault in the vector lanes gives an error.
    pub fn apply_all(&self, inputs: &[&[u8]]) -> Vec<Result<Option<Secret>, RsaError>> {
        match self.vector() {
            // On some processors, a lone operation would be slower in lanes.
            Some(vector) if inputs.len() > 1 => vector.apply_all(inputs),
            _ => inputs.iter().map(|input| Ok(self.apply(input))).collect(),
        }
    }

    /// Decrypts with OAEP. Every failure gives `None`.
    pub fn decrypt(&self, hash: Hash, ciphertext: &[u8]) -> Option<Secret> {
        unpad(hash, self.apply(ciphertext))
    }

    /// As `decrypt`, for several at once. An error is a fault of ours, whatever the ciphertext.
    pub fn decrypt_all(&self, sealed: &[(Hash, &[u8])]) -> Vec<Result<Option<Secret>, RsaError>> {
        let blocks = self.apply_all(&sealed.iter().map(|&(_, each)| each).collect::<Vec<_>>());
        sealed.iter().zip(blocks).map(|(&(hash, _), block)| Ok(unpad(hash, block?))).collect()
    }

    /// As `sign`, for several at once.
    pub fn sign_all<S: Into<Signing> + Copy>(
        &self,
        messages: &[(S, &[u8])],
    ) -> Vec<Result<Vec<u8>, RsaError>> {
        // A block that could not be made is empty, and so refused.
        let pad = |&(scheme, text): &(S, &[u8])| {
            scheme.into().block(text, self.public.bits()).unwrap_or_default()
        };
        let blocks: Vec<_> = messages.iter().map(pad).collect();
        let signed = self.apply_all(&blocks.iter().map(Vec::as_slice).collect::<Vec<_>>());
        signed.into_iter().map(|each| Ok(std::mem::take(&mut *each?.ok_or(RsaError)?))).collect()
    }

    /// Signs with PKCS#1 v1.5 or PSS.
    pub fn sign(&self, scheme: impl Into<Signing>, message: &[u8]) -> Result<Vec<u8>, RsaError> {
        self.operation.apply(&scheme.into().block(message, self.public.bits())?)
    }

    /// The same, for a message whose digest is at hand.
    pub fn sign_digest(&self, scheme: Signing, digest: &[u8]) -> Result<Vec<u8>, RsaError> {
        self.operation.apply(&scheme.digest_block(digest, self.public.bits())?)
    }

    /// Signs with X9.31.
    pub fn sign_x931(&self, message: &[u8]) -> Result<Vec<u8>, RsaError> {
        let signed = self.operation.apply(&signature::x931_block(message, self.size())?)?;
        Ok(signature::negated(&signed, self.public.modulus()).min(signed))
    }

    fn apply(&self, input: &[u8]) -> Option<Secret> {
        (input.len() == self.size()).then(|| self.operation.apply(input).ok().map(Secret::new))?
    }

    fn vector(&self) -> Option<&VectorKey> {
        self.vector.as_ref().filter(|vector| !vector.is_retired())
    }

    fn size(&self) -> usize {
        self.public.modulus().len()
    }
}

fn pem_block(file: &[u8]) -> Option<Zeroizing<String>> {
    let text = Zeroizing::new(text::decode(file).into_owned());
    Some(Zeroizing::new(Pem::find(&text)?.text() + "\n"))
}

fn unpad(hash: Hash, block: Option<Secret>) -> Option<Secret> {
    oaep::decode(hash, &mut block?).map(|message| Secret::new(message.to_vec()))
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateKey({} bits)", self.public.bits())
    }
}
