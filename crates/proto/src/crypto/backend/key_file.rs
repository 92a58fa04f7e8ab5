//! Private key files through AWS-LC, which reads every encryption that Salt has used for them.

use std::ffi::{CString, c_int};
use std::ptr::{NonNull, null, null_mut};

use aws_lc_sys as ffi;
use zeroize::Zeroizing;

use super::aws_lc::{Rsa, check, failure};
use crate::crypto::RsaError;

type Secret = Zeroizing<Vec<u8>>;

/// An owned memory `BIO`.
struct Buffer(NonNull<ffi::BIO>);

impl Buffer {
    fn new() -> Result<Self, RsaError> {
        // SAFETY: `BIO_s_mem` gives a static method table, and the result is a new object.
        NonNull::new(unsafe { ffi::BIO_new(ffi::BIO_s_mem()) }).map(Self).ok_or_else(failure)
    }

    fn contents(&self) -> Result<Secret, RsaError> {
        let (mut start, mut length) = (null(), 0);
        // SAFETY: the buffer is a live memory `BIO`, and both outputs are local variables.
        check(unsafe { ffi::BIO_mem_contents(self.0.as_ptr(), &mut start, &mut length) })?;
        if start.is_null() {
            return Err(RsaError);
        }
        // SAFETY: AWS-LC just described these bytes, and nothing writes to them meanwhile.
        Ok(Zeroizing::new(unsafe { std::slice::from_raw_parts(start, length) }.to_vec()))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. AWS-LC zeroes what it frees.
        unsafe { ffi::BIO_free(self.0.as_ptr()) };
    }
}

fn read(pem: &[u8], passphrase: &[u8]) -> Result<Rsa, RsaError> {
    let passphrase = Zeroizing::new(CString::new(passphrase).map_err(|_| RsaError)?);
    let input = Buffer::new()?;
    // SAFETY: the buffer is live, and the pointer and length describe `pem`.
    check(unsafe { ffi::BIO_write_all(input.0.as_ptr(), pem.as_ptr().cast(), pem.len()) })?;
    // SAFETY: with no callback, the last argument is read as a C string, which it is. It is
    // never null, so AWS-LC never prompts. The result is a new object.
    unsafe {
        let passphrase = passphrase.as_ptr().cast_mut().cast();
        Rsa::own(ffi::PEM_read_bio_RSAPrivateKey(input.0.as_ptr(), null_mut(), None, passphrase))
    }
}

/// The PKCS#1 DER of the key in `pem`.
pub(crate) fn open(pem: &[u8], passphrase: &[u8]) -> Result<Secret, RsaError> {
    let (key, output) = (read(pem, passphrase)?, Buffer::new()?);
    // SAFETY: both objects are live.
    check(unsafe { ffi::i2d_RSAPrivateKey_bio(output.0.as_ptr(), key.pointer()) })?;
    output.contents()
}

/// A new key as PKCS#1 PEM, encrypted as Salt does it if there is a passphrase.
pub(crate) fn generate(bits: usize, passphrase: Option<&[u8]>) -> Result<Secret, RsaError> {
    let bits = number(bits)?;
    // SAFETY: the result is a new object, and there is no callback to take an argument.
    let key = unsafe { Rsa::own(ffi::RSA_generate_key(bits, 65537, null_mut(), null_mut())) }?;
    write(&key, passphrase)
}

/// The key in `pem`, in the same form under a `new` passphrase or none.
pub(crate) fn encrypt(pem: &[u8], old: &[u8], new: Option<&[u8]>) -> Result<Secret, RsaError> {
    write(&read(pem, old)?, new)
}

fn number(value: usize) -> Result<c_int, RsaError> {
    c_int::try_from(value).map_err(|_| RsaError)
}

fn write(key: &Rsa, passphrase: Option<&[u8]>) -> Result<Secret, RsaError> {
    let output = Buffer::new()?;
    let (cipher, start, length) = match passphrase {
        // SAFETY: it takes no arguments and gives a static table.
        Some(text) => (unsafe { ffi::EVP_aes_256_cbc() }, text.as_ptr(), number(text.len())?),
        None => (null(), null(), 0),
    };
    // SAFETY: both objects are live, and `start` and `length` describe the passphrase.
    check(unsafe {
        let output = output.0.as_ptr();
        ffi::PEM_write_bio_RSAPrivateKey(
            output,
            key.pointer(),
            cipher,
            start,
            length,
            None,
            null_mut(),
        )
    })?;
    output.contents()
}
