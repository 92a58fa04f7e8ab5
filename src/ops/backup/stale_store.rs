//! Recognising a store that is older than the backup, such as a snapshot or the restore of an
//! earlier backup. A merge would take its stale keys and tokens for later decisions.

use std::sync::Arc;

use anyhow::bail;
use saltgate_core::audit::{Audit, AuditEvent, Line, Stream};
use saltgate_core::state::Folder;
use saltgate_core::tokens::{ListedToken, Tokens};
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;

use super::audit_log::Log;
use super::keys::{KeptOutReason, KeyPlan};
use super::later_changes::LaterChanges;
use super::plan::Target;
use super::records::is_live;
use super::unpack::Saved;

/// A store, and what a merge would do to it.
pub(super) struct StaleStoreCheck<'a> {
    pub saved: &'a Saved,
    pub target: &'a Target,
    /// The store's own audit log.
    pub own: &'a Log,
    pub later: &'a LaterChanges,
    pub keys: &'a KeyPlan,
}

impl StaleStoreCheck<'_> {
    /// A log that lacks lines may only be damaged, so the store must also have failed to follow
    /// one.
    pub(super) fn ensure_not_older(&self) -> anyhow::Result<()> {
        let lines = self.saved.log.missing_from(self.own);
        let missed = LaterChanges::of(lines.iter().copied());
        let sign = self.revoked_key(&missed).or(self.used_token(&missed)?);
        if let Some(sign) = sign.or_else(|| self.missing_key(&lines)) {
            bail!(
                "the store is older than the backup: {sign}. Restore into a new folder: move the \
                 state folder away, and in front of a master its pki_dir too, or give another \
                 --state-dir. With a database, then move that folder into an empty database"
            );
        }
        Ok(())
    }

    /// Whether nothing was decided about the id after `time`.
    fn is_last(&self, id: &MinionId, time: &str) -> bool {
        self.later.decisions.get(id).is_none_or(|it| it.time.as_str() <= time)
    }

    fn revoked_key(&self, missed: &LaterChanges) -> Option<String> {
        let (id, _, time) = missed.revoked.iter().find(|(id, key, time)| {
            self.target.keys.fingerprint(Folder::Accepted, id) == Some(*key)
                && !self.saved.keys.accepts(id, *key)
                && self.is_last(id, time)
        })?;
        let id = Escaped(id.as_str().as_bytes());
        Some(format!("it still accepts the key of {id}, which was revoked at {time}"))
    }

    fn used_token(&self, missed: &LaterChanges) -> anyhow::Result<Option<String>> {
        if missed.changed_tokens.is_empty() {
            return Ok(None);
        }
        let saved = Tokens::in_folder(Audit::new(Arc::clone(&self.saved.state))).list()?;
        let uses = |token: &ListedToken| token.facts.as_ref().map_or(0, |(_, used)| *used);
        let is_behind = |own: &ListedToken| {
            let saved = saved.binary_search_by_key(&own.name, |it| it.name).map(|at| &saved[at]);
            is_live(own)
                && missed.changed_tokens.contains(&own.name.to_string())
                && saved.ok().is_none_or(|saved| uses(saved) > uses(own))
        };
        let own = self.target.tokens.list()?;
        let name = own.into_iter().find(is_behind).map(|token| token.name);
        Ok(name.map(|name| format!("it does not know that token {name} was used or revoked")))
    }

    /// A key that would count as deleted since, although the store never had it.
    fn missing_key(&self, lines: &[&Line]) -> Option<String> {
        // A log that was lost, or has dropped its oldest lines, says nothing of the time before it.
        let mut starts: [Option<&String>; Stream::ALL.len()] = Default::default();
        for line in &self.own.lines {
            let time =
                if let AuditEvent::Restore { taken } = &line.event { taken } else { &line.time };
            let start = &mut starts[line.stream() as usize];
            *start = Some(start.map_or(time, |start| start.min(time)));
        }
        let first = starts.into_iter().flatten().min().filter(|_| self.own.flaw.is_none())?;
        let is_covered =
            |line: &&Line| line.time >= *starts[line.stream() as usize].unwrap_or(first);
        let missed = LaterChanges::of(lines.iter().copied().filter(is_covered));
        let key = self.keys.kept_out.iter().find(|key| {
            key.why == KeptOutReason::Deleted
                && missed.decisions.get(&key.id).is_some_and(|it| self.is_last(&key.id, &it.time))
        })?;
        let id = Escaped(key.id.as_str().as_bytes());
        Some(format!("it does not know that {id} was {}", key.state))
    }
}
