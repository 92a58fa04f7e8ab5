//! Seeded keys, some with primes at the limits of the arithmetic.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rsa::BoxedUint;
use rsa::pkcs1::der::Decode;
use rsa::pkcs1::{EncodeRsaPrivateKey, RsaPrivateKeyRef};
use rsa::traits::{PrivateKeyParts, PublicKeyParts};
use saltgate_lanes::{Kernel, PrivateParts};
use saltgate_proto::crypto::backend::is_probable_prime;
use saltgate_proto::crypto::{Backend, PrivateKey};

/// The vector back ends that this processor has.
pub fn native_backends() -> impl Iterator<Item = Backend> {
    Backend::ALL.into_iter().filter(|each| each.kernel().is_some())
}

/// Those, and the plain twins of the ones that it may lack.
pub fn vector_backends() -> impl Iterator<Item = Backend> {
    native_backends().chain([Backend::PlainIfma, Backend::PlainAvx512])
}

/// Their kernels, in the same order.
pub fn kernels() -> impl Iterator<Item = Kernel> {
    vector_backends().filter_map(Backend::kernel)
}

/// What a prime's bytes are like, but for the first and the last few.
#[derive(Clone, Copy, Debug)]
pub enum Filling {
    Random,
    Ones,
    Zeros,
}

pub fn parts(der: &[u8]) -> PrivateParts<'_> {
    let key = RsaPrivateKeyRef::from_der(der).unwrap();
    PrivateParts {
        modulus: key.modulus.as_bytes(),
        exponent: 65537,
        primes: [key.prime1.as_bytes(), key.prime2.as_bytes()],
        exponents: [key.exponent1.as_bytes(), key.exponent2.as_bytes()],
        coefficient: key.coefficient.as_bytes(),
    }
}

pub struct Key(pub rsa::PrivateKey);

impl Key {
    /// From primes of so many bytes.
    pub fn new(lengths: [usize; 2], filling: Filling) -> Self {
        let rng = &mut StdRng::seed_from_u64(lengths[0] as u64);
        let [p, q] = lengths.map(|length| {
            let mut bytes = vec![0; length];
            match filling {
                Filling::Random => rng.fill_bytes(&mut bytes),
                Filling::Ones => bytes.fill(0xff),
                Filling::Zeros => {}
            }
            // With two high bits set, the product has its full size.
            bytes[0] |= 0xc0;
            while !is_probable_prime(&bytes) {
                rng.fill_bytes(&mut bytes[length - 3..]);
                bytes[length - 1] |= 1;
            }
            BoxedUint::from_be_slice_vartime(&bytes)
        });
        let bits = p.bits_precision() + q.bits_precision();
        let wide = |bytes: &[u8]| BoxedUint::from_be_slice(bytes, bits).unwrap();
        let [p, q, one, e] = [&*p.to_be_bytes(), &*q.to_be_bytes(), &[1], &[1, 0, 1]].map(wide);
        let order = p.wrapping_sub(&one).wrapping_mul(q.wrapping_sub(&one));
        let d = e.invert_mod(&order.to_nz().unwrap()).unwrap();
        let [n, d] = [p.wrapping_mul(&q), d]
            .map(|each| BoxedUint::from_be_slice_vartime(&each.to_be_bytes_trimmed_vartime()));
        Self(
            rsa::PrivateKey::from_components_with_wide_primes(n, 65537_u32.into(), d, vec![p, q])
                .unwrap(),
        )
    }

    /// Loads it into the bare kernel, with other private exponents if some are given.
    pub fn load_bare(&self, kernel: Kernel, exponent: Option<&[u8]>) -> saltgate_lanes::PrivateKey {
        let der = self.der();
        let own = parts(&der);
        let exponents = exponent.map_or(own.exponents, |exponent| [exponent; 2]);
        kernel.private_key(&PrivateParts { exponents, ..own }).unwrap()
    }

    pub fn der(&self) -> Vec<u8> {
        self.0.to_pkcs1_der().unwrap().as_bytes().into()
    }

    pub fn load(&self, backend: Backend) -> PrivateKey {
        let key = PrivateKey::from_der(&self.der(), backend).unwrap();
        assert_eq!(key.backend(), backend);
        key
    }

    /// Any number below the modulus.
    pub fn random_input(&self, rng: &mut StdRng) -> Vec<u8> {
        let (modulus, mut bytes) = (self.0.n().to_be_bytes(), vec![0xff; self.0.size()]);
        while bytes[..] >= modulus[modulus.len() - bytes.len()..] {
            rng.fill_bytes(&mut bytes);
        }
        bytes
    }

    /// Numbers at which a carry, a borrow or a reduction is most likely to go wrong.
    pub fn edge_inputs(&self) -> Vec<Vec<u8>> {
        let (n, size) = (self.0.n().as_ref(), self.0.size());
        let wide = |bytes: &[u8]| BoxedUint::from_be_slice(bytes, n.bits_precision()).unwrap();
        let (one, ones) = (wide(&[1]), wide(&vec![0xff; size - 1]));
        let mut edges = vec![wide(&[0]), one.clone(), n.wrapping_sub(&one), ones];
        for prime in self.0.primes() {
            let prime = wide(&prime.to_be_bytes_trimmed_vartime());
            edges.extend([prime.wrapping_sub(&one), prime.wrapping_add(&one)]);
            edges.extend([n.wrapping_sub(&prime), prime]);
        }
        let bytes = edges.iter().map(BoxedUint::to_be_bytes);
        bytes.map(|bytes| bytes[bytes.len() - size..].to_vec()).collect()
    }
}
