//! One look at the key folders: which keys are gone, and who removed them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use saltgate_proto::crypto::{Fingerprint, KeyMark, PublicKey, other_key_mark};
use saltgate_proto::id::MinionId;

use super::audited::{Audited, Files};
use super::holders::{Holders, UNKNOWN};
use super::losses::{RemadeFolders, RemovalsInProgress};
use super::watch::{FolderChanges, KeyWatch};
use super::{DECIDED, MasterBehind, Pace, dating};
use crate::audit::{Actor, AuditBatch, AuditEvent, By, FILE_IS_DAMAGED, FOLDER_IS_GONE, KeyEvent};
use crate::os::clock::{self, Time};
use crate::state::{Disk, Folder, Layout, REVOKED, StoreError};
use crate::store::Store;
use crate::telemetry::{Inbox, Mail, Telemetry};
use crate::tokens::Tokens;

/// How many ids are compared while a shard is locked. Sign-ins need that lock too.
const GROUP: usize = 256;
/// How long the key folder may be missing, as it is while someone swaps it for a copy.
const SWAP: Duration = Duration::from_secs(2);
/// How long the first look may hold up a stop.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct FolderScanner {
    keys: Arc<Store>,
    state: Disk,
    telemetry: Arc<Telemetry>,
    master: Option<Box<dyn MasterBehind>>,
    folders: &'static [Folder],
    watch: KeyWatch,
    audited: Audited,
    holders: Holders,
    /// Ids for the next look: their files could not be read, or their audit lines are not written.
    again: BTreeSet<MinionId>,
    going: RemovalsInProgress,
    /// The revoked keys that are not on record yet, each with its time.
    unrecorded: HashMap<KeyMark, Time>,
    /// When the folder of all keys was last there.
    last_there: Instant,
    is_first: bool,
    /// For `holders` and for `audited`: when each is next saved, and whether it has changed.
    records: [(Pace, bool); 2],
    tidying: Pace,
}

#[derive(Default)]
struct Findings {
    /// Each id that lost a key, with the key itself if a sign-in had read it.
    departures: Vec<(MinionId, KeyMark, Option<PublicKey>)>,
    /// The keys that came to an id.
    arrivals: HashSet<KeyMark>,
    fault: Option<StoreError>,
}

impl FolderScanner {
    pub(super) fn new(
        keys: Disk,
        state: Disk,
        telemetry: Arc<Telemetry>,
        master: Option<Box<dyn MasterBehind>>,
    ) -> Self {
        // Strangers can fill the pending and denied folders, so those are watched only in Salt's
        // folders, where the master writes to them too.
        let (folders, holders_interval): (&[_], _) = match keys.layout() {
            Layout::Hashed => (&DECIDED, 60),
            Layout::Flat => (&Folder::ALL, 5),
        };
        Self {
            watch: KeyWatch::new(&keys, folders),
            audited: Audited::load(Arc::clone(&telemetry), &state, keys.path().into(), folders),
            holders: Holders::load(&state),
            keys: Store::in_files(keys).into(),
            state,
            telemetry,
            master,
            folders,
            again: BTreeSet::new(),
            going: RemovalsInProgress::default(),
            unrecorded: HashMap::new(),
            last_there: Instant::now(),
            is_first: true,
            // `audited` is saved seldom, since after a crash the audit log brings it up to date.
            records: [holders_interval, 300].map(|seconds| (Pace::seconds(seconds), true)),
            tidying: Pace::seconds(60),
        }
    }

    pub(super) fn has_baseline(&self) -> bool {
        self.audited.has_baseline
    }

