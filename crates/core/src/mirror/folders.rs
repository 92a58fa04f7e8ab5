//! The mirror's side on this host: what has happened in the key folders, and the rotation that is
//! owed for it. None of this needs the database.

use std::collections::{BTreeSet, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Instant;

use saltgate_proto::id::MinionId;

use super::outside::{MOMENT, OutsideChanges};
use super::record::{Entry, Header, Loss, birth};
use super::{Announcement, Copies, KeyCopy, MirrorRecord};
use crate::os::clock::{self, Time};
use crate::revoker::{Holders, KeyWatch, MasterBehind, Owed, Pace, UNKNOWN};
use crate::state::{Disk, Folder, StoreError};
use crate::store::{Action, Change, ChangeError, KeyVersion, Store};
use crate::telemetry::Telemetry;

pub(super) struct KeyFolders {
    pub files: Store,
    pub record: MirrorRecord,
    pub outside: OutsideChanges,
    pub master: Box<dyn MasterBehind>,
    /// The ids whose files are to be compared with the database.
    pub due: BTreeSet<MinionId>,
    /// The ids for the next look, although inotify may not name them.
    pub touched: BTreeSet<MinionId>,
    /// The latest error of a file, and when it came.
    pub fault: Option<(Instant, StoreError)>,
    /// Whether the mirror itself has removed a key, so that no tool is going to ask for a rotation.
    pub is_rotation_urgent: bool,
    telemetry: Arc<Telemetry>,
    watch: KeyWatch,
    holders: Holders,
    /// When `holders` is next saved, and whether it has changed.
    saving: (Pace, bool),
    has_unsaved_loss: bool,
    missing_since: Option<Instant>,
}

impl KeyFolders {
    pub(super) fn open(
        keys: Disk,
        telemetry: Arc<Telemetry>,
        master: Box<dyn MasterBehind>,
    ) -> anyhow::Result<Self> {
        let (watch, files) = (KeyWatch::new(&keys, &Folder::ALL), Store::in_files(keys));
        let state = telemetry.audit.disk();
        let record = MirrorRecord::load(state)?.map_or_else(|| record_anew(&files), Ok)?;
        // `holders` is saved less often than the record, and so may lack the newest keys.
        let mut holders = Holders::load(state);
        let accepted = |entry: &Entry| match (entry.marks[0], entry.loss) {
            (Some((Folder::Accepted, mark)), None) => Some(mark),
            _ => None,
        };
        holders.update(record.entries.read().values().filter_map(accepted).collect(), &[].into());
        Ok(Self {
            touched: record.ids(|_| true).into_iter().collect(),
            files,
            record,
            outside: OutsideChanges::default(),
            master,
            due: BTreeSet::new(),
            fault: None,
            is_rotation_urgent: false,
            telemetry,
            watch,
            holders,
            saving: (Pace::seconds(5), true),
            has_unsaved_loss: false,
            missing_since: None,
        })
    }

    /// Reads the files that have been touched, and notes which keys have left.
    pub(super) fn look(&mut self) {
        let mut heard = self.watch.look(self.files.disk(), self.master.request_file());
        heard.faults.drain(..).for_each(|(_, error)| self.fail(error));
        self.notice_new_folders();
        heard.touched.append(&mut self.touched);
        if !heard.lost.is_empty() {
            heard.touched.extend(self.record.ids(|_| true));
            heard.touched.extend(self.holders.accepted.keys().cloned());
        }
        let (mut lost, mut exposed, mut arrived) = (Vec::new(), HashSet::new(), HashSet::new());
        for id in &heard.touched {
            let Some(files) = self.read(id) else { continue };
            // A rotation would lock out all minions whose files wait to be refilled.
            let entry = self.record.get(id);
            if entry.loss == Some(Loss::FolderGone) {
                continue;
            }
            // A revoked key's file may be there still, or again.
            let counts = |own: &&KeyCopy| match entry.loss {
                Some(Loss::Revoked(_)) => Some(own.placed()) != entry.marks[0],
                loss => loss != Some(Loss::Overruled),
            };
            let key = files.accepted().filter(counts).map(|own| own.mark);
            let last = match key {
                Some(key) => self.holders.accepted.insert(id.clone(), key),
                None => self.holders.accepted.remove(id),
            };
            self.saving.1 |= key != last;
            arrived.extend(key.filter(|_| key != last));
            lost.extend(last.filter(|_| key != last).map(|_| id));
            // The master may have let in a key that came and went between two looks.
            let passed_by = || {
                let is_gone = key.is_none() && heard.accepted.contains_key(id);
                (is_gone && self.master.has_session(id)).then_some(UNKNOWN)
            };
            let left = last.or_else(passed_by).filter(|&left| Some(left) != key);
            exposed.extend(left.filter(|_| heard.accepted.get(id) != Some(&true)));
        }
        // Another master has revoked it, so the rotation stays owed even if the key has a new id.
        exposed.extend((self.is_rotation_urgent && !lost.is_empty()).then_some(UNKNOWN));
        self.telemetry.revocations.keys_lost(lost, false);
        if heard.rotated {
            self.holders.settle();
        }
        self.has_unsaved_loss |= !exposed.is_empty();
        self.holders.update(exposed, &arrived);
    }

    /// An id's files. A change in them makes the id due.
    pub(super) fn read(&mut self, id: &MinionId) -> Option<Copies> {
        let files = match Copies::read(&self.files, id) {
            Ok(files) => files,
            Err(error) => {
                self.fail(error);
                self.touched.insert(id.clone());
                return None;
            }
        };
        let Entry { mut marks, loss, .. } = self.record.get(id);
        let is_written_after = |time: Time| {
            files.own.as_ref().is_some_and(|own| own.seen.identity.modified / 1000 > time)
                && self.record.header().accepted_since < time
        };
        match loss.filter(|_| files.marks()[0] == marks[0]) {
            None | Some(Loss::Withdrawn(_)) => {}
            // An old copy of a revoked key's file is back. `judge` decides on it.
            Some(Loss::Revoked(time)) if files.accepted().is_some() && !is_written_after(time) => {
                marks[0] = None;
            }
            Some(_) => self.undo_loss(id),
        }
        if self.outside.note(id, &files, marks) {
            self.due.insert(id.clone());
        }
        Some(files)
    }

    fn undo_loss(&mut self, id: &MinionId) {
        self.record.set_loss(id, None);
        self.touched.insert(id.clone());
        self.due.insert(id.clone());
    }

    /// The id's file, if that holds the very key that was revoked here.
    fn revoked_file(&mut self, id: &MinionId) -> Option<KeyVersion> {
        let files = self.record.get(id).is_revoked().then(|| self.read(id))??;
        let entry = self.record.get(id);
        let is_it = |own: &&KeyCopy| entry.is_revoked() && Some(own.placed()) == entry.marks[0];
        files.accepted().filter(is_it).map(|own| own.seen)
    }

    /// Takes in what Salt's tools have announced, and judges the changes that have settled.
    pub(super) fn judge(&mut self, announced: Vec<(MinionId, Announcement)>) {
        for (id, what) in announced {
            let Some(loss) = self.read(&id).and_then(|_| self.outside.announce(&id, what)) else {
                continue;
            };
            if loss.is_some() {
                self.record.set(&id, Entry { loss, stamp: 0, ..self.record.get(&id) });
            } else if self.revoked_file(&id).is_some() {
                self.undo_loss(&id);
            }
            self.due.insert(id);
        }
        // Reading many files takes time, and their folder may have gone meanwhile.
        self.notice_new_folders();
        let (record, held) = (&self.record, self.record.held());
        let has_keys = !self.holders.accepted.is_empty();
        for (id, loss) in self.outside.settle(has_keys, |id| record.get(id).loss.is_some()) {
            if loss.is_some() {
                self.record.set_loss(&id, loss);
            } else if let Some(seen) = self.revoked_file(&id) {
                let change = Change { id: id.clone(), action: Action::Delete(seen) };
                if let Some(Err(ChangeError::Store(error))) = self.files.apply(&[change]).pop() {
                    self.fail(error);
                }
            }
            self.due.insert(id);
        }
        if held == 0 && self.record.held() > 0 {
            tracing::error!(
                "many key files were removed at once, with no salt/key event; their minions \
                 stay out on this master until you run `saltgate store missing`"
            );
        }
    }

    /// Marks the keys that went with a folder that is gone, or was made anew.
    fn notice_new_folders(&mut self) {
        let (mut header, mut missing) = (self.record.header(), Vec::new());
        for folder in Folder::ALL {
            let now = match birth(self.files.disk(), folder) {
                Err(error) if error.kind() != ErrorKind::NotFound => continue,
                now => now.ok(),
            };
            missing.extend(now.is_none().then_some(folder));
            if std::mem::replace(&mut header.births[folder as usize], now) != now {
                self.mark_losses_in(folder);
                if folder == Folder::Accepted {
                    header = Header { accepted_since: clock::now(), ..header };
                }
            }
        }
        self.record.set_header(header);
        // Whoever swaps a folder for a copy needs its name to stay free for a moment.
        let since = self.missing_since.take().unwrap_or_else(Instant::now);
        if since.elapsed() < MOMENT {
            self.missing_since = (!missing.is_empty()).then_some(since);
        } else if let Err(error) =
            missing.iter().try_for_each(|it| self.files.disk().make_folder(it.salt_name()))
        {
            self.fail(error);
        }
    }

    fn mark_losses_in(&mut self, folder: Folder) {
        let is_there = |entry: &Entry| entry.marks.iter().flatten().any(|(it, _)| *it == folder);
        let mut count = 0;
        for id in self.record.ids(is_there) {
            let entry @ Entry { marks: [own, _], loss, .. } = self.record.get(&id);
            let entry = match (folder, loss) {
                (Folder::Denied, _) => Entry { marks: [own, None], stamp: 0, ..entry },
                (_, Some(Loss::Revoked(_) | Loss::Withdrawn(_) | Loss::Overruled)) => continue,
                _ => Entry { loss: Some(Loss::FolderGone), ..entry },
            };
            // The mark goes again if the id's file turns out to be there.
            self.record.set(&id, entry);
            self.due.extend((folder == Folder::Denied).then(|| id.clone()));
            self.touched.insert(id);
            count += 1;
        }
        if count > 0 {
            let folder = folder.salt_name();
            tracing::warn!(folder, "a key folder is gone or new; it is refilled from the database");
        }
    }

    /// Asks for a rotation if one is due, and then writes down what the next run needs. In the
    /// other order, a crash could lose the rotation.
    pub(super) fn conclude(&mut self, is_stopping: bool) {
        let is_urgent = self.is_rotation_urgent;
        match self.master.rotate(self.holders.owed.map(|it| Owed { is_urgent, ..it }), is_stopping)
        {
            Ok(true) if self.holders.owed.is_some() => {
                self.holders.settle();
                self.saving.1 = true;
            }
            Ok(_) => {}
            Err(error) => self.telemetry.trouble("cannot rotate after keys are removed", &error),
        }
        self.is_rotation_urgent &= self.holders.owed.is_some();
        let telemetry = Arc::clone(&self.telemetry);
        let (state, began) = (telemetry.audit.disk(), Instant::now());
        let mut saved = Ok(());
        let is_owed = std::mem::take(&mut self.has_unsaved_loss) && self.holders.owed.is_some();
        if is_owed || (self.saving.1 && (is_stopping || self.saving.0.is_due())) {
            saved = self.holders.save(state);
            self.saving.0.done(began);
            self.saving.1 = saved.is_err();
        }
        if let Err(error) = saved.and(self.record.save(state)) {
            self.fail(error);
        }
    }

    pub(super) fn fail(&mut self, error: StoreError) {
        self.telemetry.trouble("cannot keep the key folders in step with the database", &error);
        self.fault = Some((Instant::now(), error));
    }
}

/// With its record lost, the mirror cannot tell what was removed here. The database then wins,
/// except over a rejection, and gets the accepted keys that it has never known.
fn record_anew(files: &Store) -> Result<MirrorRecord, StoreError> {
    tracing::warn!(
        "the mirror's record is lost, so key files that were removed meanwhile come back"
    );
    let mut record = MirrorRecord::new(files.disk());
    for id in files.list(Folder::Accepted)? {
        let own = Copies::read(files, &id)?.accepted().map(|own| own.placed());
        record.take_as_given(&id, [own, None]);
    }
    Ok(record)
}
