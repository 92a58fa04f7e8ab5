//! OAEP padding (RFC 8017, section 7.1) with an empty label.

use rand::CryptoRng;
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq};
use zeroize::Zeroizing;

use super::{Hash, RsaError};

/// Pads `message` to a block of `size` bytes.
pub fn encode(
    hash: Hash,
    message: &[u8],
    size: usize,
    rng: &mut impl CryptoRng,
) -> Result<Zeroizing<Vec<u8>>, RsaError> {
    if message.len() + 2 * hash.size() + 2 > size {
        return Err(RsaError);
    }
    let mut block = Zeroizing::new(vec![0; size]);
    let (seed, data) = block[1..].split_at_mut(hash.size());
    let start = data.len() - message.len();
    data[..hash.size()].copy_from_slice(&hash.digest(&[]));
    data[start - 1] = 1;
    data[start..].copy_from_slice(message);
    rng.fill_bytes(seed);
    mask(hash, seed, data);
    mask(hash, data, seed);
    Ok(block)
}

/// Unmasks `block` in place and finds its message.
///
/// Every kind of bad padding takes the same path and time: telling one from another is all that
/// Manger's attack needs.
pub fn decode(hash: Hash, block: &mut [u8]) -> Option<&[u8]> {
    if block.len() < 2 * hash.size() + 2 {
        return None;
    }
    let (first, rest) = block.split_first_mut()?;
    let (seed, data) = rest.split_at_mut(hash.size());
    mask(hash, data, seed);
    mask(hash, seed, data);
    let (label, padded) = data.split_at(hash.size());

    let mut valid = first.ct_eq(&0) & label.ct_eq(&hash.digest(&[]));
    let mut in_padding = Choice::from(1);
    let mut start = 0_u32;
    for (byte, next) in padded.iter().zip(1_u32..) {
        let (zero, one) = (byte.ct_eq(&0), byte.ct_eq(&1));
        start.conditional_assign(&next, in_padding & one);
        valid &= !in_padding | zero | one;
        in_padding &= zero;
    }
    bool::from(valid & !in_padding).then_some(&padded[start as usize..])
}

/// XORs MGF1 of `seed` into `target`.
pub(super) fn mask(hash: Hash, seed: &[u8], target: &mut [u8]) {
    for (chunk, counter) in target.chunks_mut(hash.size()).zip(0_u32..) {
        let pad = hash.digest(&[seed, &counter.to_be_bytes()]);
        chunk.iter_mut().zip(pad.iter()).for_each(|(byte, pad)| *byte ^= pad);
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    /// A block whose unmasked form was changed by `spoil`.
    fn spoiled(hash: Hash, spoil: impl Fn(&mut [u8])) -> Vec<u8> {
        let mut block = encode(hash, b"", 256, &mut StdRng::seed_from_u64(1)).unwrap().to_vec();
        decode(hash, &mut block).unwrap();
        spoil(&mut block);
        let (seed, data) = block[1..].split_at_mut(hash.size());
        mask(hash, seed, data);
        mask(hash, data, seed);
        block
    }

    #[test]
    fn each_kind_of_bad_padding_is_refused() {
        for hash in Hash::ALL {
            assert_eq!(decode(hash, &mut spoiled(hash, |_| {})), Some(&b""[..]));
            // The leading byte, the label hash, the run of zeros, and the separator.
            for (at, flip) in [(0, 1), (hash.size() + 1, 1), (200, 2), (255, 1)] {
                assert_eq!(decode(hash, &mut spoiled(hash, |block| block[at] ^= flip)), None);
            }
        }
    }

    #[test]
    fn the_longest_message_fits_and_no_longer() {
        let rng = &mut StdRng::seed_from_u64(2);
        let mut block = encode(Hash::Sha1, &[1; 214], 256, rng).unwrap();
        assert_eq!(decode(Hash::Sha1, &mut block), Some(&[1; 214][..]));
        assert!(encode(Hash::Sha1, &[1; 215], 256, rng).is_err());
    }
}
