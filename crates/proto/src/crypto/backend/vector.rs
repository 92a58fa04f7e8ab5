//! Operations in vector lanes, and the guards that take a key out of them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rsa::pkcs1::RsaPrivateKeyRef;
use saltgate_lanes::{Bytes, Kernel, PrivateParts};

use super::Backend;
use crate::crypto::{PublicKey, RsaError, signature};

/// The sizes of minion key in the known-answer test.
const KEY_BITS: [usize; 3] = [2048, 3072, 4096];

/// A private key in a kernel, until its first fault.
pub(crate) struct VectorKey {
    key: saltgate_lanes::PrivateKey,
    kernel: Kernel,
    pub backend: Backend,
    /// The fewest operations for which a pass is faster than AWS-LC.
    pub fewest: usize,
    /// 1 and n - 1. Like AWS-LC, it takes only what lies between.
    ends: [Vec<u8>; 2],
    retired: AtomicBool,
    /// Not yet reported.
    faults: AtomicU64,
}

impl VectorKey {
    /// `None` if `backend` has no lanes, or the key is too large for them.
    pub fn new(backend: Backend, parts: &RsaPrivateKeyRef<'_>, public: &PublicKey) -> Option<Self> {
        let kernel = backend.kernel()?;
        let parts = PrivateParts {
            modulus: public.modulus(),
            exponent: public.exponent(),
            primes: [parts.prime1.as_bytes(), parts.prime2.as_bytes()],
            exponents: [parts.exponent1.as_bytes(), parts.exponent2.as_bytes()],
            coefficient: parts.coefficient.as_bytes(),
        };
        let key = kernel.private_key(&parts)?;
        let one = [vec![0; public.modulus().len() - 1], vec![1]].concat();
        let minus_one = signature::negated(&one, public.modulus());
        let (ends, retired, faults) = ([one, minus_one], false.into(), 0.into());
        Some(Self { key, kernel, backend, fewest: 2, ends, retired, faults })
    }

    /// How many private operations fill the lanes.
    pub fn in_a_pass(&self) -> usize {
        self.kernel.lanes() / 2
    }

    /// How many of `count` operations are best done here. The last few may not be worth a pass.
    pub fn share_of(&self, count: usize) -> usize {
        let rest = count % self.in_a_pass();
        if rest < self.fewest { count - rest } else { count }
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }

    /// `None` for an input that is not from 2 to n - 2, and an error for a fault.
    pub fn apply_all(&self, inputs: &[&[u8]]) -> Vec<Result<Option<Bytes>, RsaError>> {
        let takes = |input: &[u8]| {
            input.len() == self.ends[0].len() && *self.ends[0] < *input && *input < *self.ends[1]
        };
        let taken: Vec<_> = inputs.iter().copied().filter(|input| takes(input)).collect();
        let mut results = self.key.apply(&taken).into_iter();
        let results = inputs.iter().map(|input| takes(input).then(|| results.next()).flatten());
        results.map(|result| result.transpose().map_err(|_| self.retire())).collect()
    }

    /// The known-answer test: every lane must agree with AWS-LC, or the key is retired.
    pub fn self_test(&self, public: &PublicKey) {
        if self.agrees(public) != Ok(true) {
            self.retire();
        }
    }

    pub fn take_faults(&self) -> u64 {
        self.faults.swap(0, Ordering::Relaxed)
    }

    pub fn inject_fault(&self) {
        self.key.inject_fault();
    }

    fn retire(&self) -> RsaError {
        self.retired.store(true, Ordering::Relaxed);
        self.faults.fetch_add(1, Ordering::Relaxed);
        RsaError
    }

    fn agrees(&self, public: &PublicKey) -> Result<bool, RsaError> {
        let (rng, lanes) = (&mut StdRng::seed_from_u64(0), self.kernel.lanes());
        let mut number = |length, first, last| {
            let mut bytes = vec![first; length];
            rng.fill_bytes(&mut bytes[1..]);
            bytes[length - 1] |= last;
            Bytes::new(bytes)
        };

        let answers: Vec<_> = (0..lanes).map(|_| number(public.modulus().len(), 1, 0)).collect();
        let questions = Backend::AwsLc.public_all(&[(public, &answers)]).concat();
        let questions = questions.into_iter().collect::<Result<Vec<_>, _>>()?;
        let found = self.key.apply(&questions.iter().map(Vec::as_slice).collect::<Vec<_>>());

        let mut cases = Vec::new();
        for length in KEY_BITS.repeat(lanes).into_iter().map(|bits| bits / 8) {
            let key = PublicKey::from_parts(&number(length, 0xff, 1), &[1, 0, 1]);
            cases.push((key.map_err(|_| RsaError)?, [number(length, 1, 0)]));
        }
        let cases: Vec<_> = cases.iter().map(|(key, input)| (key, &input[..])).collect();
        Ok(found.into_iter().eq(answers.into_iter().map(Ok))
            && public_all(self.kernel, &cases) == Backend::AwsLc.public_all(&cases))
    }
}

/// As [`Backend::public_all`].
pub(super) fn public_all(
    kernel: Kernel,
    work: &[(&PublicKey, &[Bytes])],
) -> Vec<Vec<Result<Vec<u8>, RsaError>>> {
    let load = |&(key, inputs): &(&PublicKey, &[Bytes])| {
        let key = kernel.public_key(key.modulus(), key.exponent())?;
        inputs.iter().all(|input| key.takes(input)).then_some(key)
    };
    let keys: Vec<_> = work.iter().map(load).collect();
    let loaded = keys.iter().zip(work).filter_map(|(key, work)| Some((key.as_ref()?, work.1)));
    let jobs = loaded.flat_map(|(key, inputs)| inputs.iter().map(move |input| (key, &input[..])));
    let outputs = kernel.public(&jobs.collect::<Vec<_>>());
    let mut outputs = outputs.into_iter().map(|mut output| Ok(std::mem::take(&mut *output)));
    let finish = |(key, &work): (&Option<_>, &(&PublicKey, &[Bytes]))| match key {
        Some(_) => outputs.by_ref().take(work.1.len()).collect(),
        None => Backend::AwsLc.public_all(&[work]).concat(),
    };
    keys.iter().zip(work).map(finish).collect()
}
