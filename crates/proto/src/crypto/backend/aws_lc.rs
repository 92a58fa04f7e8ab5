//! Raw operations through AWS-LC. Its safe wrapper has none, and no SHA-224 schemes.

use std::ffi::c_int;
use std::ptr::NonNull;

use aws_lc_sys as ffi;

use super::{PrivateOperation, PublicOperation};
use crate::crypto::RsaError;

/// An owned `RSA` object.
pub(super) struct Rsa(NonNull<ffi::RSA>);

// SAFETY: an `RSA` object is tied to no thread.
unsafe impl Send for Rsa {}
// SAFETY: the key is never changed after loading, and AWS-LC locks its own lazy state.
unsafe impl Sync for Rsa {}

type RawOperation = unsafe extern "C" fn(
    *mut ffi::RSA,
    *mut usize,
    *mut u8,
    usize,
    *const u8,
    usize,
    c_int,
) -> c_int;

impl Rsa {
    /// Takes over what an AWS-LC constructor returned.
    ///
    /// # Safety
    ///
    /// `pointer` must be null, or an `RSA` object that nothing else will free.
    pub(super) unsafe fn own(pointer: *mut ffi::RSA) -> Result<Self, RsaError> {
        NonNull::new(pointer).map(Self).ok_or_else(failure)
    }

    pub(super) fn private(der: &[u8]) -> Result<Self, RsaError> {
        // SAFETY: the pointer and length describe `der`, and the result is a new object.
        unsafe { Self::own(ffi::RSA_private_key_from_bytes(der.as_ptr(), der.len())) }
    }

    pub(super) fn public(der: &[u8]) -> Result<Self, RsaError> {
        // SAFETY: the pointer and length describe `der`, and the result is a new object.
        unsafe { Self::own(ffi::RSA_public_key_from_bytes(der.as_ptr(), der.len())) }
    }

    pub(super) fn pointer(&self) -> *mut ffi::RSA {
        self.0.as_ptr()
    }

    fn unpadded(&self, operation: RawOperation, block: &[u8]) -> Result<Vec<u8>, RsaError> {
        let mut output = vec![0; block.len()];
        let mut written = 0;
        // SAFETY: the key is live, and each buffer is passed with its own length.
        check(unsafe {
            operation(
                self.pointer(),
                &mut written,
                output.as_mut_ptr(),
                output.len(),
                block.as_ptr(),
                block.len(),
                ffi::RSA_NO_PADDING,
            )
        })?;
        (written == output.len()).then_some(output).ok_or(RsaError)
    }
}

impl PrivateOperation for Rsa {
    fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError> {
        self.unpadded(ffi::RSA_sign_raw, block)
    }
}

impl PublicOperation for Rsa {
    fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError> {
        self.unpadded(ffi::RSA_encrypt, block)
    }
}

impl Drop for Rsa {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. AWS-LC zeroes what it frees.
        unsafe { ffi::RSA_free(self.pointer()) }
    }
}

/// AWS-LC returns 1 for success.
pub(super) fn check(status: c_int) -> Result<(), RsaError> {
    if status == 1 { Ok(()) } else { Err(failure()) }
}

/// Empties the thread's error queue, which rustls shares.
pub(super) fn failure() -> RsaError {
    // SAFETY: it takes no arguments and touches only this thread's state.
    unsafe { ffi::ERR_clear_error() };
    RsaError
}
