//! The keys that saltgate itself holds.

pub mod master_files;
mod publish;
pub mod saved;
mod session;

use rand::TryRng;
use rand::rngs::SysRng;
use zeroize::Zeroizing;

pub use publish::{PublishKeys, RotationCause, RotationSettings};
pub use session::SessionKeys;

use crate::crypto::RsaError;

/// Why no new secret could be made.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    /// The kernel gave no random bytes.
    #[error("no random bytes: {0}")]
    Random(#[from] rand::rngs::SysError),
    /// The secret could not be signed.
    #[error(transparent)]
    Rsa(#[from] RsaError),
}

/// Bytes straight from the kernel: the thread's generator would repeat itself after a fork.
fn random<const N: usize>() -> Result<Zeroizing<[u8; N]>, SecretError> {
    let mut bytes = Zeroizing::new([0; N]);
    SysRng.try_fill_bytes(bytes.as_mut())?;
    Ok(bytes)
}
