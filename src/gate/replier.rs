//! What an RSA thread does for one sign-in.

use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use parking_lot::Mutex;

use super::journal::Journal;
use super::verdict::Verdict;
use super::{Rules, WorkHook};
use crate::crypto::{MasterKey, PublicKey, PublishKey};
use crate::handshake::{Challenge, Grant};
use crate::id::MinionId;
use crate::outcome::Outcome;
use crate::secrets::{PublishKeys, RotationSettings, SecretError, SessionKeys};
use crate::store::{KeyCache, Seen};

const BAD_TOKEN: &str = "token did not decrypt; the minion knows another master key, so delete \
    its minion_master.pub if this master is the right one";

/// A reply and what it means.
pub(super) struct Answer {
    pub reply: Option<Vec<u8>>,
    pub outcome: Outcome,
    pub reason: Option<String>,
}

impl Answer {
    pub(super) fn failed(reason: impl ToString) -> Self {
        Self { reply: None, outcome: Outcome::Failed, reason: Some(reason.to_string()) }
    }
}

/// What the RSA threads share.
pub(super) struct Replier {
    pub master: MasterKey,
    pub publish: Mutex<PublishKeys>,
    pub sessions: SessionKeys,
    pub keys: Arc<KeyCache>,
    pub journal: Arc<Journal>,
    pub hook: Option<WorkHook>,
}

impl Replier {
    pub(super) fn answer(&self, verdict: Verdict, challenge: &Challenge, rules: &Rules) -> Answer {
        self.journal.metrics.replies_built.inc();
        if let Some(hook) = &self.hook {
            hook(if let Verdict::Accept { id, .. } = &verdict { Some(id) } else { None });
        }

        self.build(verdict, challenge, rules).unwrap_or_else(Answer::failed)
    }

    fn build(
        &self,
        verdict: Verdict,
        challenge: &Challenge,
        rules: &Rules,
    ) -> Result<Answer, SecretError> {
        match verdict {
            Verdict::Accept { id, key, seen, .. } => self.accept(&id, &key, seen, challenge, rules),
            Verdict::Decline { ret, outcome, reason } => {
                Ok(Answer { reply: Some(challenge.decline(&self.master, ret)?), outcome, reason })
            }
        }
    }

    fn accept(
        &self,
        id: &MinionId,
        minion_key: &PublicKey,
        seen: Seen,
        challenge: &Challenge,
        rules: &Rules,
    ) -> Result<Answer, SecretError> {
        // The publish key first, and then the check. In the other order, a minion revoked in
        // between would get the very key that was made to shut it out.
        let publish_key = self.publish_key(rules.rotation)?;
        match self.keys.store().current(id) {
            Ok(current) if current == Some(seen) => {}
            Ok(_) => {
                return self.build(Verdict::retry("the key changed meanwhile"), challenge, rules);
            }
            Err(error) => return self.build(Verdict::retry(error), challenge, rules),
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        let grant = Grant {
            minion_key,
            publish_key: &publish_key,
            session_key: &self.sessions.derive(id, minion_key, rules.rotation.lifetime, now),
            publish_port: rules.publish_port,
        };
        let accepted = challenge.accept(&self.master, &grant, &mut rand::rng())?;
        let (outcome, reason) = match accepted.bad_token {
            true => (Outcome::BadToken, Some(BAD_TOKEN.into())),
            false => (Outcome::Accepted, None),
        };
        Ok(Answer { reply: Some(accepted.bytes), outcome, reason })
    }

    /// The publish key, after any rotation that is due or that another process has asked for.
    pub(super) fn publish_key(
        &self,
        settings: RotationSettings,
    ) -> Result<Arc<PublishKey>, SecretError> {
        let mut publish = self.publish.lock();
        match self.keys.store().disk().take_rotation_request() {
            Ok(true) => publish.note_revocation(),
            Ok(false) => {}
            Err(error) => self.journal.trouble("cannot read the request for a rotation", &error),
        }
        let rotated = publish.rotate_if_due(&self.master.key, settings, Instant::now());
        let rotated = rotated.inspect_err(|error| self.journal.trouble("cannot rotate", error))?;
        rotated.inspect(|&cause| self.journal.rotated(cause));
        Ok(publish.current())
    }
}
