//! Each minion's own key, derived on demand, so that nothing is stored for each minion.

use std::time::{Duration, UNIX_EPOCH};

use hkdf::Hkdf;
use saltgate_proto::crypto::{KeyString, PublicKey};
use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::{SecretError, random};

/// The source of session keys for one run of the daemon, or for all nodes of a database.
pub struct SessionKeys(Hkdf<Sha256>);

impl SessionKeys {
    pub fn new() -> Result<Self, SecretError> {
        Ok(Self::from_secret(random::<32>()?.as_ref()))
    }

    /// Starts from a secret that others may have too.
    pub fn from_secret(secret: &[u8]) -> Self {
        Self(Hkdf::new(None, secret))
    }

    /// The session key that `id` has now.
    pub fn current(&self, id: &MinionId, key: &PublicKey, lifetime: Duration) -> KeyString {
        self.derive(id, key, lifetime, UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// The one that it had a period ago.
    pub fn previous(&self, id: &MinionId, key: &PublicKey, lifetime: Duration) -> KeyString {
        let then = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(lifetime);
        self.derive(id, key, lifetime, then)
    }

    /// The session key of `id` while it holds `key`, at the time `since_1970`.
    ///
    /// Whoever takes over an id with another key gets another session key.
    fn derive(
        &self,
        id: &MinionId,
        key: &PublicKey,
        lifetime: Duration,
        since_1970: Duration,
    ) -> KeyString {
        // An id holds no NUL, so no two pairs of id and key hash the same bytes.
        let holder: [u8; 32] = Sha256::new()
            .chain_update(id.as_str())
            .chain_update([0])
            .chain_update(key.exponent().to_be_bytes())
            .chain_update(key.modulus())
            .finalize()
            .into();
        // Each minion's periods start at another moment, so that expiry makes no storm.
        let offset = u32::from_be_bytes([holder[0], holder[1], holder[2], holder[3]]);
        let period = (since_1970.as_secs() + u64::from(offset)) / lifetime.as_secs().max(1);
        let mut bytes = Zeroizing::new([0; KeyString::RANDOM_BYTES]);
        self.0
            .expand_multi_info(&[b"session", &holder, &period.to_be_bytes()], bytes.as_mut())
            .expect("56 bytes is far below HKDF's limit");
        KeyString::new(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_key_follows_the_id_the_key_and_the_period() {
        let sessions = SessionKeys::new().unwrap();
        let derive = |sessions: &SessionKeys, id: &str, fill: u8, second: u64| {
            let key = PublicKey::from_parts(&[fill; 256], &[1, 0, 1]).unwrap();
            let id = MinionId::offered(id.as_bytes()).unwrap();
            let [lifetime, now] = [100, second].map(Duration::from_secs);
            sessions.derive(&id, &key, lifetime, now).expose().to_vec()
        };
        let first = derive(&sessions, "a", 0xff, 0);
        assert_eq!(first.len(), 76);
        assert_ne!(first, derive(&sessions, "b", 0xff, 0));
        assert_ne!(first, derive(&sessions, "a", 0xfd, 0));
        assert_ne!(first, derive(&SessionKeys::new().unwrap(), "a", 0xff, 0));
        let mut over_time: Vec<_> =
            (0..=100).map(|now| derive(&sessions, "a", 0xff, now)).collect();
        over_time.dedup();
        assert_eq!(over_time.len(), 2);
    }
}
