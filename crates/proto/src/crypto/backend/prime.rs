//! A primality test for loadgen's keys. AWS-LC's is several times faster than pure Rust.

use std::ptr::null_mut;

use aws_lc_sys as ffi;

use super::aws_lc::check;

/// Lets AWS-LC choose as many Miller-Rabin rounds as a random candidate of this size needs.
const ROUNDS_FOR_GENERATION: std::ffi::c_int = 0;

/// Whether a big-endian number is prime. It must be random, not chosen by a peer.
pub fn is_probable_prime(candidate: &[u8]) -> bool {
    // SAFETY: the pointer and length describe `candidate`. Both objects are new, are used only
    // if they are not null, and are freed once, by functions that take null.
    let status = unsafe {
        let number = ffi::BN_bin2bn(candidate.as_ptr(), candidate.len(), null_mut());
        let scratch = ffi::BN_CTX_new();
        let status = if number.is_null() || scratch.is_null() {
            -1
        } else {
            ffi::BN_is_prime_ex(number, ROUNDS_FOR_GENERATION, scratch, null_mut())
        };
        ffi::BN_CTX_free(scratch);
        ffi::BN_free(number);
        status
    };
    check(status).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prime_passes_and_a_product_of_two_does_not() {
        let mersenne = |exponent: u32| (1_u128 << exponent) - 1;
        assert!(is_probable_prime(&mersenne(127).to_be_bytes()));
        assert!(!is_probable_prime(&(mersenne(61) * mersenne(31)).to_be_bytes()));
        assert!(!is_probable_prime(&[]));
    }
}