    pub(super) fn look(&mut self, Mail { served, waiting, stop }: Mail, inbox: &Inbox) {
        if !matches!(self.keys.disk().stat("."), Ok(None)) {
            self.last_there = Instant::now();
        } else if self.last_there.elapsed() < SWAP && !stop {
            return served.iter().for_each(|(id, key)| inbox.served(id, key));
        }
        let mut heard = self
            .watch
            .look(self.keys.disk(), self.master.as_ref().and_then(|it| it.request_file()));
        let mut findings = Findings::default();
        if self.is_first {
            let audit = &self.telemetry.audit;
            findings.note(dating::learn_from_log(audit, &self.state, &mut self.unrecorded));
        }
        self.widen(&mut heard, served, &mut findings);
        let (touched, began) = (Vec::from_iter(std::mem::take(&mut heard.touched)), Instant::now());
        if !touched.is_empty() {
            let gives_up = |is_first| {
                is_first && began.elapsed() > STOP_PATIENCE && (stop || inbox.is_stopping())
            };
            if !self.compare(&touched, &heard, &mut findings, stop, gives_up) {
                self.again.extend(touched);
                return;
            }
            self.records.iter_mut().for_each(|(_, has_changed)| *has_changed = true);
        }
        self.audited.has_baseline = true;
        if self.is_first {
            heard.stopped_changing =
                dating::last_change(self.keys.disk(), self.audited.changed_outside.iter());
        }
        self.act(&mut findings, &heard);

        let blind = heard.faults.iter().find(|(folder, _)| *folder == Folder::Accepted);
        let recorded = self.record_revoked().and(blind.map_or(Ok(()), |(_, it)| Err(it.clone())));
        waiting.into_iter().for_each(|answer| _ = answer.send(recorded.clone()));
        let fault = recorded.err().or(findings.fault).or(heard.faults.pop().map(|(_, it)| it));
        if let Some(error) = fault {
            self.telemetry.trouble("cannot keep track of the key folders", &error);
        }
        // With saltgate's own keys, `keys_lost` has made the rotation owed already.
        match self.master.as_mut().map_or(Ok(true), |master| master.rotate(self.holders.owed, stop))
        {
            Ok(true) if self.holders.owed.is_some() => {
                self.holders.settle();
                self.records[0].1 = true;
            }
            Ok(_) => {}
            Err(error) => self.telemetry.trouble("cannot rotate after keys are removed", &error),
        }
        if let Err(error) = self.save(stop) {
            self.telemetry.trouble("cannot keep the list of keys for the next start", &error);
        }
    }

    /// Adds the ids that need a look although no event names them.
    fn widen(
        &mut self,
        heard: &mut FolderChanges,
        served: Vec<(MinionId, PublicKey)>,
        out: &mut Findings,
    ) {
        heard.touched.append(&mut self.again);
        if !heard.lost.is_empty() {
            let layout = self.keys.disk().layout();
            let known = self.audited.ids().chain(self.holders.accepted.keys());
            let is_lost = |id: &&MinionId| self.is_first || heard.lost.contains(&layout.shard(id));
            heard.touched.extend(known.filter(is_lost).cloned());
        }
        for (id, key) in served {
            let mark = key.mark();
            if self.holders.accepted.get(&id) != Some(&mark) {
                heard.touched.insert(id.clone());
                // It is taken off this list again if the id turns out to have that key.
                out.departures.push((id, mark, Some(key)));
            }
        }
        if self.tidying.is_due() {
            let began = Instant::now();
            out.note(self.tidy(&mut heard.touched));
            self.tidying.done(began);
        }
    }

    /// Finds a key whose removal inotify has missed, and drops what is no longer needed.
    fn tidy(&mut self, touched: &mut BTreeSet<MinionId>) -> Result<(), StoreError> {
        if self.is_first {
            return Ok(());
        }
        self.audited.forget_old_revocations();
        let mut names = 0;
        for shard in self.keys.disk().layout().shards() {
            self.keys.disk().list_keys(&shard.folder(Folder::Accepted), |name| {
                let id = MinionId::offered(name);
                names += usize::from(id.is_ok_and(|id| self.holders.accepted.contains_key(&id)));
            })?;
        }
        if names < self.holders.accepted.len() {
            let there = self.keys.list(Folder::Accepted)?;
            touched.extend(self.holders.accepted.keys().filter(|id| !there.contains(id)).cloned());
        }
        if self.state.stat(REVOKED)?.is_none() {
            return Ok(());
        }
        let oldest_token = Tokens::in_folder(Arc::clone(&self.telemetry.audit)).oldest()?;
        self.state.sweep_revoked(oldest_token)
    }

