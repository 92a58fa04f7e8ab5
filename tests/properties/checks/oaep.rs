//! The constant-time OAEP decoder against the plain reading of RFC 8017.

use saltgate_proto::crypto::{Hash, oaep};
use sha2::Digest;

/// `plain` is a block before masking, and gets the right label hash if its last seed byte is
/// even. The decoder finds a message exactly where the padding is right. Says whether it did.
pub fn check(plain: &[u8]) -> bool {
    check_with::<sha1::Sha1>(Hash::Sha1, plain) | check_with::<sha2::Sha224>(Hash::Sha224, plain)
}

fn check_with<D: Digest>(hash: Hash, plain: &[u8]) -> bool {
    let label = D::digest([]);
    let (size, mut block) = (label.len(), plain.to_vec());
    if block.len() < 2 * size + 2 {
        assert_eq!(oaep::decode(hash, &mut block), None);
        return false;
    }
    let (seed, data) = block[1..].split_at_mut(size);
    if seed[size - 1] % 2 == 0 {
        data[..size].copy_from_slice(&label);
    }
    let padded = data.strip_prefix(&label[..]).filter(|_| plain[0] == 0);
    let expected = padded.and_then(|padded| {
        let zeros = padded.iter().take_while(|&&byte| byte == 0).count();
        padded[zeros..].strip_prefix(&[1]).map(Vec::from)
    });
    mask::<D>(seed, data);
    mask::<D>(data, seed);
    assert_eq!(oaep::decode(hash, &mut block), expected.as_deref());
    expected.is_some()
}

fn mask<D: Digest>(seed: &[u8], target: &mut [u8]) {
    let pad = (0_u32..).flat_map(|counter| D::digest([seed, &counter.to_be_bytes()].concat()));
    target.iter_mut().zip(pad).for_each(|(byte, pad)| *byte ^= pad);
}
