//! The master's keys, for checking requests. The master checks each again, so what cannot be
//! checked here is left to it: `bad load` would cost the minion a sign-in.

use futures_util::future::BoxFuture;
use saltgate_core::requests::Keyring;
use saltgate_core::state::Folder;
use saltgate_proto::crypto::{Backend, KeyString, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;

use super::Mode;
use super::master_run::MasterRun;

impl Keyring for MasterRun {
    /// The master would make a session file for any id, so strangers stop here.
    fn sender<'a>(
        &'a self,
        id: &'a [u8],
    ) -> BoxFuture<'a, Result<(MinionId, Option<PublicKey>), Refusal>> {
        Box::pin(async {
            let check =
                if self.mode == Mode::Answer { MinionId::offered } else { MinionId::stored };
            let id = check(id).map_err(|_| Refusal::Malformed)?;
            let Some((keys, _)) = &self.files else { return Ok((id, None)) };
            let found = keys.find(&id).await.ok().flatten();
            match found.filter(|found| found.seen.folder == Folder::Accepted) {
                Some(found) => Ok((id, found.key.clone().and_then(Result::ok))),
                None if matches!(keys.store().seen(Folder::Accepted, &id), Ok(None)) => {
                    Err(Refusal::NotAccepted)
                }
                None => Ok((id, None)),
            }
        })
    }

    /// Without a file, a worker may still have the key in memory.
    fn session_key(
        &self,
        id: &MinionId,
        _: Option<&PublicKey>,
    ) -> Result<Option<KeyString>, Refusal> {
        let files = self.files.as_ref();
        Ok(files.and_then(|(keys, sessions)| sessions.recall(id, keys.store()).ok()??.key))
    }

    fn publish_key(&self) -> BoxFuture<'_, Result<Option<KeyString>, Refusal>> {
        Box::pin(async { Ok(self.engine.as_ref().and_then(|engine| engine.last_key())) })
    }

    /// Without the engine the release is unknown.
    fn minimum_version(&self) -> u8 {
        self.engine.as_ref().map_or(0, |_| self.terms.minimum_version)
    }

    fn backend(&self) -> Backend {
        self.backend
    }

    fn hands_out_keys(&self) -> bool {
        self.live_auth().is_some()
    }

    fn is_checked_again(&self) -> bool {
        true
    }
}