    /// Reads the ids' files, and logs each change by hand. Says whether it got to the end.
    fn compare(
        &mut self,
        touched: &[MinionId],
        heard: &FolderChanges,
        out: &mut Findings,
        is_last: bool,
        gives_up: impl Fn(bool) -> bool,
    ) -> bool {
        let (audit, keys) = (Arc::clone(&self.telemetry.audit), Arc::clone(&self.keys));
        let (mut batch, mut suspects, mut missing) = (audit.batch(), Vec::new(), Vec::new());
        let mut births = std::mem::take(&mut self.audited.births);
        let had = |id: &MinionId, folder| self.audited.expected(id)[folder as usize].is_some();
        let remade = RemadeFolders::find(keys.disk(), self.folders, touched, &mut births, had);
        self.audited.births = births;
        let damage = |event: &KeyEvent| damage(&keys, &remade, event);
        out.note(self.audited.catch_up(&mut batch, &damage));
        for group in touched.chunks(GROUP) {
            if gives_up(self.is_first) {
                return false;
            }
            for id in group {
                let Some((files, key)) = self.read(id, out) else { continue };
                if !self.audited.has_baseline {
                    self.audited.expect(id, files);
                }
                missing.extend(self.is_missing(id, files).then_some(id));
                match files == self.audited.expected(id) {
                    true => self.hold(id, key, heard, out),
                    false => suspects.push((self.keys.disk().layout().shard(id), id)),
                }
            }
        }
        let lines_wait = self.going.goes_on(&missing) && !self.is_first && !is_last;
        suspects.sort();
        for group in suspects.chunk_by(|a, b| a.0 == b.0).flat_map(|shard| shard.chunks(GROUP)) {
            // saltgate logs and makes each change under this lock, so none is half-way now. A lock
            // that cannot be had must not hold up a rotation.
            let lock = self.keys.disk().lock_if_there(group[0].0);
            out.note(self.audited.catch_up(&mut batch, &damage));
            for &(_, id) in group {
                let Some((files, key)) = self.read(id, out) else { continue };
                let is_lost = |folder: Folder| {
                    self.audited.expected(id)[folder as usize].is_some()
                        && remade.is_lost(keys.disk(), id, folder)
                };
                if lines_wait && self.is_missing(id, files) && !DECIDED.into_iter().any(is_lost) {
                    self.audited.changed_outside.insert(id.clone());
                    self.again.insert(id.clone());
                } else if !out.note(self.audited.account_for(&mut batch, id, files, &damage)) {
                    self.again.insert(id.clone());
                }
                self.hold(id, key, heard, out);
            }
            drop(lock);
            // Long enough for a writer that waits for the lock to take it.
            std::thread::sleep(Duration::from_millis(if group.len() == GROUP { 2 } else { 0 }));
        }
        let accepted = &self.holders.accepted;
        out.departures.retain(|(id, mark, _)| accepted.get(id) != Some(mark));
        out.departures.retain(|(id, _, served)| served.is_none() || !self.again.contains(id));
        let logged = self.log_passers_by(&mut batch, &out.departures);
        out.note(logged.and(batch.sync()));
        true
    }

    /// Whether the id was accepted or rejected, and has no file at all now.
    fn is_missing(&self, id: &MinionId, files: Files) -> bool {
        let had = |folder| self.audited.expected(id)[folder as usize].is_some();
        files == Files::default() && DECIDED.into_iter().any(had)
    }

