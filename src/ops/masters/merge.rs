//! What becomes of each of a master's keys when it joins masters that have keys already.

use std::collections::{BTreeMap, BTreeSet};

use saltgate_core::audit::{Audit, AuditEvent, By, FILE_IS_DAMAGED, FOLDER_IS_GONE};
use saltgate_core::mirror::{Copies, KeyCopy, MirrorRecord, Reading, replacing};
use saltgate_core::os::clock::Time;
use saltgate_core::state::{Folder, Placeholder, StoreError};
use saltgate_core::store::{Action, Change, Store};
use saltgate_proto::crypto::{Fingerprint, KeyMark};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;
use serde::Serialize;

/// What a move in does, or would do.
#[derive(Default, Serialize)]
pub struct Merged {
    /// The master's name among the others, unless nothing was moved.
    pub master: Option<String>,
    /// The keys that the database gets, by state.
    pub keys: BTreeMap<&'static str, usize>,
    /// How many ids it has already, in the same state and with the same key.
    pub same: usize,
    /// Neither key gets in, and the id is reserved.
    pub conflicts: Vec<Disagreement>,
    /// This master accepts a key that another has revoked. It stays revoked.
    pub revoked: Vec<Disagreement>,
    /// The ids whose file is no key, and is left out.
    pub unusable: Vec<MinionId>,
    pub tokens: usize,
    /// Where the files are that the move has put out of use.
    pub kept_at: Option<std::path::PathBuf>,
    /// Whether an earlier run has done the move.
    pub was_done: bool,
}

#[derive(Serialize)]
pub struct Disagreement {
    pub id: MinionId,
    pub here: Side,
    pub in_database: Side,
}

#[derive(Serialize)]
pub struct Side {
    /// `None` if the id has no key there.
    pub state: Option<Folder>,
    pub fingerprint: Option<Fingerprint>,
    #[serde(skip)]
    pub(super) text: Vec<u8>,
}

/// Goes through a master's ids, a group at a time.
pub(super) struct Planner<'a> {
    files: &'a Store,
    /// The keys that this master has revoked, by its audit log.
    revoked_here: BTreeMap<MinionId, BTreeMap<KeyMark, Time>>,
    pub merged: Merged,
    /// For the mirror: the files as they were read.
    pub record: MirrorRecord,
    /// For the database: the keys that must not come back.
    pub revocations: Vec<(MinionId, KeyMark, Option<Time>)>,
}

impl<'a> Planner<'a> {
    pub(super) fn new(files: &'a Store, audit: &Audit) -> Result<Self, StoreError> {
        let is_damage = |via: &str| [FOLDER_IS_GONE, FILE_IS_DAMAGED].contains(&via);
        let lines = audit.read(0, |line| {
            matches!(&line.event, AuditEvent::Key(key) if key.revoked().is_some())
                && line.actor.by != By::OpenMode
                && !line.actor.via.as_deref().is_some_and(is_damage)
        })?;
        let mut revoked_here = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (line, key) in lines.iter().filter_map(|line| Some((line, line.key()?))) {
            let revoked = key.revoked().map(|it| (it.mark(), line.micros()));
            revoked_here.entry(key.id.clone()).or_default().extend(revoked);
        }
        let keys = Folder::ALL.map(|folder| (folder.name(), 0)).into();
        let (merged, record) =
            (Merged { keys, ..Merged::default() }, MirrorRecord::new(files.disk()));
        Ok(Self { files, revoked_here, merged, record, revocations: Vec::new() })
    }

    pub(super) fn ids(&self) -> Result<Vec<MinionId>, StoreError> {
        let mut ids = BTreeSet::from_iter(self.revoked_here.keys().cloned());
        for folder in Folder::ALL {
            ids.append(&mut self.files.list(folder)?);
        }
        Ok(ids.into_iter().collect())
    }

