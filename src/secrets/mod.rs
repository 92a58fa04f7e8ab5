//! The keys that saltgate itself holds.

pub mod master_files;
mod passphrase;
mod publish;
pub mod saved;
mod session;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::TryRng;
use rand::rngs::SysRng;
use zeroize::Zeroizing;

pub use publish::{PublishKeys, RotationCause, RotationSettings};
pub use session::SessionKeys;

use crate::crypto::{KeyString, PrivateKey, PublicKey, PublishKey, RsaError};
use crate::id::MinionId;
use crate::store::StoreError;

/// Where the keys that accepted minions get come from.
pub trait SecretSource: Send + Sync {
    /// The publish key as it has been at some moment since `asked`, signed by `master`.
    fn publish_key(
        &self,
        master: &PrivateKey,
        rotation: RotationSettings,
        asked: Instant,
    ) -> Result<Arc<PublishKey>, SecretError>;

    /// The session key of `id`, which holds `key`.
    fn session_key(
        &self,
        id: &MinionId,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<KeyString, SecretError>;
}

/// Why a secret cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    /// The kernel gave no random bytes.
    #[error("no random bytes: {0}")]
    Random(#[from] rand::rngs::SysError),
    /// Whoever holds the secret did not give it. The minion is told to try again.
    #[error("{0}")]
    Unavailable(String),
    /// The secret could not be signed.
    #[error(transparent)]
    Rsa(#[from] RsaError),
}

impl From<StoreError> for SecretError {
    fn from(error: StoreError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// Bytes straight from the kernel: the thread's generator would repeat itself after a fork.
pub fn random<const N: usize>() -> Result<Zeroizing<[u8; N]>, SecretError> {
    let mut bytes = Zeroizing::new([0; N]);
    SysRng.try_fill_bytes(bytes.as_mut())?;
    Ok(bytes)
}

/// A new key string.
pub fn random_key() -> Result<KeyString, SecretError> {
    Ok(KeyString::new(&*random()?))
}
