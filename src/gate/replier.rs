//! What an RSA thread does for one sign-in.

use std::sync::Arc;
use std::time::Instant;

use super::journal::Journal;
use super::verdict::Verdict;
use super::{Rules, WorkHook};
use crate::crypto::{MasterKey, PublicKey};
use crate::handshake::{Challenge, Grant};
use crate::id::MinionId;
use crate::outcome::Outcome;
use crate::secrets::{SecretError, SecretSource};
use crate::store::{KeyCache, Seen};
use crate::wire::reply::Ret;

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
    pub secrets: Box<dyn SecretSource>,
    pub keys: Arc<KeyCache>,
    pub journal: Arc<Journal>,
    pub hook: Option<WorkHook>,
}

impl Replier {
    pub(super) fn answer(
        &self,
        verdict: Verdict,
        challenge: &Challenge,
        rules: &Rules,
        arrived: Instant,
    ) -> Answer {
        self.journal.metrics.replies_built.inc();
        if let Some(hook) = &self.hook {
            hook(if let Verdict::Accept { id, .. } = &verdict { Some(id) } else { None });
        }
        let (ret, outcome, reason) = match verdict {
            Verdict::Accept { id, key, seen, .. } => match self
                .accept(&id, &key, seen, challenge, rules, arrived)
            {
                Err(SecretError::Unavailable(reason)) => (Ret::Wait, Outcome::Retry, Some(reason)),
                answer => return answer.unwrap_or_else(Answer::failed),
            },
            Verdict::Decline { ret, outcome, reason } => (ret, outcome, reason),
        };
        let reply = challenge.decline(&self.master, ret);
        reply.map_or_else(Answer::failed, |reply| Answer { reply: Some(reply), outcome, reason })
    }

    fn accept(
        &self,
        id: &MinionId,
        minion_key: &PublicKey,
        seen: Seen,
        challenge: &Challenge,
        rules: &Rules,
        arrived: Instant,
    ) -> Result<Answer, SecretError> {
        // The publish key first, and then the check. In the other order, a minion revoked in
        // between would get the very key that was made to shut it out.
        let publish_key = self.secrets.publish_key(&self.master.key, rules.rotation, arrived)?;
        let current = self.keys.store().current(id);
        if current.map_err(|error| SecretError::Unavailable(error.to_string()))? != Some(seen) {
            return Err(SecretError::Unavailable("the key changed meanwhile".into()));
        }
        let grant = Grant {
            minion_key,
            publish_key: &publish_key,
            session_key: &self.secrets.session_key(id, minion_key, rules.rotation.lifetime)?,
            publish_port: rules.publish_port,
        };
        let accepted = challenge.accept(&self.master, &grant, &mut rand::rng())?;
        let (outcome, reason) = match accepted.bad_token {
            true => (Outcome::BadToken, Some(BAD_TOKEN.into())),
            false => (Outcome::Accepted, None),
        };
        Ok(Answer { reply: Some(accepted.bytes), outcome, reason })
    }
}
