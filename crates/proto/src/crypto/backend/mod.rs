//! Raw RSA arithmetic. This folder and `saltgate-lanes` hold the only unsafe code.

#[allow(unsafe_code)]
mod aws_lc;
pub(super) mod choice;
#[allow(unsafe_code)]
pub(super) mod key_file;
mod portable;
#[allow(unsafe_code)]
mod prime;
mod vector;

use saltgate_lanes::Kernel;
use zeroize::Zeroizing;

pub use self::prime::is_probable_prime;
pub(super) use self::vector::VectorKey;
use super::{PublicKey, RsaError};

/// Who does the arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Backend {
    /// The fastest on this processor, for the size of the master key.
    #[default]
    Auto,
    /// Eight vector lanes of 52 bits.
    Avx512Ifma,
    /// Eight narrower lanes, for AVX-512 without IFMA.
    Avx512,
    /// Four vector lanes.
    Avx2,
    /// AWS-LC's assembly. It also does what is not worth a vector, or does not fit one.
    AwsLc,
    /// The `rsa` crate: pure Rust, and several times slower.
    Portable,
    /// IFMA's arithmetic in plain Rust, for tests.
    #[serde(skip)]
    PlainIfma,
    /// The same for AVX-512 without IFMA.
    #[serde(skip)]
    PlainAvx512,
}

/// `block^d mod n`, blinded, and checked with the public exponent before it is returned.
pub(super) trait PrivateOperation: Send + Sync {
    /// Input and output are big-endian and as long as the modulus.
    fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError>;
}

/// `block^e mod n`.
pub(super) trait PublicOperation: Send + Sync {
    /// Input and output are big-endian and as long as the modulus.
    fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError>;
}

impl Backend {
    /// Those that a daemon can use. On most processors, the earlier is the faster.
    pub const ALL: [Self; 5] =
        [Self::Avx512Ifma, Self::Avx512, Self::Avx2, Self::AwsLc, Self::Portable];

    /// The name used in settings and logs.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether this processor can run it.
    pub fn is_available(self) -> bool {
        !matches!(self, Self::Avx512Ifma | Self::Avx512 | Self::Avx2) || self.kernel().is_some()
    }

    /// What `Auto` stands for here, until [`PrivateKey::choose_backend`] has timed a key.
    ///
    /// [`PrivateKey::choose_backend`]: super::PrivateKey::choose_backend
    pub fn resolved(self) -> Self {
        self.candidates().next().unwrap_or(Self::AwsLc)
    }

    /// This one, or those that `Auto` chooses from.
    pub(super) fn candidates(self) -> impl Iterator<Item = Self> {
        let is_for_auto = move |each: &Self| {
            self == Self::Auto && saltgate_lanes::IS_OPTIMISED && each.kernel().is_some()
        };
        Self::ALL.into_iter().filter(is_for_auto).chain((self != Self::Auto).then_some(self))
    }

    /// How many operations are best done together.
    pub fn batch_size(self) -> usize {
        self.kernel().map_or(1, Kernel::lanes)
    }

    /// `input^e mod n` for each input of each key.
    pub fn public_all(
        self,
        work: &[(&PublicKey, &[Zeroizing<Vec<u8>>])],
    ) -> Vec<Vec<Result<Vec<u8>, RsaError>>> {
        if let Some(kernel) = self.kernel() {
            return vector::public_all(kernel, work);
        }
        let one_by_one = work.iter().map(|(key, inputs)| {
            let key = key.ready(self);
            inputs.iter().map(|input| key.as_ref().map_err(|_| RsaError)?.apply(input)).collect()
        });
        one_by_one.collect()
    }

    /// Its vector arithmetic, if it has any that this processor can run.
    pub fn kernel(self) -> Option<Kernel> {
        match self {
            Self::Auto => self.resolved().kernel(),
            Self::Avx512Ifma => Kernel::ifma(),
            Self::Avx512 => Kernel::avx512(),
            Self::Avx2 => Kernel::avx2(),
            Self::PlainIfma => Some(Kernel::plain_ifma()),
            Self::PlainAvx512 => Some(Kernel::plain_avx512()),
            Self::AwsLc | Self::Portable => None,
        }
    }

    /// Loads and checks a private key in PKCS#1 DER, for one operation at a time.
    pub(super) fn private(self, der: &[u8]) -> Result<Box<dyn PrivateOperation>, RsaError> {
        Ok(match self {
            Self::Portable => Box::new(portable::private(der)?),
            _ => Box::new(aws_lc::Rsa::private(der)?),
        })
    }

    /// Loads a public key in PKCS#1 DER, for one operation at a time.
    pub(super) fn public(self, der: &[u8]) -> Result<Box<dyn PublicOperation>, RsaError> {
        Ok(match self {
            Self::Portable => Box::new(portable::public(der)?),
            _ => Box::new(aws_lc::Rsa::public(der)?),
        })
    }
}
