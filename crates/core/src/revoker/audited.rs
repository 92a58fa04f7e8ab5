//! What the audit log says the key folders should hold. Any difference is a change by hand.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

use super::losses::Births;
use crate::audit::{AUDITED_KEYS, Actor, AuditBatch, AuditEvent, By, KeyEvent, Line, Reader};
use crate::os::clock::{self, Time};
use crate::state::{Disk, Folder, StoreError};
use crate::telemetry::Telemetry;

const FORMAT: u32 = 1;
/// Room for a million keys with long ids.
const MAX_RECORD_BYTES: usize = 512 << 20;
/// saltgate makes a change within this time after it has written the audit line.
const LINE_TO_CHANGE: Duration = Duration::from_secs(120);

/// An id's files, in the order of `Folder::ALL`, each with its fingerprint if it is a key.
pub(super) type Files = [Option<Option<Fingerprint>>; 4];

/// What the log has accounted for up to `time`, kept from one run to the next.
#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    time: Time,
    pki_dir: PathBuf,
    keys: Vec<(MinionId, Folder, Option<Fingerprint>)>,
    #[serde(default)]
    births: Births,
}

pub(super) struct Audited {
    telemetry: Arc<Telemetry>,
    keys_at: PathBuf,
    folders: &'static [Folder],
    log: Reader,
    /// Just before the log was last read.
    read_at: Time,
    expected: [HashMap<MinionId, Option<Fingerprint>>; 4],
    /// When the folders that hold those files were made.
    pub births: Births,
    /// With no record of an earlier run, the keys that are there first are taken as given.
    pub has_baseline: bool,
    /// When saltgate itself, in whichever process, lately took an id's accepted key.
    pub revoked_by_us: HashMap<MinionId, Time>,
    /// The ids that something else has changed, until the caller clears this.
    pub changed_outside: HashSet<MinionId>,
    /// The accepted keys that something else has taken away, until the caller clears this.
    pub revoked_outside: Vec<(MinionId, Fingerprint)>,
}

impl Audited {
    /// Goes on from where the last run left off.
    pub(super) fn load(
        telemetry: Arc<Telemetry>,
        state: &Disk,
        keys_at: PathBuf,
        folders: &'static [Folder],
    ) -> Self {
        let mut record = load(state).filter(|record| record.pki_dir == keys_at);
        let read_at = record.as_ref().map_or_else(clock::now, |record| record.time);
        telemetry.audit.take_left_out();
        let mut this = Self {
            telemetry,
            keys_at,
            folders,
            log: Reader::since(read_at),
            read_at,
            expected: Default::default(),
            births: record.as_mut().map(|it| std::mem::take(&mut it.births)).unwrap_or_default(),
            has_baseline: record.is_some(),
            revoked_by_us: HashMap::new(),
            changed_outside: HashSet::new(),
            revoked_outside: Vec::new(),
        };
        for (id, folder, fingerprint) in record.into_iter().flat_map(|record| record.keys) {
            this.expected[folder as usize].insert(id, fingerprint);
        }
        // After an error, the next reading starts at the same place.
        this.read_log(|_| true).iter().flatten().for_each(|line| this.replay(line));
        this
    }

    /// Every id that should have a file.
    pub(super) fn ids(&self) -> impl Iterator<Item = &MinionId> {
        self.expected.iter().flat_map(HashMap::keys)
    }

    pub(super) fn expected(&self, id: &MinionId) -> Files {
        self.expected.each_ref().map(|folder| folder.get(id).copied())
    }

    pub(super) fn expect(&mut self, id: &MinionId, files: Files) {
        for &folder in self.folders {
            let expected = &mut self.expected[folder as usize];
            match files[folder as usize] {
                Some(file) => expected.insert(id.clone(), file),
                None => expected.remove(id),
            };
        }
    }

    /// Logs how the files that were `found` differ from the expected ones. `damage` names what
    /// caused a change that was nobody's decision.
    pub(super) fn account_for(
        &mut self,
        batch: &mut AuditBatch<'_>,
        id: &MinionId,
        found: Files,
        damage: &impl Fn(&KeyEvent) -> Option<&'static str>,
    ) -> Result<(), StoreError> {
        for event in events(id, self.expected(id), found) {
            self.changed_outside.insert(id.clone());
            self.revoked_outside.extend(event.revoked().map(|key| (id.clone(), key)));
            let is_offer = (event.from, event.to) == (None, Some(Folder::Pending));
            let address = self.telemetry.revoker.passed_from(id).filter(|_| is_offer);
            let via = damage(&event).map(Into::into);
            let actor = Actor { address, via, ..Actor::new(By::Outside) };
            batch.write(&actor, AuditEvent::Key(event))?;
        }
        self.expect(id, found);
        Ok(())
    }

