//! The padded blocks that Salt's two signature schemes sign.

use super::{Hash, RsaError};

/// PKCS#1 v1.5 (RFC 8017, section 9.2).
pub(super) fn pkcs1_block(hash: Hash, message: &[u8], size: usize) -> Result<Vec<u8>, RsaError> {
    pkcs1_digest_block(hash, &hash.digest(&[message]), size)
}

pub(super) fn pkcs1_digest_block(
    hash: Hash,
    digest: &[u8],
    size: usize,
) -> Result<Vec<u8>, RsaError> {
    if digest.len() != hash.size() {
        return Err(RsaError);
    }
    let content = [&[0], hash.digest_info(), digest].concat();
    padded(&[0, 1], 0xff, &content, size)
}

/// X9.31 as Salt uses it: the message itself, with no hash identifier.
pub(super) fn x931_block(message: &[u8], size: usize) -> Result<Vec<u8>, RsaError> {
    padded(&[0x6b], 0xbb, &[&[0xba], message, &[0xcc]].concat(), size)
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
