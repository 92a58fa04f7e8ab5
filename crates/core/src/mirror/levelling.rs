//! Makes the files and the rows of some ids agree.

use std::collections::HashMap;

use saltgate_proto::id::MinionId;

use super::copies::replacing;
use super::decide::{Case, Winner};
use super::folders::KeyFolders;
use super::record::{Entry, Header, Loss};
use super::{Copies, KeyCopy, Reading, SharedStore};
use crate::audit::{Actor, By};
use crate::state::{Folder, StoreError};
use crate::store::{Action, Applied, Change, ChangeError, KeyVersion};
use crate::telemetry::Telemetry;

/// The record's count of revocations is moved on in steps of this size.
const REVOCATION_STEP: i64 = 4096;

/// How an id stands after its files were compared with its rows.
pub(super) enum Standing {
    /// They agreed already. Its key has this version as a file, and this as a row.
    Level(Option<(KeyVersion, KeyVersion)>),
    /// They agree now.
    Levelled,
    /// It is due again when its change has settled.
    NotYet,
    /// One side changed meanwhile.
    Overtaken,
    /// An operator must choose.
    Held,
    Failed(StoreError),
}

struct Job<'a> {
    id: &'a MinionId,
    files: Copies,
    rows: Copies,
    /// For its key, and for its denied key.
    winners: [Winner; 2],
    errors: [Option<ChangeError>; 2],
}

/// Changes to one side. Each may name the job, and the key of the two, that rests on it.
#[derive(Default)]
struct Batch {
    changes: Vec<Change>,
    places: Vec<Option<(usize, usize)>>,
}

impl Batch {
    fn add(&mut self, id: &MinionId, action: Option<Action>, place: Option<(usize, usize)>) {
        if let Some(action) = action {
            self.changes.push(Change { id: id.clone(), action });
            self.places.push(place);
        }
    }

    fn note_errors(self, results: Vec<Applied>, jobs: &mut [Job<'_>]) {
        for (place, result) in self.places.into_iter().zip(results) {
            if let (Some((job, which)), Err(error)) = (place, result) {
                jobs[job].errors[which] = Some(error);
            }
        }
    }
}

impl KeyFolders {
    /// An id whose files cannot be read gets no standing. An error is the database's.
    /// `is_current` says that no other id waits for a change from the database.
    pub(super) fn level(
        &mut self,
        ids: &[MinionId],
        (shared, telemetry): (&dyn SharedStore, &Telemetry),
        is_current: bool,
    ) -> Result<HashMap<MinionId, Standing>, StoreError> {
        let files = Vec::from_iter(ids.iter().filter_map(|id| Some((id, self.read(id)?))));
        let marks = |files: &Copies| files.accepted().map(KeyCopy::revocation_marks);
        let mut reading =
            shared.read(&Vec::from_iter(files.iter().map(|(id, it)| (*id, marks(it)))))?;
        ids.iter().for_each(|id| _ = self.due.remove(id));
        let mut jobs = Vec::from_iter(files.into_iter().map(|(id, files)| {
            let rows = reading.rows.remove(id).unwrap_or_default();
            let winners = [0, 1].map(|it| self.case(id, it, (&files, &rows), &reading).winner());
            Job { id, files, rows, winners, errors: [None, None] }
        }));

        let (mut to_rows, mut origins, mut to_files) = (Batch::default(), vec![], Batch::default());
        for (number, job) in jobs.iter().enumerate() {
            self.plan(job, number, &mut to_rows, &mut to_files);
            let is_lost = job.winners[0] == Winner::FileOfLostRow;
            let placed = is_lost.then(|| self.record.get(job.id).placed);
            origins.resize_with(to_rows.changes.len(), || (job.actor(telemetry), placed));
        }
        let results = shared.write(&to_rows.changes, &origins, &reading);
        to_rows.note_errors(results, &mut jobs);
        if !to_files.changes.is_empty() {
            let actor = Actor::new(By::Saltgate);
            let results = self.files.apply_by(&to_files.changes, |_| &actor);
            to_files.note_errors(results, &mut jobs);
        }

        let standings = jobs.iter().map(|job| (job.id.clone(), self.finish(job))).collect();
        let header = self.record.header();
        if is_current
            && reading.latest_revocation.abs_diff(header.revocations) > REVOCATION_STEP as u64
        {
            self.record.set_header(Header { revocations: reading.latest_revocation, ..header });
        }
        self.look();
        self.conclude(false);
        Ok(standings)
    }

