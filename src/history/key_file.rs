//! A stored key, and what the history knows of the minion that holds it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::num::NonZero;

use saltgate_core::history::{Attempt, History};
use saltgate_core::os::clock::Time;
use saltgate_core::state::{Folder, StoreError};
use saltgate_core::store::{Selection, Store};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use serde::{Deserialize, Serialize};

const MINUTE: Time = 60_000_000;
/// Minions sign in daily by default, so one that is silent for longer has gone.
const CLONE_MEMORY: Time = 2 * 24 * 60 * MINUTE;
const MOST_NAMED: usize = 20;

/// The outcomes that trying again does not fix, although the key is accepted.
const LOCKING_OUT: [Outcome; 4] =
    [Outcome::BadToken, Outcome::TooOld, Outcome::Refused, Outcome::Malformed];

/// One of an id's files.
#[derive(Clone, Copy, Debug)]
pub struct KeyFile {
    pub folder: Folder,
    /// `None` if the file is no key.
    pub fingerprint: Option<Fingerprint>,
    /// When it was written.
    pub written: Time,
    /// When it came to this folder, at the latest.
    pub placed: Time,
}

/// What is known of the minion that holds a key. Others who claim its id are left out.
#[derive(Clone, Debug, Default)]
pub struct MinionSummary {
    pub first_seen: Option<Time>,
    pub last_seen: Option<Time>,
    pub address: Option<IpAddr>,
    pub transport: Option<String>,
    pub version: Option<u8>,
    /// The master that saw it last, where several share the history.
    pub master: Option<String>,
    /// Of its latest sign-in. A later request shows that it got in, and counts as `accepted`.
    pub outcome: Option<String>,
    /// Whether the key is accepted, and its minion cannot get in until someone fixes it.
    pub is_locked_out: bool,
    /// The addresses that seem to share the key, if there are several.
    pub clones: Vec<IpAddr>,
}

impl KeyFile {
    /// An id's file in one folder, if it has one.
    pub fn read(store: &Store, folder: Folder, id: &MinionId) -> Result<Option<Self>, StoreError> {
        let found = match store.read(folder, id) {
            Err(error) if error.is_odd_file() => {
                store.seen(folder, id)?.map(|seen| (seen, Vec::new()))
            }
            found => found?,
        };
        Ok(found.map(|(seen, text)| Self {
            folder,
            fingerprint: Fingerprint::of_file(&text),
            written: seen.identity.modified / 1000,
            placed: seen.identity.changed / 1000,
        }))
    }

    /// Whether the attempt was made with this key. Fingerprints alone cannot tell: the same key in
    /// other text has another one, and a request has none. So every attempt that got in since the
    /// file was written counts too.
    pub fn made(&self, attempt: &Attempt) -> bool {
        let got_in = self.folder == Folder::Accepted && attempt.is_admitted();
        (got_in && attempt.last >= self.written)
            || (self.fingerprint.is_some() && attempt.fingerprint == self.fingerprint)
    }

    fn is_locked_out_by(&self, attempt: &Attempt) -> bool {
        // A refusal from before the key was accepted may have had just that cause.
        let is_outdated = attempt.was(Outcome::Refused) && attempt.last < self.placed;
        self.folder == Folder::Accepted
            && LOCKING_OUT.into_iter().any(|outcome| attempt.was(outcome))
            && !is_outdated
    }

    /// What an id's attempts, the latest first, say of this key's holder.
    pub fn summary(&self, attempts: &[Attempt]) -> MinionSummary {
        let own = || attempts.iter().filter(|attempt| self.made(attempt));
        let latest = own().next();
        MinionSummary {
            first_seen: own().map(|attempt| attempt.first).min(),
            last_seen: latest.map(|attempt| attempt.last),
            address: latest.map(|attempt| attempt.address),
            transport: latest.map(|attempt| attempt.transport.clone()),
            master: latest.and_then(|attempt| attempt.master.clone()),
            version: own().find_map(|attempt| attempt.version),
            outcome: latest.map(|attempt| match attempt.is_admitted() {
                true => Outcome::Accepted.name().into(),
                false => attempt.outcome.clone(),
            }),
            is_locked_out: latest.is_some_and(|attempt| self.is_locked_out_by(attempt)),
            clones: clones(
                own().filter(|attempt| attempt.is_admitted() || attempt.was(Outcome::Pending)),
            ),
        }
    }
}

