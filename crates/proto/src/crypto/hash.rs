//! The hashes that a minion can choose, and Salt's names for the schemes built on them.

use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

/// The hash inside an encryption or signature scheme.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hash {
    /// What a minion means when it names none.
    #[default]
    Sha1,
    /// For minions in FIPS mode.
    Sha224,
    /// From Salt 3008.7, like the two that follow.
    Sha256,
    Sha384,
    Sha512,
}

const MAX_DIGEST_BYTES: usize = 64;

/// A digest, kept on the stack.
pub(super) struct Output([u8; MAX_DIGEST_BYTES], usize);

impl std::ops::Deref for Output {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

impl Hash {
    pub const ALL: [Self; 5] = [Self::Sha1, Self::Sha224, Self::Sha256, Self::Sha384, Self::Sha512];

    /// The value of `enc_algo`.
    pub fn encryption_name(self) -> &'static str {
        match self {
            Self::Sha1 => "OAEP-SHA1",
            Self::Sha224 => "OAEP-SHA224",
            Self::Sha256 => "OAEP-SHA256",
            Self::Sha384 => "OAEP-SHA384",
            Self::Sha512 => "OAEP-SHA512",
        }
    }

    /// The value of `sig_algo` for PKCS#1 v1.5.
    pub fn signature_name(self) -> &'static str {
        match self {
            Self::Sha1 => "PKCS1v15-SHA1",
            Self::Sha224 => "PKCS1v15-SHA224",
            Self::Sha256 => "PKCS1v15-SHA256",
            Self::Sha384 => "PKCS1v15-SHA384",
            Self::Sha512 => "PKCS1v15-SHA512",
        }
    }

    /// The hash that `naming` gives this name, or the default for no name.
    pub fn named(name: Option<&[u8]>, naming: fn(Self) -> &'static str) -> Option<Self> {
        let Some(name) = name else {
            return Some(Self::default());
        };
        Self::ALL.into_iter().find(|&hash| naming(hash).as_bytes() == name)
    }

    /// The length of a digest.
    pub fn size(self) -> usize {
        match self {
            Self::Sha1 => 20,
            Self::Sha224 => 28,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }

    /// The digest of the parts, joined.
    pub(super) fn digest(self, parts: &[&[u8]]) -> Output {
        fn run<D: Digest>(parts: &[&[u8]], output: &mut [u8]) {
            let hasher = parts.iter().fold(D::new(), D::chain_update);
            output.copy_from_slice(&hasher.finalize());
        }
        let mut output = [0; MAX_DIGEST_BYTES];
        match self {
            Self::Sha1 => run::<Sha1>(parts, &mut output[..self.size()]),
            Self::Sha224 => run::<Sha224>(parts, &mut output[..self.size()]),
            Self::Sha256 => run::<Sha256>(parts, &mut output[..self.size()]),
            Self::Sha384 => run::<Sha384>(parts, &mut output[..self.size()]),
            Self::Sha512 => run::<Sha512>(parts, &mut output[..self.size()]),
        }
        Output(output, self.size())
    }

    /// The DER that comes before the digest in a PKCS#1 v1.5 signature (RFC 8017, section 9.2).
    pub(super) fn digest_info(self) -> &'static [u8] {
        match self {
            Self::Sha1 => b"\x30\x21\x30\x09\x06\x05\x2b\x0e\x03\x02\x1a\x05\x00\x04\x14",
            Self::Sha224 => {
                b"\x30\x2d\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x04\x05\x00\x04\x1c"
            }
            Self::Sha256 => {
                b"\x30\x31\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x01\x05\x00\x04\x20"
            }
            Self::Sha384 => {
                b"\x30\x41\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x02\x05\x00\x04\x30"
            }
            Self::Sha512 => {
                b"\x30\x51\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x03\x05\x00\x04\x40"
            }
        }
    }
}