    /// The id's files, and the key that they let in.
    fn read(&mut self, id: &MinionId, out: &mut Findings) -> Option<(Files, Option<KeyMark>)> {
        let (mut files, mut key) = (Files::default(), None);
        for &folder in self.folders {
            files[folder as usize] = match self.keys.read(folder, id) {
                Ok(None) => None,
                Ok(Some((_, text))) => {
                    if folder == Folder::Accepted {
                        key = PublicKey::from_pem(&text)
                            .map_or_else(|_| other_key_mark(&text), |key| Some(key.mark()));
                    }
                    Some(Fingerprint::of_file(&text))
                }
                Err(error) if error.is_odd_file() => Some(None),
                // Opening needs a free descriptor, even if there is no such file.
                Err(_) if matches!(self.keys.seen(folder, id), Ok(None)) => None,
                // An unreadable file in another folder must not hold up a revocation.
                Err(error) if folder != Folder::Accepted => {
                    out.fault = Some(error);
                    self.audited.expected(id)[folder as usize]
                }
                Err(error) => {
                    out.fault = Some(error);
                    self.again.insert(id.clone());
                    return None;
                }
            };
        }
        // A rejection outranks an accepted file.
        Some((files, key.filter(|_| files[Folder::Rejected as usize].is_none())))
    }

    /// Notes the accepted `key` that the id has now, and any key that it has lost.
    fn hold(
        &mut self,
        id: &MinionId,
        key: Option<KeyMark>,
        heard: &FolderChanges,
        out: &mut Findings,
    ) {
        let last = match key {
            Some(key) => self.holders.accepted.insert(id.clone(), key),
            None => self.holders.accepted.remove(id),
        };
        // A key may come and go between two looks. A session at the master shows that the file
        // belonged to a minion, and was not a temporary one.
        let passed_by = || {
            let is_gone = key.is_none() && heard.accepted.contains_key(id);
            (is_gone && self.master.as_ref().is_some_and(|it| it.has_session(id)))
                .then_some(UNKNOWN)
        };
        out.departures.extend(last.or_else(passed_by).map(|last| (id.clone(), last, None)));
        out.arrivals.extend(key.filter(|_| key != last));
    }

    /// Logs the end of each key that let a minion in, and came and went between two looks.
    fn log_passers_by(
        &mut self,
        batch: &mut AuditBatch<'_>,
        departures: &[(MinionId, KeyMark, Option<PublicKey>)],
    ) -> Result<(), StoreError> {
        for (id, key) in departures.iter().filter_map(|(id, _, key)| Some((id, key.as_ref()?))) {
            if !self.audited.revoked_by_us.contains_key(id)
                && self.audited.changed_outside.insert(id.clone())
            {
                let fingerprint =
                    key.to_pem().ok().and_then(|it| Fingerprint::of_file(it.as_bytes()));
                let (id, from) = (id.clone(), Some(Folder::Accepted));
                let event = KeyEvent { id, from, to: None, fingerprint, replaced: None };
                batch.write(&Actor::new(By::Outside), AuditEvent::Key(event))?;
            }
        }
        Ok(())
    }

    /// Tells the node of each lost key, dates it, and notes whether the master must rotate.
    fn act(&mut self, Findings { departures, arrivals, .. }: &mut Findings, heard: &FolderChanges) {
        let changed_outside = std::mem::take(&mut self.audited.changed_outside);
        let removed_at = |id: &_| dating::removed_at(self.keys.disk(), id, heard, self.is_first);
        let (mut lost, mut exposed) = (BTreeSet::new(), HashSet::new());
        for (id, mark, _) in departures.iter() {
            let ours = self.audited.revoked_by_us.get(id).filter(|_| !changed_outside.contains(id));
            let ours = ours.copied();
            // In saltgate's own folders, the store has told the node of saltgate's own changes.
            let is_news = ours.is_none() || self.master.is_some();
            lost.extend((is_news && *mark != UNKNOWN).then_some(id));
            // A key that went before the master's last rotation needs no other.
            exposed.extend((heard.accepted.get(id) != Some(&true)).then_some(*mark));
            self.unrecorded.insert(*mark, ours.unwrap_or_else(|| removed_at(id)));
        }
        let owes_rotation = !lost.is_empty() && self.master.is_none();
        self.telemetry.revocations.keys_lost(lost, owes_rotation);
        // Of a key that came and went while no revoker ran, only the fingerprint is known.
        for (id, key) in std::mem::take(&mut self.audited.revoked_outside) {
            self.unrecorded.insert(key.mark(), removed_at(&id));
        }
        if heard.rotated {
            self.holders.settle();
        }
        self.holders.update(exposed, arrivals);
        if std::mem::take(&mut self.is_first) {
            let time = heard.stopped_changing.unwrap_or_else(clock::now);
            self.holders.gone().for_each(|mark| _ = self.unrecorded.entry(mark).or_insert(time));
        }
        self.unrecorded.remove(&UNKNOWN);
    }

