//! What was decided since a backup was taken, as far as the audit logs tell.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use saltgate_core::audit::{AuditEvent, FILE_IS_DAMAGED, FOLDER_IS_GONE, KeyEvent, Line};
use saltgate_core::state::Folder;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;

use super::audit_log::{Log, SavedLog, mark};

/// The `via` of a restore's own lines, unless the operator asked for that key.
pub(super) const VIA: &str = "saltgate restore";

/// An id's state, and its key unless the file is no key.
pub(super) type KeyEntry = (Folder, Option<Fingerprint>);

/// The last decision about an id.
pub(super) struct Decision {
    /// `None` after a deletion.
    pub entry: Option<KeyEntry>,
    pub time: String,
    /// Only the operator's copy of the log has it, so the store may not have followed it.
    pub is_news: bool,
    /// The keys that this decision, or an earlier one since the backup, took from the id.
    pub revoked: Vec<Fingerprint>,
}

/// What has happened to keys and tokens since the backup.
#[derive(Default)]
pub(super) struct LaterChanges {
    pub decisions: BTreeMap<MinionId, Decision>,
    pub deleted_while_pending: BTreeSet<MinionId>,
    /// The ids whose files were lost with a whole folder. That folder may have been made again.
    pub lost_with: BTreeMap<MinionId, Folder>,
    /// Each accepted key that was taken away, and when.
    pub revoked: Vec<(MinionId, Fingerprint, String)>,
    /// Every id that has a line.
    pub ids: BTreeSet<MinionId>,
    /// Tokens that were used or revoked after the backup read them.
    pub changed_tokens: BTreeSet<String>,
    /// Each token and id whose use came while the backup was being taken.
    pub uses_meanwhile: Vec<(String, String)>,
    /// The lines that the backup's log lacks, in order of time.
    pub lines: Vec<Line>,
    /// Whether some of those are not in the store's own log either.
    pub has_news: bool,
}

impl LaterChanges {
    pub(super) fn new(saved: &SavedLog, own: &Log, given: &Log) -> Self {
        let mut met = HashSet::new();
        let all = (own.lines.iter().map(|line| (line, false)))
            .chain(given.lines.iter().map(|line| (line, true)));
        let mut lines: Vec<_> =
            all.filter(|(line, _)| !saved.has(line) && met.insert(mark(line))).collect();
        lines.sort_by_key(|(line, _)| &line.time);
        let mut later = Self::default();
        for line in &saved.meanwhile {
            match &line.event {
                AuditEvent::Token { action, token, detail } if action == "use" => {
                    later.uses_meanwhile.push((token.clone(), detail.clone().unwrap_or_default()));
                }
                _ => later.follow(line, false),
            }
        }
        for (line, is_news) in lines {
            if saved.precedes(line) {
                later.follow(line, is_news);
            }
            later.has_news |= is_news;
            later.lines.push(line.clone());
        }
        later
    }

    /// What `lines` alone tell.
    pub(super) fn of<'a>(lines: impl Iterator<Item = &'a Line>) -> Self {
        let (mut later, mut lines) = (Self::default(), Vec::from_iter(lines));
        lines.sort_by_key(|line| &line.time);
        lines.into_iter().for_each(|line| later.follow(line, false));
        later
    }

    fn follow(&mut self, line: &Line, is_news: bool) {
        let (id, from, to, fingerprint) = match &line.event {
            AuditEvent::Key(KeyEvent { id, from, to, fingerprint, .. }) => {
                (id, *from, *to, *fingerprint)
            }
            AuditEvent::KeyUndone(key) => {
                (&key.id, key.to, key.from, key.replaced.or(key.fingerprint))
            }
            AuditEvent::Token { action, token, .. } if action != "create" => {
                self.changed_tokens.insert(token.clone());
                return;
            }
            _ => return,
        };
        self.ids.insert(id.clone());
        let is_decided = |folder| matches!(folder, Some(Folder::Accepted | Folder::Rejected));
        let is_accepted = to == Some(Folder::Accepted);
        let via = line.actor.via.as_deref();
        // A file that gets damaged or lost has a line too, but that is no decision.
        let is_damage = (fingerprint.is_none() && (is_accepted || from == to))
            || matches!(via, Some(FOLDER_IS_GONE | FILE_IS_DAMAGED));
        // Nor is an accept by a restore, which may not have known of a revocation.
        let is_restored = is_accepted && via == Some(VIA);
        if via == Some(FOLDER_IS_GONE) && is_decided(from) {
            self.lost_with.extend(from.map(|folder| (id.clone(), folder)));
        } else if is_decided(from) || is_decided(to) {
            self.lost_with.remove(id);
        }
        if (is_decided(from) || is_decided(to)) && !is_damage && !is_restored {
            let mut revoked = self.decisions.remove(id).map(|it| it.revoked).unwrap_or_default();
            if let (AuditEvent::Key(key), Some(Folder::Accepted)) = (&line.event, from) {
                let old = key.replaced.or(fingerprint);
                let old = old.filter(|old| !is_accepted || Some(*old) != fingerprint);
                self.revoked.extend(old.map(|old| (id.clone(), old, line.time.clone())));
                revoked.extend(old);
            }
            let (entry, time) = (to.map(|folder| (folder, fingerprint)), line.time.clone());
            self.decisions.insert(id.clone(), Decision { entry, time, is_news, revoked });
        } else if (from, to) == (Some(Folder::Pending), None) {
            self.deleted_while_pending.insert(id.clone());
        }
    }
}
