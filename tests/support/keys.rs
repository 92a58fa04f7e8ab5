//! RSA keys for tests, made once for each run and used through the `rsa` crate.

use std::sync::OnceLock;

use rsa::pkcs1::{DecodeRsaPrivateKey, EncodeRsaPublicKey, LineEnding};
use rsa::pkcs8::EncodePublicKey;
use rsa::{BoxedUint, PrivateKey, PublicKey};

/// A key pair.
pub struct Key {
    pub private: PrivateKey,
    /// PKCS#1, as Salt writes it.
    pub private_pem: String,
    /// SubjectPublicKeyInfo, with a final newline.
    pub public_pem: String,
}

impl Key {
    /// A new pair.
    pub fn generate(bits: usize) -> Self {
        let pem = saltgate_proto::crypto::PrivateKey::generate_pem(bits, None).unwrap();
        Self::from_pem(String::from_utf8(pem.to_vec()).unwrap())
    }

    pub fn from_pem(private_pem: String) -> Self {
        let private = PrivateKey::from_pkcs1_pem(&private_pem).unwrap();
        let public_pem = private.to_public_key().to_public_key_pem(LineEnding::LF).unwrap();
        Self { private, private_pem, public_pem }
    }

    /// One of four shared minion keys of 2048 bits.
    pub fn nth(index: usize) -> &'static Self {
        static KEYS: [OnceLock<Key>; 4] = [const { OnceLock::new() }; 4];
        KEYS[index].get_or_init(|| Self::generate(2048))
    }

    /// The master key that tests share.
    pub fn master() -> &'static Self {
        static KEY: OnceLock<Key> = OnceLock::new();
        KEY.get_or_init(|| Self::generate(2048))
    }

    pub fn public(&self) -> PublicKey {
        self.private.to_public_key()
    }

    /// The public key as PKCS#1.
    pub fn pkcs1_pem(&self) -> String {
        self.public().to_pkcs1_pem(LineEnding::LF).unwrap()
    }
}

/// A public key with any exponent and a modulus of `bytes` bytes, to which nobody has the secret.
pub fn pem_with(exponent: u64, bytes: usize) -> String {
    let modulus = BoxedUint::from_be_slice_vartime(&vec![0xc5; bytes]);
    PublicKey::new_unchecked(modulus, exponent.into()).to_public_key_pem(LineEnding::LF).unwrap()
}
