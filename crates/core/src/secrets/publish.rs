//! The fleet-wide key and its rotation. With files it lives in memory, so each start makes a new one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use saltgate_proto::crypto::PublishKey;

use super::{SecretError, random_key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RotationSettings {
    /// The longest that one key is used.
    pub lifetime: Duration,
    /// Whether deleting or rejecting a key calls for a rotation.
    pub after_revocation: bool,
    /// Revocations this soon after such a rotation share the next one.
    pub merge_window: Duration,
}

impl RotationSettings {
    /// Why a key is to be replaced that is `age` old, and that a revoked minion may know if `owed`.
    pub fn due(
        self,
        age: Duration,
        made_for: Option<RotationCause>,
        owed: bool,
    ) -> Option<RotationCause> {
        let merging = made_for == Some(RotationCause::Revocation) && age < self.merge_window;
        if owed && self.after_revocation && !merging {
            return Some(RotationCause::Revocation);
        }
        (age >= self.lifetime).then_some(RotationCause::Timer)
    }

    /// The same, but no rotation is put off to be merged.
    pub fn at_once(self) -> Self {
        Self { merge_window: Duration::ZERO, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotationCause {
    /// It had served its time.
    Timer,
    /// A minion that may know it was revoked.
    Revocation,
    /// The master behind this node changed it.
    Master,
    /// The program that publishes jobs asked for it.
    Request,
}

impl RotationCause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Timer => "timer",
            Self::Revocation => "revocation",
            Self::Master => "master",
            Self::Request => "request",
        }
    }
}

/// The current publish key, and what is known of the next rotation.
#[derive(Debug)]
pub(super) struct PublishKeys {
    pub current: Arc<PublishKey>,
    made_at: Instant,
    made_for: Option<RotationCause>,
    /// Whether a minion that may know the key has been revoked.
    pub owed: bool,
    /// Whether a rotation is due whatever the settings say.
    pub demanded: bool,
}

impl PublishKeys {
    pub fn new(now: Instant) -> Result<Self, SecretError> {
        let current = PublishKey::new(random_key()?);
        Ok(Self { current, made_at: now, made_for: None, owed: false, demanded: false })
    }

    /// Replaces the key if that is due, and says why. After an error it is still due.
    pub fn rotate_if_due(
        &mut self,
        settings: RotationSettings,
        now: Instant,
    ) -> Result<Option<RotationCause>, SecretError> {
        let age = now.saturating_duration_since(self.made_at);
        self.owed &= settings.after_revocation;
        let demanded = self.demanded.then_some(RotationCause::Request);
        let made_for = demanded.or(settings.due(age, self.made_for, self.owed));
        if made_for.is_some() {
            *self = Self { made_for, ..Self::new(now)? };
        }
        Ok(made_for)
    }
}

#[cfg(test)]
mod tests {
    use super::RotationCause::*;
    use super::*;

    #[test]
    fn the_first_revocation_rotates_at_once_and_the_next_ones_share_a_rotation() {
        let settings = RotationSettings {
            lifetime: Duration::from_secs(1000),
            after_revocation: true,
            merge_window: Duration::from_secs(300),
        };
        let start = Instant::now();
        let mut keys = PublishKeys::new(start).unwrap();
        // The second, whether a key is revoked then, and the rotation that follows.
        let story = [
            (0, false, None),
            (1, true, Some(Revocation)),
            (61, true, None),
            (121, true, None),
            (300, false, None),
            (301, false, Some(Revocation)),
            (1300, false, None),
            (1301, false, Some(Timer)),
            (1302, true, Some(Revocation)),
        ];
        for (second, revoked, expected) in story {
            let before = Arc::clone(&keys.current);
            keys.owed |= revoked;
            let now = start + Duration::from_secs(second);
            assert_eq!(keys.rotate_if_due(settings, now).unwrap(), expected, "{second}");
            assert_eq!(keys.current.secret.expose() != before.secret.expose(), expected.is_some());
        }
    }
}
