//! The minions' ids and keys.
//!
//! Each key is a different pair from a small set of primes, so 142 primes serve 10,000 minions.
//! Only the primes are kept; a key is put together when it is needed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use crypto_bigint::{BoxedUint, ConcatenatingMul, Limb, NonZero, Odd, Resize};
use crypto_primes::hazmat::{SetBits, SmallFactorsSieveFactory};
use crypto_primes::{Flavor, sieve_and_find};
use indicatif::ProgressBar;
use rand::RngExt;
use rsa::pkcs1::RsaPrivateKeyRef;
use rsa::pkcs1::der::Encode;
use rsa::pkcs1::der::asn1::UintRef;
use saltgate_lanes::PrivateParts;
use saltgate_proto::crypto::backend::is_probable_prime;
use saltgate_proto::crypto::{Backend, Hash, PrivateKey, PublicKey, oaep};

use crate::machine;
use crate::seed::{Purpose, Seed};

const PRIME_BITS: u32 = 1024;
const EXPONENT: u32 = 65537;
const EXPONENT_LIMB: NonZero<Limb> = NonZero::<Limb>::new_unwrap(Limb::from_u32(EXPONENT));

pub struct Fleet {
    id_prefix: String,
    primes: Vec<Odd<BoxedUint>>,
}

/// Ciphertexts for one minion.
pub struct Sealed {
    pub minion: u32,
    pub hash: Hash,
    pub ciphertexts: Vec<Vec<u8>>,
}

/// Their messages. One that does not decrypt is `None`.
pub type Opened = Vec<Option<Vec<u8>>>;

/// A private key's numbers, big-endian.
struct Numbers {
    modulus: Box<[u8]>,
    primes: [Box<[u8]>; 2],
    exponents: [Box<[u8]>; 2],
    coefficient: Box<[u8]>,
}

impl Numbers {
    fn parts(&self) -> PrivateParts<'_> {
        PrivateParts {
            modulus: &self.modulus,
            exponent: EXPONENT,
            primes: self.primes.each_ref().map(AsRef::as_ref),
            exponents: self.exponents.each_ref().map(AsRef::as_ref),
            coefficient: &self.coefficient,
        }
    }

    fn takes(&self, ciphertext: &[u8]) -> bool {
        ciphertext.len() == self.modulus.len() && *ciphertext < *self.modulus
    }
}