    fn case<'a>(
        &self,
        id: &MinionId,
        which: usize,
        (files, rows): (&'a Copies, &'a Copies),
        reading: &Reading,
    ) -> Case<'a> {
        let (entry, change, header) =
            (self.record.get(id), self.outside.get(id), self.record.header());
        let is_chosen = match entry.loss.filter(|_| which == 0) {
            Some(Loss::Revoked(_)) => files.own.is_none(),
            loss => loss == Some(Loss::Overruled),
        };
        Case {
            agreed: entry.marks[which],
            file: files.both()[which],
            row: rows.both()[which],
            loss: entry.loss.filter(|_| which == 0),
            is_settled: is_chosen || change.is_some_and(|it| it.is_settled),
            is_announced: change.is_some_and(|it| it.is_announced),
            // As from Python's `mkstemp`.
            may_be_temporary: id.as_str().strip_prefix("tmp").is_some_and(|rest| rest.len() == 8),
            revoked: reading.revoked.get(id).map(|time| time + reading.clock_lead),
            accepted: (entry.placed != 0).then_some(entry.placed + reading.clock_lead),
            has_all_revocations: reading.oldest_revocation
                <= (header.revocations - REVOCATION_STEP).max(1),
            accepted_since: header.accepted_since,
        }
    }

    fn plan(&self, job: &Job<'_>, number: usize, to_rows: &mut Batch, to_files: &mut Batch) {
        let Job { id, files, rows, winners, .. } = job;
        let is_settled = self.outside.get(id).is_some_and(|it| it.is_settled);
        // These go first, so that no later step uncovers one.
        if winners[0] == Winner::Row || (is_settled && job.is_resolved(0)) {
            for &seen in &files.outranked {
                to_files.add(id, Some(Action::Delete(seen)), Some((number, 0)));
            }
        }
        for (which, (file, row)) in files.both().into_iter().zip(rows.both()).enumerate() {
            let place = Some((number, which));
            match winners[which] {
                Winner::File | Winner::FileOfLostRow => {
                    to_rows.add(id, replacing(row, file), place)
                }
                // A file that cannot be read cannot be kept as a spare either.
                Winner::Row if file.is_some_and(KeyCopy::is_damaged) => {
                    to_files.add(id, replacing(file, None), place);
                    to_files.add(id, replacing(None, row), place);
                }
                Winner::Row => to_files.add(id, replacing(file, row), place),
                _ => {}
            }
        }
        // Salt's tools do not sync. A file that a power cut took would look like a revocation.
        let is_new = files.marks()[0] != self.record.get(id).marks[0];
        if is_new && matches!(winners[0], Winner::Both | Winner::File) {
            to_files.add(id, files.own.as_ref().map(|own| Action::Confirm(own.seen)), None);
        }
    }

    /// Puts on record what the two sides agree on now.
    fn finish(&mut self, job: &Job<'_>) -> Standing {
        let (Job { id, files, rows, winners, errors }, old) = (job, self.record.get(job.id));
        let mut entry = Entry { stamp: rows.stamp(), ..old };
        for which in [0, 1] {
            match winners[which] {
                Winner::Neither => {}
                _ if !job.is_resolved(which) => entry.stamp = 0,
                Winner::Both | Winner::Row => entry.marks[which] = rows.marks()[which],
                _ => (entry.marks[which], entry.stamp) = (files.marks()[which], 0),
            }
        }
        let is_revoked =
            matches!(old.marks[0], Some((Folder::Accepted, _))) && old.marks[0] != rows.marks()[0];
        if job.is_resolved(0) {
            entry.loss = None;
            entry.placed = match winners[0] {
                Winner::File => 0,
                Winner::FileOfLostRow => old.placed,
                _ => rows.own.as_ref().map_or(0, |row| row.seen.identity.changed / 1000),
            };
        } else if is_revoked && winners[0] == Winner::Row && job.has_failed(0) {
            // Its file could not be removed, and must let nobody in meanwhile.
            (entry.marks[0], entry.loss) = (None, Some(Loss::Overruled));
        }
        self.record.set(id, entry);
        if (entry.marks, entry.loss) != (old.marks, old.loss) || winners.contains(&Winner::Row) {
            self.touched.insert((*id).clone());
        }
        if winners.contains(&Winner::Neither) && !winners.contains(&Winner::NotYet) {
            self.outside.forget(id);
        }
        self.is_rotation_urgent |= match winners[0] {
            Winner::Row => is_revoked || files.accepted().is_some(),
            _ => is_revoked && old.loss == Some(Loss::FolderGone),
        };
        if winners[0] == Winner::Row && job.is_resolved(0) {
            self.outside.forget(id);
            self.after_overwriting(job, old);
        }

        match errors.iter().flatten().next() {
            Some(ChangeError::Store(error)) => return Standing::Failed(error.clone()),
            Some(ChangeError::Conflict) => return Standing::Overtaken,
            None => {}
        }
        match winners[0] {
            Winner::Operator => Standing::Held,
            Winner::Both | Winner::Neither => Standing::Level(
                files.own.as_ref().zip(rows.own.as_ref()).map(|(a, b)| (a.seen, b.seen)),
            ),
            _ if job.is_resolved(0) => Standing::Levelled,
            _ => Standing::NotYet,
        }
    }

    fn after_overwriting(&self, Job { id, files, rows, .. }: &Job<'_>, old: Entry) {
        let file = files.own.as_ref().filter(|own| !own.is_mere_offer());
        if let Some(file) = file.filter(|own| Some(own.placed()) != old.marks[0]) {
            tracing::warn!(
                id = id.to_string(),
                folder = file.folder().salt_name(),
                "a key file was changed to match the database: the file was damaged, its key was \
                 revoked, or another master decided otherwise"
            );
        }
        if rows.own.is_none() && file.is_some() {
            self.master.forget(id);
        }
    }
}

impl Job<'_> {
    fn is_resolved(&self, which: usize) -> bool {
        use Winner::{Both, File, FileOfLostRow, Row};
        self.errors[which].is_none()
            && matches!(self.winners[which], Both | File | FileOfLostRow | Row)
    }

    fn has_failed(&self, which: usize) -> bool {
        matches!(self.errors[which], Some(ChangeError::Store(_)))
    }

    /// Whom the audit log names for a change that comes from the files.
    fn actor(&self, telemetry: &Telemetry) -> Actor {
        if self.winners[0] == Winner::FileOfLostRow {
            let via = Some("a database that went back in time".into());
            return Actor { via, ..Actor::new(By::Saltgate) };
        }
        let is_offer = self.files.own.as_ref().is_some_and(KeyCopy::is_mere_offer);
        let address = telemetry.revoker.passed_from(self.id).filter(|_| is_offer);
        Actor { address, ..Actor::new(By::Outside) }
    }
}
