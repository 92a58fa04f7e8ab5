//! The padded blocks that Salt's signature schemes sign.

use rand::Rng;

use super::{Hash, RsaError, oaep};

const PSS_TRAILER: u8 = 0xbc;

/// An RSA scheme that `sig_algo` can name. A bare [`Hash`] stands for PKCS#1 v1.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signing {
    /// RFC 8017, section 9.2.
    Pkcs1(Hash),
    /// RFC 8017, section 9.1, with MGF1 of the same hash and the longest salt, as in Salt.
    Pss(Hash),
}

impl From<Hash> for Signing {
    fn from(hash: Hash) -> Self {
        Self::Pkcs1(hash)
    }
}

impl Signing {
    /// Those that Salt has.
    pub const ALL: [Self; 8] = [
        Self::Pkcs1(Hash::Sha1),
        Self::Pkcs1(Hash::Sha224),
        Self::Pkcs1(Hash::Sha256),
        Self::Pkcs1(Hash::Sha384),
        Self::Pkcs1(Hash::Sha512),
        Self::Pss(Hash::Sha256),
        Self::Pss(Hash::Sha384),
        Self::Pss(Hash::Sha512),
    ];

    /// The value of `sig_algo`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pkcs1(hash) => hash.signature_name(),
            Self::Pss(Hash::Sha1) => "PSS-SHA1",
            Self::Pss(Hash::Sha224) => "PSS-SHA224",
            Self::Pss(Hash::Sha256) => "PSS-SHA256",
            Self::Pss(Hash::Sha384) => "PSS-SHA384",
            Self::Pss(Hash::Sha512) => "PSS-SHA512",
        }
    }

    /// The scheme of this name, or the default for no name.
    pub fn named(name: Option<&[u8]>) -> Option<Self> {
        let Some(name) = name else { return Some(Hash::default().into()) };
        Self::ALL.into_iter().find(|scheme| scheme.name().as_bytes() == name)
    }

    /// The hash of the message.
    pub fn hash(self) -> Hash {
        let (Self::Pkcs1(hash) | Self::Pss(hash)) = self;
        hash
    }

    /// The block that a key of `bits` signs for `message`.
    pub(super) fn block(self, message: &[u8], bits: usize) -> Result<Vec<u8>, RsaError> {
        self.digest_block(&self.hash().digest(&[message]), bits)
    }

    pub(super) fn digest_block(self, digest: &[u8], bits: usize) -> Result<Vec<u8>, RsaError> {
        match self {
            _ if digest.len() != self.hash().size() => Err(RsaError),
            Self::Pkcs1(hash) => {
                let end = [&[0], hash.digest_info(), digest].concat();
                padded(&[0, 1], 0xff, &end, bits.div_ceil(8))
            }
            Self::Pss(hash) => {
                let mut salt = vec![0; pss_salt_size(hash, bits)?];
                rand::rng().fill_bytes(&mut salt);
                Ok(pss_block(hash, digest, &salt, bits))
            }
        }
    }

    /// Whether `block` stands for `message`. The whole block is made again and compared, so that
    /// no byte of it goes unchecked.
    pub(super) fn matches(self, block: &[u8], message: &[u8], bits: usize) -> bool {
        let expected = match self {
            Self::Pkcs1(_) => self.block(message, bits).ok(),
            Self::Pss(hash) => pss_salt(hash, block, bits)
                .map(|salt| pss_block(hash, &hash.digest(&[message]), &salt, bits)),
        };
        expected.is_some_and(|expected| expected == block)
    }
}

/// PSS fills one bit less than the modulus has.
fn pss_salt_size(hash: Hash, bits: usize) -> Result<usize, RsaError> {
    bits.saturating_sub(1).div_ceil(8).checked_sub(hash.size() + 2).ok_or(RsaError)
}

fn pss_block(hash: Hash, digest: &[u8], salt: &[u8], bits: usize) -> Vec<u8> {
    let seed = hash.digest(&[&[0; 8], digest, salt]);
    let mut data = [&[1], salt].concat();
    oaep::mask(hash, &seed, &mut data);
    let filled = (bits - 1).div_ceil(8);
    data[0] &= 0xff >> (8 * filled - (bits - 1));
    [&vec![0; bits.div_ceil(8) - filled][..], &data, &seed, &[PSS_TRAILER]].concat()
}

fn pss_salt(hash: Hash, block: &[u8], bits: usize) -> Option<Vec<u8>> {
    let (rest, seed) =
        block.split_last()?.1.split_at_checked(block.len().checked_sub(hash.size() + 1)?)?;
    let start = rest.len().checked_sub(pss_salt_size(hash, bits).ok()? + 1)?;
    let mut data = rest[start..].to_vec();
    oaep::mask(hash, seed, &mut data);
    Some(data.split_off(1))
}

/// X9.31 as Salt uses it: the message itself, with no hash identifier.
pub(super) fn x931_block(message: &[u8], size: usize) -> Result<Vec<u8>, RsaError> {
    padded(&[0x6b], 0xbb, &[&[0xba], message, &[0xcc]].concat(), size)
}

/// Whether such a block is below `modulus`. It fills whole bytes, and so may be too large.
pub(super) fn takes_x931(modulus: &[u8]) -> bool {
    *modulus >= *[0x6b, 0xbc].as_slice()
}

fn padded(start: &[u8], filler: u8, end: &[u8], size: usize) -> Result<Vec<u8>, RsaError> {
    let filling = size.checked_sub(start.len() + end.len()).ok_or(RsaError)?;
    Ok([start, &vec![filler; filling], end].concat())
}

/// `modulus - value`, both big-endian and of one length. X9.31 takes either as a signature.
pub(super) fn negated(value: &[u8], modulus: &[u8]) -> Vec<u8> {
    let mut result = modulus.to_vec();
    let mut borrow = false;
    for (digit, &subtrahend) in result.iter_mut().zip(value).rev() {
        let (difference, first) = digit.overflowing_sub(subtrahend);
        let (difference, second) = difference.overflowing_sub(borrow.into());
        (*digit, borrow) = (difference, first | second);
    }
    result
}
