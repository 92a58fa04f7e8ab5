//! Keys, and the RSA schemes that Salt uses. Padding is done here, once, for every back end.

pub mod backend;
mod hash;
mod key_string;
mod master_key;
pub mod oaep;
mod other_key;
mod pem;
mod private_key;
mod public_key;
mod signature;

pub use backend::Backend;
pub use hash::Hash;
pub use key_string::KeyString;
pub use master_key::{MasterKey, PubSig, PublishKey, pub_key_text};
pub use other_key::{is_other_key, other_key_mark};
pub use pem::{Fingerprint, Pem};
pub use private_key::{PRIVATE_KEY_BITS, PrivateJob, PrivateKey, PrivateKeyError};
pub use public_key::{
    KeyError, KeyMark, MAX_KEY_FILE_BYTES, PUBLIC_KEY_BITS, Plaintext, PublicKey, ReadyKey,
};
pub use signature::Signing;

/// An RSA operation that gave no result. It says no more, so that failures look alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the RSA operation failed")]
pub struct RsaError;