    pub(super) fn read<'b>(
        &self,
        ids: &'b [MinionId],
    ) -> Result<Vec<(&'b MinionId, Copies)>, StoreError> {
        ids.iter().map(|id| Ok((id, Copies::read(self.files, id)?))).collect()
    }

    /// The changes that the database needs for these ids.
    pub(super) fn plan(
        &mut self,
        files: &[(&MinionId, Copies)],
        mut reading: Reading,
    ) -> Vec<Change> {
        let mut changes = Vec::new();
        for &(id, ref files) in files {
            let rows = reading.rows.remove(id).unwrap_or_default();
            let [own, denied] = files.both().map(|file| file.filter(|it| !it.is_damaged()));
            if own.is_none() && files.own.is_some() {
                self.merged.unusable.push(id.clone());
            }
            self.record.take_as_given(id, [own, denied].map(|it| it.map(KeyCopy::placed)));
            let mut revoked_here = self.revoked_here.remove(id).unwrap_or_default();
            // A key that is accepted here has been accepted again.
            for mark in files.accepted().into_iter().flat_map(KeyCopy::revocation_marks) {
                revoked_here.remove(&mark);
            }
            let mut row_marks = rows.accepted().into_iter().flat_map(KeyCopy::revocation_marks);
            let revoked = (
                reading.revoked.contains_key(id),
                row_marks.any(|it| revoked_here.contains_key(&it)),
            );
            let revocations =
                revoked_here.into_iter().map(|(mark, at)| (id.clone(), mark, Some(at)));
            self.revocations.extend(revocations);

            let own = self.merge(id, own, rows.own.as_ref(), revoked);
            let denied = denied.filter(|_| rows.denied.is_none()).and_then(|it| self.add(None, it));
            changes.extend(
                [own, denied].into_iter().flatten().map(|action| Change { id: id.clone(), action }),
            );
        }
        changes
    }

    /// Each of the last two says that the other side has revoked that side's key.
    fn merge(
        &mut self,
        id: &MinionId,
        file: Option<&KeyCopy>,
        row: Option<&KeyCopy>,
        (is_file_revoked, is_row_revoked): (bool, bool),
    ) -> Option<Action> {
        let disagreement =
            || Disagreement { id: id.clone(), here: Side::of(file), in_database: Side::of(row) };
        let is_rejected =
            |copy: Option<&KeyCopy>| copy.is_some_and(|it| it.folder() == Folder::Rejected);
        let decided = |copy: Option<&KeyCopy>| copy.is_some_and(|it| !it.is_mere_offer());
        if file.map(KeyCopy::placed) == row.map(KeyCopy::placed) {
            self.merged.same += usize::from(file.is_some());
            return None;
        }
        if is_file_revoked && !is_row_revoked {
            self.merged.revoked.push(disagreement());
            return None;
        }
        let both_decided =
            decided(file) && decided(row) && !(is_rejected(file) && is_rejected(row));
        if !both_decided && !is_row_revoked {
            let is_news = row.is_none() || (decided(file) && !decided(row));
            return self.add(row, file.filter(|_| is_news)?);
        }
        self.merged.conflicts.push(disagreement());
        let accepted = file.filter(|file| file.folder() == Folder::Accepted);
        self.revocations.extend(accepted.map(|file| (id.clone(), file.mark, None)));
        let reserved = Placeholder::Conflict.text().to_vec();
        Some(Action::Replace(row?.seen, KeyState::Pending, reserved))
    }

    fn add(&mut self, row: Option<&KeyCopy>, file: &KeyCopy) -> Option<Action> {
        *self.merged.keys.entry(file.folder().name()).or_default() += 1;
        replacing(row, Some(file))
    }
}

impl Merged {
    /// Whether the move changes who gets in on any master.
    pub(super) fn changes_admission(&self) -> bool {
        let added = |folder: Folder| self.keys.get(folder.name()).is_some_and(|&count| count > 0);
        added(Folder::Accepted)
            || added(Folder::Rejected)
            || !self.conflicts.is_empty()
            || !self.revoked.is_empty()
    }
}

impl Side {
    fn of(copy: Option<&KeyCopy>) -> Self {
        let text = copy.map(|copy| copy.text.clone()).unwrap_or_default();
        Self { state: copy.map(KeyCopy::folder), fingerprint: Fingerprint::of_file(&text), text }
    }
}
