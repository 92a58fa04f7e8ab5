//! The mirror's rounds: which ids are compared with the database next, and who waits for them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use saltgate_proto::id::MinionId;

use super::folders::KeyFolders;
use super::inbox::{Mail, Question};
use super::levelling::Standing;
use super::record::Loss;
use super::{MirrorStatus, SharedStore};
use crate::audit::Actor;
use crate::revoker::Pace;
use crate::state::StoreError;
use crate::store::{Action, Applied, Caps, Change, ChangeError, CommitError};
use crate::telemetry::Telemetry;

/// How many ids of each kind share a round.
const GROUP: usize = 1024;
/// How long an error of a file is shown. One that lasts comes again within this time.
const LATELY: Duration = Duration::from_secs(3);
const HELD: &str = "its key file was removed with many others, so it stays out on this master \
    until an operator runs `saltgate store missing`";

pub(super) struct Keeper {
    pub folders: KeyFolders,
    shared: Arc<dyn SharedStore>,
    telemetry: Arc<Telemetry>,
    /// The ids that are new to this master. They wait for all others, which may be revocations.
    new: BTreeSet<MinionId>,
    /// The ids whose change has failed, and when they are tried again.
    failed: (BTreeSet<MinionId>, Pace),
    must_survey: bool,
    questions: Vec<Question>,
    /// What the last round met, if it could not use the database.
    pub database_fault: Option<StoreError>,
    /// How many removals were held at the last report, and when the next is due anyway.
    reports: (Option<usize>, Pace),
}

impl Keeper {
    pub(super) fn new(
        folders: KeyFolders,
        shared: Arc<dyn SharedStore>,
        telemetry: Arc<Telemetry>,
    ) -> Self {
        Self {
            folders,
            shared,
            telemetry,
            new: BTreeSet::new(),
            failed: (BTreeSet::new(), Pace::seconds(1)),
            must_survey: true,
            questions: Vec::new(),
            database_fault: None,
            reports: (None, Pace::seconds(10)),
        }
    }

    pub(super) fn round(&mut self) {
        let Mail { changed, has_missed_changes, announced, questions, .. } =
            self.shared.inbox().take();
        self.must_survey |= has_missed_changes;
        changed.into_iter().for_each(|id| self.enqueue(id));
        self.questions.extend(questions);
        self.questions.retain(|(_, answer)| !answer.is_closed());
        self.folders.look();
        self.folders.judge(announced);
        self.folders.conclude(false);
        self.database_fault = self.shared.fault().or_else(|| self.exchange().err());
        if let Some(error) = &self.database_fault {
            let error =
                waiting(format_args!("no new key is accepted without the database: {error}"));
            self.questions.drain(..).for_each(|(_, answer)| _ = answer.send(Err(error.clone())));
        }
    }

    /// Whether every revocation that the database has told of is in force here.
    pub(super) fn is_current(&self) -> bool {
        !self.must_survey && self.folders.due.is_empty()
    }

    /// Whether the next round has work, and need not wait for any.
    pub(super) fn is_behind(&self) -> bool {
        self.database_fault.is_none() && !(self.is_current() && self.new.is_empty())
    }

    pub(super) fn status(&self) -> MirrorStatus {
        let KeyFolders { record, outside, fault, due, .. } = &self.folders;
        let fault = fault.as_ref().filter(|(when, _)| when.elapsed() < LATELY);
        MirrorStatus {
            master: self.shared.master_name().into(),
            database_fault: self.database_fault.as_ref().map(ToString::to_string),
            file_fault: fault.map(|(_, error)| error.to_string()),
            missing: record.held(),
            unsent: outside.count().saturating_sub(record.held()),
            behind: due.len() + self.new.len() + self.failed.0.len(),
        }
    }

    /// The held ids. With a `choice`, they are held no longer.
    pub(super) fn held(&mut self, choice: Option<Loss>) -> Vec<MinionId> {
        let ids = self.folders.record.ids(|entry| entry.loss == Some(Loss::Held));
        for id in ids.iter().filter(|_| choice.is_some()) {
            self.folders.record.set_loss(id, choice);
            self.folders.due.insert(id.clone());
        }
        ids
    }

    /// After a panic, nothing is known to be done.
    pub(super) fn start_over(&mut self) {
        self.must_survey = true;
        self.folders.touched.extend(self.folders.record.ids(|_| true));
    }

    fn enqueue(&mut self, id: MinionId) {
        // Neither Salt nor saltgate lists a dot file.
        if !id.as_str().starts_with('.') {
            let is_new = self.folders.record.get(&id).marks[0].is_none();
            if is_new { &mut self.new } else { &mut self.folders.due }.insert(id);
        }
    }

    fn exchange(&mut self) -> Result<(), StoreError> {
        if self.must_survey {
            self.survey()?;
            (self.must_survey, self.reports.0) = (false, None);
        }
        if self.failed.1.is_due() {
            self.new.append(&mut self.failed.0);
            self.failed.1.done(Instant::now());
        }
        let asked = self.questions.iter().map(|(id, _)| id).take(GROUP);
        let mut ids =
            BTreeSet::from_iter(asked.chain(self.folders.due.iter().take(GROUP)).cloned());
        ids.extend(self.new.iter().take(GROUP.saturating_sub(ids.len()).max(GROUP / 8)).cloned());
        if !ids.is_empty() {
            let standings = self.level(&Vec::from_iter(ids))?;
            self.answer(&standings);
        }
        let held = self.folders.record.held();
        if self.reports.0 != Some(held) || self.reports.1.is_due() {
            self.shared.report(held)?;
            self.reports.0 = Some(held);
            self.reports.1.done(Instant::now());
        }
        Ok(())
    }

