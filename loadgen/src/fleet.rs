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
use saltgate_proto::crypto::backend::is_probable_prime;
use saltgate_proto::crypto::{Backend, PrivateKey, PublicKey};

use crate::machine;
use crate::seed::{Purpose, Seed};

const PRIME_BITS: u32 = 1024;
const EXPONENT: u32 = 65537;
const EXPONENT_LIMB: NonZero<Limb> = NonZero::<Limb>::new_unwrap(Limb::from_u32(EXPONENT));

pub struct Fleet {
    id_prefix: String,
    primes: Vec<Odd<BoxedUint>>,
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
        let (p, q) = self.factors(minion);
        let (p_order, q_order) = (p.wrapping_sub(Limb::ONE), q.wrapping_sub(Limb::ONE));
        let q_inverse = q.rem_vartime(p.as_nz_ref()).invert_odd_mod_vartime(p).into_option();
        let [n, e, d, p, q, dp, dq, q_inverse] = [
            &p.as_ref().concatenating_mul(q.as_ref()),
            &BoxedUint::from(EXPONENT),
            &exponent_inverse(&p_order.concatenating_mul(&q_order)),
            p,
            q,
            &exponent_inverse(&p_order),
            &exponent_inverse(&q_order),
            &q_inverse.context("two primes are equal")?,
        ]
        .map(BoxedUint::to_be_bytes);
        let key = RsaPrivateKeyRef {
            modulus: UintRef::new(&n)?,
            public_exponent: UintRef::new(&e)?,
            private_exponent: UintRef::new(&d)?,
            prime1: UintRef::new(&p)?,
            prime2: UintRef::new(&q)?,
            exponent1: UintRef::new(&dp)?,
            exponent2: UintRef::new(&dq)?,
            coefficient: UintRef::new(&q_inverse)?,
            other_prime_infos: None,
        };
        Ok(PrivateKey::from_der(&key.to_der()?, Backend::default())?)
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

    use saltgate_proto::crypto::Hash;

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
    fn each_private_key_opens_what_its_public_key_seals() {
        for minion in 0..6 {
            let public = PublicKey::from_pem(FLEET.public_pem(minion).unwrap().as_bytes()).unwrap();
            assert_eq!(public.bits(), 2048);
            // The portable back end is a second opinion on the key.
            let ready = public.ready(Backend::Portable).unwrap();
            let sealed = ready.encrypt(Hash::Sha1, b"secret", &mut rand::rng()).unwrap();
            let opened = FLEET.private_key(minion).unwrap().decrypt(Hash::Sha1, &sealed);
            assert_eq!(opened.unwrap().as_slice(), b"secret");
        }
    }

    #[test]
    fn the_seed_alone_decides_ids_and_keys() {
        let identity = |fleet: &Fleet| (fleet.id(2), fleet.public_pem(2).unwrap());
        let (first, other) = (identity(&FLEET), identity(&fleet(2, 3)));
        assert_eq!(first, identity(&fleet(1, 3)));
        assert!(first.0 != other.0 && first.1 != other.1);
    }
}
