//! One line of the audit log, and the file that it belongs in.

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::inert_json;
use serde::{Deserialize, Serialize};

use super::{Actor, By};
use crate::os::clock::{self, Time};
use crate::state::Folder;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum AuditEvent {
    /// A key was stored, moved, replaced or deleted.
    Key(KeyEvent),
    /// The line before it about this key was written, and then the change failed.
    KeyUndone(KeyEvent),
    /// A join token was made, used or revoked. `token` is its public name.
    Token { action: String, token: String, detail: Option<String> },
    /// `fsck --repair` moved a file of the state folder to the quarantine.
    Repair { path: String, problem: String, kept_at: String },
    /// The state was replaced with a backup that was taken at this time.
    Restore { taken: String },
    /// The admission policy of several nodes was changed to this one.
    Policy { policy: String },
    /// `saltgate rekey` took this step, or the daemon has `found` another master key.
    MasterKey { step: String, old: Option<Fingerprint>, new: Option<Fingerprint> },
    /// The publish key changed.
    Rotation { cause: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyEvent {
    pub id: MinionId,
    /// Where the id's file was, if it had one.
    pub from: Option<Folder>,
    /// Where it is now, unless it was deleted.
    pub to: Option<Folder>,
    /// Of the key that was stored, moved or deleted, unless the file is no key.
    pub fingerprint: Option<Fingerprint>,
    /// Of the key that gave way to it.
    pub replaced: Option<Fingerprint>,
}

impl KeyEvent {
    /// The accepted key that it takes away, if it does.
    pub fn revoked(&self) -> Option<Fingerprint> {
        let old = self.replaced.or(self.fingerprint.filter(|_| self.to != self.from));
        old.filter(|_| self.from == Some(Folder::Accepted))
    }
}

/// An event, with who caused it and when.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub format: u32,
    /// RFC 3339 in UTC, to the microsecond, so that it sorts as text.
    pub time: String,
    #[serde(flatten)]
    pub event: AuditEvent,
    #[serde(flatten)]
    pub actor: Actor,
    /// The master that wrote it, where several share the log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub master: Option<String>,
    /// How many like it were left out since the last one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u64>,
}

/// Each stream has files of its own, so that a stranger's lines never push out an operator's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// What people and their programs did, with tokens and rotations.
    Operators,
    /// Keys that a sign-in got accepted.
    Admissions,
    /// Keys that a sign-in left pending, rejected or denied.
    Attempts,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Operators, Self::Admissions, Self::Attempts];

    pub fn name(self) -> &'static str {
        match self {
            Self::Operators => "operators",
            Self::Admissions => "admissions",
            Self::Attempts => "attempts",
        }
    }

    /// Its file. Generation 0 is being written, and higher ones are older.
    pub fn path(self, generation: u32) -> String {
        let name = self.name();
        match generation {
            0 => format!("{}/{name}.jsonl", crate::state::AUDIT),
            _ => format!("{}/{name}.{generation}.jsonl", crate::state::AUDIT),
        }
    }
}

pub fn timestamp(time: Time) -> String {
    humantime::format_rfc3339_micros(clock::system_time(time)).to_string()
}

impl Line {
    pub(super) fn now(actor: &Actor, event: AuditEvent) -> Self {
        let time = timestamp(clock::now());
        Self { format: FORMAT, time, event, actor: actor.clone(), master: None, repeats: None }
    }

    /// Its time as a number. One that is damaged counts as now.
    pub fn micros(&self) -> Time {
        let time = humantime::parse_rfc3339(&self.time).ok();
        let since_1970 = time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        since_1970.map_or_else(clock::now, clock::micros)
    }

    /// As it is stored and printed, without the line ending.
    pub fn text(&self) -> serde_json::Result<String> {
        Ok(inert_json(&serde_json::to_string(self)?))
    }

    /// The change to a key that it tells of, made or undone.
    pub fn key(&self) -> Option<&KeyEvent> {
        match &self.event {
            AuditEvent::Key(key) | AuditEvent::KeyUndone(key) => Some(key),
            _ => None,
        }
    }

    pub fn stream(&self) -> Stream {
        let by_sign_in = match (self.actor.by, self.key()) {
            (By::User | By::Saltgate, _) | (By::Outside, None) => false,
            // The master behind this node makes these when a stranger signs in.
            (By::Outside, Some(key)) => key.from.is_none() || key.from == key.to,
            _ => true,
        };
        match self.key().map(|key| key.to) {
            _ if !by_sign_in => Stream::Operators,
            None | Some(Some(Folder::Accepted)) => Stream::Admissions,
            Some(_) => Stream::Attempts,
        }
    }

    /// The id, if its minion can cause this change again and again by offering new keys.
    pub(super) fn repeatable(&self) -> Option<&MinionId> {
        let key = self.key()?;
        let repeatable = match self.actor.by {
            By::User | By::Saltgate => false,
            By::OpenMode => key.replaced.is_some(),
            _ => key.to == Some(Folder::Denied),
        };
        repeatable.then_some(&key.id)
    }
}