    /// Finds the ids whose rows are not the ones on record.
    fn survey(&mut self) -> Result<(), StoreError> {
        let mut unseen: HashSet<_> = self.folders.record.ids(|_| true).into_iter().collect();
        Arc::clone(&self.shared).survey(&mut |id, stamp| {
            unseen.remove(&id);
            if self.folders.record.get(&id).stamp != stamp {
                self.enqueue(id);
            }
        })?;
        self.folders.due.extend(unseen);
        Ok(())
    }

    /// Every id gets a standing.
    fn level(&mut self, ids: &[MinionId]) -> Result<HashMap<MinionId, Standing>, StoreError> {
        let is_current = !self.must_survey && self.folders.due.len() <= ids.len();
        let mut standings =
            self.folders.level(ids, (&*self.shared, &self.telemetry), is_current)?;
        for id in ids {
            self.new.remove(id);
            let unread = || Standing::Failed(waiting("its key files cannot be read"));
            match standings.entry(id.clone()).or_insert_with(unread) {
                Standing::Failed(error) => self.folders.fail(error.clone()),
                Standing::Overtaken => {}
                _ => continue,
            }
            self.failed.0.insert(id.clone());
        }
        Ok(standings)
    }

    fn answer(&mut self, standings: &HashMap<MinionId, Standing>) {
        let mut unsettled = Vec::new();
        for question in std::mem::take(&mut self.questions) {
            let answer = match standings.get(&question.0) {
                None => {
                    self.folders.due.insert(question.0.clone());
                    self.questions.push(question);
                    continue;
                }
                Some(Standing::NotYet | Standing::Overtaken) => {
                    unsettled.push(question);
                    continue;
                }
                Some(Standing::Level(_) | Standing::Levelled) => Ok(()),
                Some(Standing::Held) => Err(waiting(HELD)),
                // As it is, it might pass for an error that the master can cope with.
                Some(Standing::Failed(error)) => Err(waiting(error)),
            };
            let _ = question.1.send(answer);
        }
        self.questions.append(&mut unsettled);
    }

    /// Makes the changes that sign-ins ask for in the database, and then in the files. They name
    /// the versions of files.
    pub(super) fn commit(
        &mut self,
        changes: &[&Change],
        terms: &[&(Actor, Caps)],
    ) -> Vec<Applied<CommitError>> {
        let ids = Vec::from_iter(BTreeSet::from_iter(changes.iter().map(|it| it.id.clone())));
        let before = match self.shared.fault().map_or_else(|| self.level(&ids), Err) {
            Ok(standings) => standings,
            Err(error) => return changes.iter().map(|_| Err(waiting(&error).into())).collect(),
        };
        let (mut places, mut of_rows, mut their_terms) = (Vec::new(), Vec::new(), Vec::new());
        for (place, Change { id, action }) in changes.iter().enumerate() {
            if let Some(action) = before.get(id).and_then(|standing| for_rows(action, standing)) {
                places.push(place);
                of_rows.push(Change { id: id.clone(), action });
                their_terms.push(terms[place].clone());
            }
        }
        let applied = self.shared.keys().commit(&of_rows, &their_terms);
        let after = self.level(&ids).unwrap_or_default();
        let mut results = Vec::from_iter(changes.iter().map(|_| Err(ChangeError::Conflict.into())));
        for (place, result) in places.into_iter().zip(applied) {
            let id = &changes[place].id;
            // Without a file to show, the sign-in asks the mirror again.
            let is_level = matches!(after.get(id), Some(Standing::Level(_) | Standing::Levelled));
            results[place] = match result {
                Ok(_) => Ok(self.folders.files.current(id).ok().flatten().filter(|_| is_level)),
                Err(CommitError::Change(ChangeError::Store(error))) => Err(waiting(error).into()),
                Err(refusal) => Err(refusal),
            };
        }
        results
    }
}

/// The same action on the id's row, if that still is what the sign-in saw as a file.
fn for_rows(action: &Action, standing: &Standing) -> Option<Action> {
    let Standing::Level(versions) = standing else { return None };
    let row = |seen| versions.filter(|(file, _)| *file == seen).map(|(_, row)| row);
    Some(match action.clone() {
        action @ (Action::Create(..) | Action::Deny(_)) => action,
        Action::Move(seen, state) => Action::Move(row(seen)?, state),
        Action::Replace(seen, state, text) => Action::Replace(row(seen)?, state, text),
        Action::Delete(seen) => Action::Delete(row(seen)?),
        Action::Confirm(seen) => Action::Confirm(row(seen)?),
    })
}

/// An error for a sign-in, whose cause the mirror's own status shows for as long as it lasts.
pub(super) fn waiting(cause: impl ToString) -> StoreError {
    StoreError::passing("the mirror", cause)
}
