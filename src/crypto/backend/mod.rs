//! Raw RSA arithmetic. This folder holds the only unsafe code.

#[allow(unsafe_code)]
mod aws_lc;
#[allow(unsafe_code)]
pub(super) mod key_file;
mod portable;
#[allow(unsafe_code)]
mod prime;

pub use self::prime::is_probable_prime;
use super::RsaError;

/// Who does the arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// AWS-LC's assembly.
    #[default]
    AwsLc,
    /// The `rsa` crate: pure Rust, and several times slower.
    Portable,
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
    /// The name used in settings and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::AwsLc => "aws-lc",
            Self::Portable => "portable",
        }
    }

    /// Loads and checks a private key in PKCS#1 DER.
    pub(super) fn private(self, der: &[u8]) -> Result<Box<dyn PrivateOperation>, RsaError> {
        Ok(match self {
            Self::AwsLc => Box::new(aws_lc::Rsa::private(der)?),
            Self::Portable => Box::new(portable::private(der)?),
        })
    }

    /// Loads a public key in PKCS#1 DER.
    pub(super) fn public(self, der: &[u8]) -> Result<Box<dyn PublicOperation>, RsaError> {
        Ok(match self {
            Self::AwsLc => Box::new(aws_lc::Rsa::public(der)?),
            Self::Portable => Box::new(portable::public(der)?),
        })
    }
}
