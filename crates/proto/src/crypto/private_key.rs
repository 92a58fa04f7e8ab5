//! RSA private keys: their files, and the three operations that Salt does with them.

use std::borrow::Cow;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use hkdf::Hkdf;
use rsa::pkcs1::RsaPrivateKeyRef;
use rsa::pkcs1::der::Decode;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::backend::{Backend, PrivateOperation, VectorKey, choice, key_file};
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
    #[error(
        "the key has {0} bits, and Salt's signature of the publish key does not fit a key of that \
         size; a master key needs a multiple of 8 bits, such as 2048"
    )]
    OddSize(usize),
    #[error(transparent)]
    Public(#[from] KeyError),
}

type Secret = Zeroizing<Vec<u8>>;

/// One private operation.
#[derive(Clone, Copy)]
pub enum PrivateJob<'a> {
    /// As [`PrivateKey::decrypt`].
    Decrypt(Hash, &'a [u8]),
    /// As [`PrivateKey::sign`].
    Sign(Signing, &'a [u8]),
}

/// An RSA private key, loaded into a back end. Threads can share one.
pub struct PrivateKey {
    public: PublicKey,
    /// As it was asked for.
    backend: Backend,
    operation: Box<dyn PrivateOperation>,
    /// The first is in use. `Auto` has others, until it has chosen.
    vectors: Vec<VectorKey>,
    /// A hash of the larger prime, which is the same however the file is written.
    essence: Zeroizing<[u8; 32]>,
}

impl PrivateKey {
    /// Makes a key with exponent 65537, as the PKCS#1 PEM that Salt writes.
    pub fn generate_pem(bits: usize, passphrase: Option<&[u8]>) -> Result<Secret, RsaError> {
        key_file::generate(bits, passphrase)
    }

    /// A saved key again, in that form, under a `new` passphrase or none.
    pub fn encrypt_pem(
        bytes: &[u8],
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<Secret, RsaError> {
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
        let vectors = backend.candidates().filter_map(|it| VectorKey::new(it, &parts, &public));
        let vectors = vectors.collect();
        let primes = [parts.prime1, parts.prime2].map(|prime| prime.as_bytes());
        let larger = primes.into_iter().max_by_key(|prime| (prime.len(), *prime));
        let essence = Zeroizing::new(Sha256::digest(larger.unwrap_or_default()).into());
        Ok(Self { public, backend, operation, vectors, essence })
    }

    /// Fails if this cannot be a master's own key. A signing key may have any size.
    pub fn fit_for_master(self) -> Result<Self, PrivateKeyError> {
        let is_fit = signature::takes_x931(self.public.modulus());
        if is_fit { Ok(self) } else { Err(PrivateKeyError::OddSize(self.public.bits())) }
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
        let library = if self.backend == Backend::Portable { self.backend } else { Backend::AwsLc };
        self.vector().map_or(library, |vector| vector.backend)
    }

    /// With `Auto`, keeps the back end that is the fastest for this key. `stopwatch` must run its
    /// argument, and say how long that took.
    pub fn choose_backend(&mut self, stopwatch: impl Fn(&dyn Fn()) -> Duration) {
        if self.backend == Backend::Auto && !self.vectors.is_empty() {
            let (vectors, size) = (std::mem::take(&mut self.vectors), self.size());
            self.vectors.extend(choice::fastest(vectors, &*self.operation, size, stopwatch));
        }
    }

    /// Tests the vector lanes on known answers. A wrong one is a fault.
    pub fn self_test(&self) {
        self.vector().inspect(|vector| vector.self_test(&self.public));
    }

    /// How many faults there have been since the last call. From the first, AWS-LC does the work.
    pub fn take_faults(&self) -> u64 {
        self.vectors.first().map_or(0, VectorKey::take_faults)
    }

    /// For tests: spoils the first result of the next batch in vector lanes.
    pub fn inject_fault(&self) {
        self.vector().inspect(|vector| vector.inject_fault());
    }

    /// `input^d mod n` for each input. One that is out of range gives `None`, and
    /// a fault in the vector lanes gives an error.
    pub fn apply_all(&self, inputs: &[&[u8]]) -> Vec<Result<Option<Secret>, RsaError>> {
        let vector = self.vector();
        let (shared, alone) = inputs.split_at(vector.map_or(0, |it| it.share_of(inputs.len())));
        let vector = vector.filter(|_| !shared.is_empty());
        let mut outputs = vector.map_or_else(Vec::new, |vector| vector.apply_all(shared));
        outputs.extend(alone.iter().map(|input| Ok(self.apply(input))));
        outputs
    }

    /// Decrypts with OAEP. Every failure gives `None`.
    pub fn decrypt(&self, hash: Hash, ciphertext: &[u8]) -> Option<Secret> {
        unpad(hash, self.apply(ciphertext))
    }

    /// Does jobs of both kinds in the same passes. `None` is for a ciphertext that does not
    /// decrypt, and an error is a fault of ours, whatever the input.
    pub fn do_all(&self, jobs: &[PrivateJob<'_>]) -> Vec<Result<Option<Secret>, RsaError>> {
        let input = |job| match job {
            PrivateJob::Decrypt(_, ciphertext) => Cow::from(ciphertext),
            // A block that could not be made is empty, and so refused.
            PrivateJob::Sign(scheme, message) => {
                scheme.block(message, self.public.bits()).unwrap_or_default().into()
            }
        };
        let inputs: Vec<_> = jobs.iter().copied().map(input).collect();
        let outputs = self.apply_all(&inputs.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        let finish = |(job, output): (_, Result<Option<Secret>, _>)| match job {
            PrivateJob::Decrypt(hash, _) => Ok(unpad(hash, output?)),
            PrivateJob::Sign(..) => output?.ok_or(RsaError).map(Some),
        };
        jobs.iter().copied().zip(outputs).map(finish).collect()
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
        self.vectors.first().filter(|vector| !vector.is_retired())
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
