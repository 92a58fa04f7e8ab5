//! Opens a request that is not a sign-in with the master's keys, to see whether it may pass.

use super::Mode;
use super::era::Era;
use crate::id::MinionId;
use crate::relay::{Refusal, Sorted};
use crate::store::Folder;
use crate::wire::other::Other;
use crate::wire::sealed::TOKEN_TEXT;
use crate::wire::value::{Map, Value};

const NOT_ITS_TOKEN: Refusal = "its tok is not from the id's accepted key";

impl Era {
    pub(super) fn triage(&self, body: &[u8]) -> Result<Sorted, Refusal> {
        match Other::parse(body).map_err(|fault| fault.0)? {
            Other::Clear(command) => Sorted::clear(command, body),
            Other::UnderSessionKey(id, sealed) => self.under_session_key(id, sealed),
            // Without the engine the release is unknown, and the master judges.
            Other::UnderPublishKey(version, _)
                if self.engine.is_some() && version < self.terms.minimum_version =>
            {
                Err("its protocol version is below minimum_auth_version")
            }
            Other::UnderPublishKey(_, sealed) => self.under_publish_key(sealed),
        }
    }

    fn under_session_key(&self, id: &[u8], sealed: &[u8]) -> Result<Sorted, Refusal> {
        let id = self.accepted(id)?;
        let session = self
            .files
            .as_ref()
            .and_then(|(keys, sessions)| sessions.recall(&id, keys.store()).ok()?);
        // Without a file, a worker may still have the key in memory.
        let Some(key) = session.and_then(|session| session.key) else {
            return Ok(Sorted::unproven(Some(id)));
        };
        match key.open(sealed) {
            Some(plain) => {
                let load = load(&plain)?;
                if load.bytes("id") != Some(id.as_str().as_bytes()) {
                    return Err("it names two ids");
                }
                self.check_token(&id, load.get("tok").ok_or(NOT_ITS_TOKEN)?)?;
                Ok(Sorted::opened(&load, Some(id)))
            }
            // The master signed this minion in, with what its worker had in memory.
            None if self.gate.is_none() => Ok(Sorted::unproven(Some(id))),
            None => Err("it is not under the id's session key"),
        }
    }

    fn under_publish_key(&self, sealed: &[u8]) -> Result<Sorted, Refusal> {
        let key = self.engine.as_ref().and_then(|engine| engine.last_key());
        match key.and_then(|key| key.open(sealed)) {
            Some(plain) => {
                let load = load(&plain)?;
                // Older minions fetch files without naming themselves.
                let id = load.bytes("id").map(|id| self.accepted(id)).transpose()?;
                // They also leave the token out of some requests, which the master allows.
                if let Some((id, token)) = id.as_ref().zip(load.get("tok").filter(|t| !t.is_nil()))
                {
                    self.check_token(id, token)?;
                }
                Ok(Sorted::opened(&load, id))
            }
            None if self.live_gate().is_none() => Ok(Sorted::unproven(None)),
            None => Err("it is not under the publish key"),
        }
    }

    /// A session file outlives its id's key, so only the token shows who holds the accepted one.
    fn check_token(&self, id: &MinionId, token: Value<'_>) -> Result<(), Refusal> {
        let token = token.bytes().ok_or(NOT_ITS_TOKEN)?;
        let found = self.files.as_ref().and_then(|(keys, _)| keys.lookup(id).ok()?);
        let key = found
            .filter(|found| found.seen.folder == Folder::Accepted)
            .and_then(|found| found.key.as_ref()?.as_ref().ok()?.ready(self.backend).ok());
        // A key that cannot be read here is left for the master to judge by.
        key.is_none_or(|key| key.verifies_x931(TOKEN_TEXT, token))
            .then_some(())
            .ok_or(NOT_ITS_TOKEN)
    }

    /// The master would make a session file for any id, so strangers stop here.
    fn accepted(&self, id: &[u8]) -> Result<MinionId, Refusal> {
        let check = if self.mode == Mode::Answer { MinionId::offered } else { MinionId::stored };
        let id = check(id).map_err(|_| "its id is not valid")?;
        // A fault of the disk is left for the master to meet, since `bad load` costs a sign-in.
        match self.files.as_ref().map(|(keys, _)| keys.store().seen(Folder::Accepted, &id)) {
            Some(Ok(None)) => Err("its id has no accepted key"),
            _ => Ok(id),
        }
    }
}

fn load(plain: &[u8]) -> Result<Map<'_>, Refusal> {
    Value::parse(plain)
        .and_then(Value::map)
        .map_err(|fault| fault.0)?
        .ok_or("its load is not a map")
}
