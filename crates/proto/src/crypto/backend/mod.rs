//! Raw RSA arithmetic. This folder and `saltgate-lanes` hold the only unsafe code.

#[allow(unsafe_code)]
mod aws_lc;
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
    /// The fastest that this processor has.
    #[default]
    Auto,
    /// Eight vector lanes.
    Avx512Ifma,
    /// Four vector lanes.
    Avx2,
    /// AWS-LC's assembly. It also does what is not worth a vector, or does not fit one.
    AwsLc,
    /// The `rsa` crate: pure Rust, and several times slower.
    Portable,
    /// IFMA's arithmetic in plain Rust, for tests.
    #[serde(skip)]
    PlainLanes,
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
    /// Those that a daemon can use, fastest first.
    pub const ALL: [Self; 4] = [Self::Avx512Ifma, Self::Avx2, Self::AwsLc, Self::Portable];

    /// The name used in settings and logs.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether this processor can run it.
    pub fn is_available(self) -> bool {
        !matches!(self, Self::Avx512Ifma | Self::Avx2) || self.kernel().is_some()
    }

    /// What `Auto` stands for here.
    pub fn resolved(self) -> Self {
        match self {
            Self::Auto if saltgate_lanes::IS_OPTIMISED => {
                Self::ALL.into_iter().find(|each| each.is_available()).unwrap_or(Self::AwsLc)
            }
            Self::Auto => Self::AwsLc,
            chosen => chosen,
        }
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

    pub(super) fn kernel(self) -> Option<Kernel> {
        match self.resolved() {
            Self::Avx512Ifma => Kernel::ifma(),
            Self::Avx2 => Kernel::avx2(),
            Self::PlainLanes => Some(Kernel::plain()),
            Self::Auto | Self::AwsLc | Self::Portable => None,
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