    fn record_revoked(&mut self) -> Result<(), StoreError> {
        if !self.unrecorded.is_empty() {
            let keys = self.unrecorded.iter().map(|(&mark, &time)| (mark, time));
            self.state.note_revoked(keys)?;
            self.unrecorded = HashMap::new();
        }
        Ok(())
    }

    fn save(&mut self, at_once: bool) -> anyhow::Result<()> {
        for (which, (pace, has_changed)) in self.records.iter_mut().enumerate() {
            // A key that is not on record yet must count as gone at the next start too.
            if *has_changed && (at_once || pace.is_due()) && self.unrecorded.is_empty() {
                let began = Instant::now();
                let saved = match which {
                    0 => self.holders.save(&self.state).map_err(Into::into),
                    _ => self.audited.save(&self.state),
                };
                pace.done(began);
                *has_changed = saved.is_err();
                saved?;
            }
        }
        Ok(())
    }
}

/// What caused a change from outside, if it is damage.
fn damage(keys: &Store, remade: &RemadeFolders, event: &KeyEvent) -> Option<&'static str> {
    let from = event.from?;
    let is_no_key = || {
        let file = keys.read(from, &event.id).ok().flatten();
        // A file that has changed again since is not the one that the line is about.
        let file = file.filter(|(_, text)| Fingerprint::of_file(text) == event.fingerprint);
        file.is_some_and(|(_, text)| PublicKey::from_pem(&text).is_err())
    };
    match event.to {
        None => remade.is_lost(keys.disk(), &event.id, from).then_some(FOLDER_IS_GONE),
        Some(to) => (to == from && is_no_key()).then_some(FILE_IS_DAMAGED),
    }
}

impl Findings {
    /// Says whether all went well.
    fn note(&mut self, result: Result<(), StoreError>) -> bool {
        result.map_err(|error| self.fault = Some(error)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;
    use crate::audit::Audit;
    use crate::state::Step;
    use crate::store::{Action, Change};
    use crate::telemetry::metrics::Metrics;

    #[test]
    fn a_removal_is_put_on_record_although_no_key_file_can_be_opened() {
        let folder = tempfile::tempdir().unwrap();
        let (root, id) = (folder.path().join("state"), MinionId::offered(b"web1").unwrap());
        let disk = |watcher| Disk::create_state(&root, watcher).unwrap();
        let text = std::fs::read("../../tests/fixtures/history-1/web1.pub").unwrap();
        let mark = PublicKey::from_pem(&text).unwrap().mark();
        let action = Action::Create(saltgate_proto::policy::KeyState::Accepted, text);
        Store::in_files(disk(None)).apply(&[Change { id: id.clone(), action }]).remove(0).unwrap();
        let file = root.join(Layout::Hashed.shard(&id).file(Folder::Accepted, &id));
        let watched = file.clone();
        let failing = move |step: Step<'_>| match step {
            Step::Read(path) if path.ends_with("web1") && !watched.exists() => {
                Err(Errno::MFILE.into())
            }
            _ => Ok(()),
        };
        let metrics = Metrics::register(&mut Default::default()).into();
        let telemetry = Arc::new(Telemetry::new(metrics, Audit::new(disk(None))));
        let keys = disk(Some(Arc::new(failing)));
        let mut scanner = FolderScanner::new(keys, disk(None), telemetry, None);
        scanner.look(Mail::default(), &Inbox::default());
        assert_eq!(disk(None).revoked_at(mark).unwrap(), None);
        std::fs::remove_file(file).unwrap();
        scanner.look(Mail::default(), &Inbox::default());
        assert!(disk(None).revoked_at(mark).unwrap().is_some());
    }
}