/// The chosen files, in order of id. Opening them is most of the work, so all cores share it.
pub fn key_files(
    store: &Store,
    selection: &Selection,
    folders: &[Folder],
) -> Result<Vec<(MinionId, KeyFile)>, StoreError> {
    let mut names = Vec::new();
    for &folder in folders {
        names.extend(selection.ids(store, folder)?.into_iter().map(|id| (id, folder)));
    }
    names.sort();
    let read = |names: &[(MinionId, Folder)]| {
        let (ids, folders): (Vec<_>, Vec<_>) = names.iter().cloned().unzip();
        let (mut folders, mut found) = (folders.into_iter(), Vec::new());
        let read = store.each(&ids, |store, id| {
            let key = folders.next().map(|folder| KeyFile::read(store, folder, id)).transpose()?;
            found.extend(key.flatten().map(|key| (id.clone(), key)));
            Ok(())
        });
        read.map(|()| found)
    };
    let share = names.len().div_ceil(std::thread::available_parallelism().map_or(1, NonZero::get));
    std::thread::scope(|scope| {
        let spawn = |part| scope.spawn(move || read(part));
        let mut found = Vec::new();
        for thread in Vec::from_iter(names.chunks(share.max(1024)).map(spawn)) {
            found.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(found)
    })
}

/// What `conclude` makes of each key and its id's attempts, the latest first. `keys` are in order.
pub fn map_attempts<T>(
    history: &dyn History,
    keys: &[(MinionId, KeyFile)],
    conclude: impl Fn(&KeyFile, &[Attempt]) -> T,
) -> anyhow::Result<Vec<T>> {
    let mut found = Vec::with_capacity(keys.len());
    history.each_of(&Vec::from_iter(keys.iter().map(|(id, _)| id)), &mut |attempts| {
        found.push(conclude(&keys[found.len()].1, attempts));
    })?;
    Ok(found)
}

/// A host that moves stops at one address before it starts at the next. Clones take turns, or
/// come within a minute of each other.
fn clones<'a>(attempts: impl Iterator<Item = &'a Attempt> + Clone) -> Vec<IpAddr> {
    let newest = attempts.clone().next().map_or(0, |attempt| attempt.last);
    let recent = attempts.filter(|attempt| newest.saturating_sub(attempt.last) < CLONE_MEMORY);
    let meets = |one: &Attempt, other: &Attempt| one.first < other.last.saturating_add(MINUTE);
    let is_twin = |one: &Attempt, other: &Attempt| {
        // One host may reach each master from another address.
        other.master == one.master
            && other.address != one.address
            && meets(one, other)
            && meets(other, one)
    };
    let twins = recent.clone().filter(|one| recent.clone().any(|other| is_twin(one, other)));
    BTreeSet::from_iter(twins.map(|attempt| attempt.address)).into_iter().collect()
}

/// The minions whose key is accepted, but that still cannot get in: how many there are, and
/// the first few by id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LockedOut {
    pub count: usize,
    pub minions: Vec<LockedOutMinion>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockedOutMinion {
    pub id: MinionId,
    pub address: Option<IpAddr>,
    /// Of its latest sign-in.
    pub outcome: String,
}

impl LockedOut {
    /// It opens only the key files of ids that have had such a failure.
    pub fn find(store: &Store, history: &dyn History) -> anyhow::Result<Self> {
        let suspects = history.ids_with(&LOCKING_OUT)?;
        let (mut keys, mut found) = (Vec::new(), Self::default());
        store.each(&suspects, |store, id| {
            keys.extend(KeyFile::read(store, Folder::Accepted, id)?.map(|key| (id.clone(), key)));
            anyhow::Ok(())
        })?;
        let summaries = map_attempts(history, &keys, KeyFile::summary)?;
        for ((id, _), known) in keys.into_iter().zip(summaries).filter(|(_, it)| it.is_locked_out) {
            found.count += 1;
            if found.minions.len() < MOST_NAMED {
                let (address, outcome) = (known.address, known.outcome.unwrap_or_default());
                found.minions.push(LockedOutMinion { id, address, outcome });
            }
        }
        Ok(found)
    }
}

impl std::fmt::Display for LockedOutMinion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let why = match Outcome::ALL.into_iter().find(|it| it.name() == self.outcome) {
            Some(Outcome::BadToken) => "it knows another master key",
            Some(Outcome::TooOld) => "its protocol version is too old",
            _ => "its sign-in is refused",
        };
        write!(f, "{}: {why}", self.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_moved_is_no_clone_and_hosts_that_take_turns_are() {
        let attempt = |(host, first, last): (u8, Time, Time)| Attempt {
            address: [10, 0, 0, host].into(),
            outcome: "accepted".into(),
            fingerprint: None,
            first: first * MINUTE,
            last: last * MINUTE,
            count: 2,
            transport: "tcp".into(),
            version: None,
            reason: None,
            master: None,
        };
        let count = |spans: [_; 2]| clones(spans.map(attempt).iter()).len();
        assert_eq!(count([(2, 20, 30), (1, 0, 10)]), 0);
        assert_eq!(count([(2, 5, 30), (1, 0, 10)]), 2);
        assert_eq!(count([(2, 10, 10), (1, 10, 10)]), 2);
        assert_eq!(count([(2, 5, 9000), (1, 0, 10)]), 0);
    }
}