    /// Takes in saltgate's own changes, from this process and any other.
    pub(super) fn catch_up(
        &mut self,
        batch: &mut AuditBatch<'_>,
        damage: &impl Fn(&KeyEvent) -> Option<&'static str>,
    ) -> Result<(), StoreError> {
        let mut written = Ok(());
        for line in self.read_log(|line| line.actor.by != By::Outside)? {
            // saltgate found the id free, so any file that it had was deleted by hand before that.
            if let AuditEvent::Key(KeyEvent { id, from: None, to: Some(to), .. }) = &line.event
                && to.state().is_some()
            {
                let mut freed = Files::default();
                freed[Folder::Denied as usize] = self.expected(id)[Folder::Denied as usize];
                written = written.and(self.account_for(batch, id, freed, damage));
            }
            self.replay(&line);
        }
        written
    }

    pub(super) fn forget_old_revocations(&mut self) {
        let horizon = clock::now() - clock::micros(LINE_TO_CHANGE);
        self.revoked_by_us.retain(|_, time| *time > horizon);
        self.revoked_by_us.shrink_to_fit();
    }

    fn read_log(&mut self, wanted: fn(&Line) -> bool) -> Result<Vec<Line>, StoreError> {
        let now = clock::now();
        let mut lines = self.log.read(self.telemetry.audit.disk(), wanted)?;
        lines.extend(self.telemetry.audit.take_left_out().into_iter().filter(wanted));
        lines.sort_by(|one, other| one.time.cmp(&other.time));
        self.read_at = now;
        Ok(lines)
    }

    fn replay(&mut self, line: &Line) {
        let (key, gone, there, fingerprint) = match &line.event {
            AuditEvent::Key(key) => (key, key.from, key.to, key.fingerprint),
            AuditEvent::KeyUndone(key) => (key, key.to, key.from, key.replaced.or(key.fingerprint)),
            _ => return,
        };
        if gone == Some(Folder::Accepted) && line.actor.by != By::Outside {
            self.revoked_by_us.insert(key.id.clone(), line.micros());
        }
        let mut files = self.expected(&key.id);
        gone.inspect(|&folder| files[folder as usize] = None);
        there.inspect(|&folder| files[folder as usize] = Some(fingerprint));
        self.expect(&key.id, files);
    }

    pub(super) fn save(&self, state: &Disk) -> anyhow::Result<()> {
        let keys = Folder::ALL.into_iter().zip(&self.expected).flat_map(|(folder, files)| {
            files.iter().map(move |(id, fingerprint)| (id.clone(), folder, *fingerprint))
        });
        let (pki_dir, births) = (self.keys_at.clone(), self.births.clone());
        let record =
            Record { format: FORMAT, time: self.read_at, pki_dir, keys: keys.collect(), births };
        Ok(state.replace_file(AUDITED_KEYS, &serde_json::to_vec(&record)?)?)
    }
}

fn load(state: &Disk) -> Option<Record> {
    let file = state.read(AUDITED_KEYS, MAX_RECORD_BYTES).transpose()?;
    let record = file.ok().and_then(|file| serde_json::from_slice::<Record>(&file.bytes).ok());
    record.filter(|record| record.format == FORMAT).or_else(|| {
        tracing::warn!(
            "{AUDITED_KEYS} cannot be read, so the audit log misses what changed since the last run"
        );
        None
    })
}

/// The fewest changes that lead from `before` to `after`.
fn events(id: &MinionId, before: Files, after: Files) -> Vec<KeyEvent> {
    let only_in = |one: Files, other: Files| {
        let differs = |&folder: &Folder| one[folder as usize] != other[folder as usize];
        let differing = Folder::ALL.into_iter().filter(differs);
        Vec::from_iter(differing.filter_map(|folder| Some((folder, one[folder as usize]?))))
    };
    let event = |from, to, fingerprint, replaced| KeyEvent {
        id: id.clone(),
        from,
        to,
        fingerprint,
        replaced,
    };
    let (mut gone, mut events) = (only_in(before, after), Vec::new());
    for (to, fingerprint) in only_in(after, before) {
        let moved =
            gone.iter().position(|&(_, old)| old == fingerprint).map(|place| gone.remove(place).0);
        let replaced =
            gone.iter().position(|&(from, _)| from == to).map(|place| gone.remove(place));
        let from = moved.or(replaced.map(|(from, _)| from));
        events.push(event(from, Some(to), fingerprint, replaced.and_then(|(_, old)| old)));
    }
    events.extend(gone.into_iter().map(|(from, old)| event(Some(from), None, old, None)));
    events
}