impl Fleet {
    /// Finds the primes on every core. A smaller fleet is the start of a larger one.
    pub fn generate(seed: Seed, prefix: &str, size: u32, progress: &ProgressBar) -> Result<Self> {
        let count = pair(size.saturating_sub(1)).0 + 1;
        progress.set_length(count.into());
        let found: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
        let next = AtomicU32::new(0);
        let search = || {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(slot) = found.get(index as usize) else { return };
                slot.get_or_init(|| find_prime(seed, index));
                progress.inc(1);
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..machine::cores() {
                scope.spawn(search);
            }
        });
        let primes: Option<_> = found.into_iter().map(|slot| slot.into_inner()?).collect();
        Ok(Self { id_prefix: id_prefix(seed, prefix), primes: primes.context("no prime found")? })
    }

    pub fn id(&self, minion: u32) -> String {
        format!("{}{minion:06}", self.id_prefix)
    }

    /// The `pub` field: PEM with no final newline.
    pub fn public_pem(&self, minion: u32) -> Result<String> {
        let (p, q) = self.factors(minion);
        let modulus = p.as_ref().concatenating_mul(q.as_ref()).to_be_bytes();
        let mut pem = PublicKey::from_parts(&modulus, &EXPONENT.to_be_bytes())?.to_pem()?;
        pem.pop();
        Ok(pem)
    }

    pub fn private_key(&self, minion: u32) -> Result<PrivateKey> {
        let [p_order, q_order] = <[_; 2]>::from(self.factors(minion)).map(order);
        let d = exponent_inverse(&p_order.concatenating_mul(&q_order)).to_be_bytes();
        let Numbers { modulus, primes, exponents, coefficient } = self.numbers(minion)?;
        let e = EXPONENT.to_be_bytes();
        let key = RsaPrivateKeyRef {
            modulus: UintRef::new(&modulus)?,
            public_exponent: UintRef::new(&e)?,
            private_exponent: UintRef::new(&d)?,
            prime1: UintRef::new(&primes[0])?,
            prime2: UintRef::new(&primes[1])?,
            exponent1: UintRef::new(&exponents[0])?,
            exponent2: UintRef::new(&exponents[1])?,
            coefficient: UintRef::new(&coefficient)?,
            other_prime_infos: None,
        };
        Ok(PrivateKey::from_der(&key.to_der()?, Backend::AwsLc)?)
    }

    /// Decrypts for several minions. Where the processor has vectors, they share them.
    pub fn decrypt_all(&self, work: &[Sealed]) -> Result<Vec<Opened>> {
        let Some(kernel) = Backend::Auto.kernel() else {
            return work.iter().map(|sealed| self.decrypt(sealed)).collect();
        };
        let keys = work.iter().map(|it| self.numbers(it.minion)).collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = keys.iter().map(Numbers::parts).collect();
        let mut jobs = Vec::new();
        for ((sealed, key), parts) in work.iter().zip(&keys).zip(&parts) {
            let taken = sealed.ciphertexts.iter().filter(|it| key.takes(it));
            jobs.extend(taken.map(|ciphertext| (parts, &ciphertext[..])));
        }
        let mut blocks = kernel.private_unguarded(&jobs).into_iter();
        let open = |(sealed, key): (&Sealed, &Numbers)| {
            let open = |ciphertext: &Vec<u8>| {
                let mut block = key.takes(ciphertext).then(|| blocks.next())??;
                oaep::decode(sealed.hash, &mut block).map(<[u8]>::to_vec)
            };
            sealed.ciphertexts.iter().map(open).collect()
        };
        Ok(work.iter().zip(&keys).map(open).collect())
    }

    fn decrypt(&self, Sealed { minion, hash, ciphertexts }: &Sealed) -> Result<Opened> {
        let key = self.private_key(*minion)?;
        Ok(ciphertexts.iter().map(|it| Some(key.decrypt(*hash, it)?.to_vec())).collect())
    }

    fn numbers(&self, minion: u32) -> Result<Numbers> {
        let (p, q) = self.factors(minion);
        let q_inverse = q.rem_vartime(p.as_nz_ref()).invert_odd_mod_vartime(p).into_option();
        Ok(Numbers {
            modulus: p.as_ref().concatenating_mul(q.as_ref()).to_be_bytes(),
            primes: [p, q].map(|prime| prime.to_be_bytes()),
            exponents: [p, q].map(|it| exponent_inverse(&order(it)).to_be_bytes_trimmed_vartime()),
            coefficient: q_inverse.context("two primes are equal")?.to_be_bytes(),
        })
    }

    fn factors(&self, minion: u32) -> (&Odd<BoxedUint>, &Odd<BoxedUint>) {
        let (high, low) = pair(minion);
        (&self.primes[high as usize], &self.primes[low as usize])
    }
}

/// What every id starts with. The tag keeps a second run from offering new keys for old ids.
pub fn id_prefix(seed: Seed, prefix: &str) -> String {
    format!("{prefix}{:06x}-", seed.stream(Purpose::Ids, 0).random::<u32>() >> 8)
}

/// Counts through (1, 0), (2, 0), (2, 1), (3, 0) and so on.
fn pair(minion: u32) -> (u32, u32) {
    let high = (8 * minion + 1).isqrt().div_ceil(2);
    (high, minion - high * (high - 1) / 2)
}

