//! Raw operations through the `rsa` crate.

use rand::rngs::SysRng;
use rsa::hazmat::{rsa_decrypt_and_check, rsa_encrypt};
use rsa::pkcs1::der::Decode;
use rsa::pkcs1::{DecodeRsaPrivateKey, RsaPublicKeyRef};
use rsa::traits::PublicKeyParts;
use rsa::{BoxedUint, PrivateKey, PublicKey};
use zeroize::Zeroizing;

use super::{PrivateOperation, PublicOperation};
use crate::crypto::{PUBLIC_KEY_BITS, RsaError};

pub(super) fn private(der: &[u8]) -> Result<PrivateKey, RsaError> {
    PrivateKey::from_pkcs1_der(der).map_err(|_| RsaError)
}

pub(super) fn public(der: &[u8]) -> Result<PublicKey, RsaError> {
    let key = RsaPublicKeyRef::from_der(der).map_err(|_| RsaError)?;
    let [n, e] = [key.modulus, key.public_exponent]
        .map(|part| BoxedUint::from_be_slice_vartime(part.as_bytes()));
    PublicKey::new_with_size_limits(n, e, PUBLIC_KEY_BITS).map_err(|_| RsaError)
}

impl PrivateOperation for PrivateKey {
    fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError> {
        // Without a generator the operation would not be blinded.
        on_number(self, block, |input| rsa_decrypt_and_check(self, Some(&mut SysRng), input))
    }
}

impl PublicOperation for PublicKey {
    fn apply(&self, block: &[u8]) -> Result<Vec<u8>, RsaError> {
        on_number(self, block, |input| rsa_encrypt(self, input))
    }
}

fn on_number(
    key: &impl PublicKeyParts,
    block: &[u8],
    operation: impl FnOnce(&BoxedUint) -> rsa::Result<BoxedUint>,
) -> Result<Vec<u8>, RsaError> {
    let input = BoxedUint::from_be_slice(block, key.n_bits_precision()).map_err(|_| RsaError)?;
    let input = Zeroizing::new(input);
    if *input >= *key.n().as_ref() {
        return Err(RsaError);
    }
    let output = Zeroizing::new(operation(&input).map_err(|_| RsaError)?);
    let bytes = Zeroizing::new(output.to_be_bytes());
    let start = bytes.len().checked_sub(block.len()).ok_or(RsaError)?;
    Ok(bytes[start..].to_vec())
}
