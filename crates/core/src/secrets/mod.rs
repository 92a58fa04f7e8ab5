//! The master key, the publish key and the session keys: who has them, and when they change.

pub mod key_files;
mod local;
pub mod master_files;
mod passphrase;
mod publish;
pub mod saved;
mod session;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::TryRng;
use rand::rngs::SysRng;
use saltgate_proto::crypto::{KeyString, PublicKey, PublishKey, RsaError};
use saltgate_proto::id::MinionId;
use zeroize::Zeroizing;

pub use local::LocalSecrets;
use publish::PublishKeys;
pub use publish::{RotationCause, RotationSettings};
pub use session::SessionKeys;

use crate::audit::Actor;
use crate::state::StoreError;

pub type KeyResult = Result<Arc<PublishKey>, SecretError>;

/// Where the keys that accepted minions get come from. Its calls may block.
pub trait Secrets: Send + Sync {
    /// The publish key as it has been at some moment since `asked`.
    fn publish_key(&self, rotation: RotationSettings, asked: Instant) -> KeyResult;

    fn session_key(
        &self,
        id: &MinionId,
        key: &PublicKey,
        lifetime: Duration,
    ) -> Result<KeyString, SecretError> {
        Ok(self.own_sessions()?.current(id, key, lifetime))
    }

    // The rest is for secrets that are saltgate's own to make and rotate.

    /// What derives the session keys, if the secrets are saltgate's own.
    fn own_sessions(&self) -> Result<Arc<SessionKeys>, SecretError> {
        Err(SecretError::not_ours())
    }

    /// Makes a rotation due, since a master key is retired. Shared secrets are renewed already.
    fn master_key_retired(&self) {}

    /// Makes any rotation that is due. A failure is logged, and the rotation stays due.
    fn keep_up(&self, _: RotationSettings) {}

    /// Replaces the publish key at once, and gives the new one.
    fn rotate(&self, _: RotationSettings, _: Actor) -> KeyResult {
        Err(SecretError::not_ours())
    }

    /// A publish key that no minion revoked so far has had. No rotation is put off to be merged.
    fn unexposed_key(&self, _: RotationSettings) -> KeyResult {
        Err(SecretError::not_ours())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("no random bytes: {0}")]
    Random(#[from] rand::rngs::SysError),
    /// Whoever holds the secret did not give it. The minion is told to try again.
    #[error("{0}")]
    Unavailable(String),
    #[error(transparent)]
    Rsa(#[from] RsaError),
}

impl SecretError {
    pub(crate) fn not_ours() -> Self {
        Self::Unavailable("the master holds the publish key".into())
    }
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

pub fn random_key() -> Result<KeyString, SecretError> {
    Ok(KeyString::new(&*random()?))
}