fn find_prime(seed: Seed, index: u32) -> Option<Odd<BoxedUint>> {
    // With two high bits set, every product has the full 2048.
    let sieve = SmallFactorsSieveFactory::new(Flavor::Any, PRIME_BITS, SetBits::TwoMsb).ok()?;
    let rng = &mut seed.stream(Purpose::Prime, index);
    let prime = sieve_and_find(rng, sieve, |_, candidate: &BoxedUint| {
        // The exponent has no inverse for a prime that is 1 modulo the exponent.
        candidate.rem_limb(EXPONENT_LIMB) != Limb::ONE
            && is_probable_prime(&candidate.to_be_bytes())
    });
    prime.ok()??.to_odd().into_option()
}

fn order(prime: &Odd<BoxedUint>) -> BoxedUint {
    prime.wrapping_sub(Limb::ONE)
}

/// The exponent's inverse modulo `order`, as `(k * order + 1) / exponent` for the one small `k`
/// that divides evenly. A general inversion would cost more than a decryption.
fn exponent_inverse(order: &BoxedUint) -> BoxedUint {
    let exponent = u64::from(EXPONENT);
    let residue = order.rem_limb(EXPONENT_LIMB).0;
    // The exponent is the prime 2^16 + 1, so an inverse is the power 2^16 - 1.
    let inverse = (0..16).fold(1, |power, _| power * power * residue % exponent);
    let widened = order.resize(order.bits_precision() + Limb::BITS);
    let multiple = widened.wrapping_mul(BoxedUint::from(exponent - inverse));
    multiple.wrapping_add(Limb::ONE).div_rem_limb(EXPONENT_LIMB).0
}

#[cfg(test)]
pub mod tests {
    use std::collections::HashSet;
    use std::sync::{Arc, LazyLock};

    use super::*;

    /// Six minions, for every test that needs some.
    pub static FLEET: LazyLock<Arc<Fleet>> = LazyLock::new(|| Arc::new(fleet(1, 6)));

    fn fleet(seed: u64, size: u32) -> Fleet {
        Fleet::generate(Seed(seed), "t-", size, &ProgressBar::hidden()).unwrap()
    }

    #[test]
    fn no_two_minions_share_a_pair_of_primes() {
        let pairs: HashSet<_> = (0..100_000).map(pair).collect();
        assert_eq!(pairs.len(), 100_000);
        assert!(pairs.iter().all(|&(high, low)| low < high && high < 448));
    }

    #[test]
    fn each_private_key_opens_what_its_public_key_seals_alone_and_together() {
        let case = |minion: u8| {
            let pem = FLEET.public_pem(minion.into()).unwrap();
            let public = PublicKey::from_pem(pem.as_bytes()).unwrap();
            assert_eq!(public.bits(), 2048);
            // The portable back end is a second opinion on the key.
            let ready = public.ready(Backend::Portable).unwrap();
            let seal = |n| ready.encrypt(Hash::Sha1, &[minion, n], &mut rand::rng()).unwrap();
            let bad = [vec![], vec![1; 256], vec![0xff; 256]][usize::from(minion % 3)].clone();
            let ciphertexts = vec![seal(0), bad, seal(1)];
            let opened = vec![Some(vec![minion, 0]), None, Some(vec![minion, 1])];
            (Sealed { minion: minion.into(), hash: Hash::Sha1, ciphertexts }, opened)
        };
        let (sealed, opened): (Vec<_>, Vec<_>) = (0..6).map(case).unzip();
        assert_eq!(FLEET.decrypt_all(&sealed).unwrap(), opened);
        assert_eq!(Vec::from_iter(sealed.iter().map(|it| FLEET.decrypt(it).unwrap())), opened);
    }

    #[test]
    fn the_seed_alone_decides_ids_and_keys() {
        let identity = |fleet: &Fleet| (fleet.id(2), fleet.public_pem(2).unwrap());
        let (first, other) = (identity(&FLEET), identity(&fleet(2, 3)));
        assert_eq!(first, identity(&fleet(1, 3)));
        assert!(first.0 != other.0 && first.1 != other.1);
    }
}
