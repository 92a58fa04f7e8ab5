//! A group of changes in one transaction, with its audit lines and the rotation that it calls for.

use std::collections::BTreeMap;

use anyhow::Context;
use deadpool_postgres::Transaction;
use saltgate_core::audit::{Actor, Audit, AuditEvent, By, KeyEvent};
use saltgate_core::os::clock::{self, Time};
use saltgate_core::state::Folder;
use saltgate_core::store::{Action, Applied, Change, ChangeError, Store};

use super::KeyTable;
use crate::audit::write_in;
use crate::connection::{Database, in_transaction};
use crate::tables::fleet::{Fleet, REPLACED};
use crate::tables::revocations::{self, Revocation, mark_of};
use crate::tables::rows::{COLUMNS, Row, RowsById, RowsOfId};
use crate::tokens::spend_in;

/// A change that nothing is in the way of.
struct Step<'a> {
    place: usize,
    change: &'a Change,
    actor: &'a Actor,
    /// The row that it takes away.
    old: Option<Row>,
}

/// A group of changes, and what a master's mirror knows of them.
#[derive(Clone, Copy)]
pub(crate) struct Changes<'a> {
    pub changes: &'a [Change],
    /// To accept a key that was revoked after this row is a conflict.
    pub known_revocation: Option<i64>,
    /// For each change, when its row was first placed, if that is not now.
    pub placed: &'a [Option<Time>],
}

impl<'a> From<&'a [Change]> for Changes<'a> {
    fn from(changes: &'a [Change]) -> Self {
        Self { changes, known_revocation: None, placed: &[] }
    }
}

/// As [`Store::apply_by`]. `admit` sees the counts that all nodes and the changes so far have made.
pub(crate) fn apply<'a, E: From<ChangeError>>(
    store: &Store,
    database: &Database,
    changes: Changes<'_>,
    actor: impl Fn(usize) -> &'a Actor,
    admit: impl Fn(usize, &[usize; 4]) -> Result<(), E>,
) -> Vec<Applied<E>> {
    if changes.changes.is_empty() {
        return Vec::new();
    }
    let results = database.run(in_transaction(async |transaction| {
        apply_in(transaction, store, changes, actor, admit).await
    }));
    results.unwrap_or_else(|error| {
        changes.changes.iter().map(|_| Err(ChangeError::Store(error.clone()).into())).collect()
    })
}

/// The same, as a part of `transaction`.
pub(crate) async fn apply_in<'a, E: From<ChangeError>>(
    transaction: &Transaction<'_>,
    store: &Store,
    Changes { changes, known_revocation, placed }: Changes<'_>,
    actor: impl Fn(usize) -> &'a Actor,
    admit: impl Fn(usize, &[usize; 4]) -> Result<(), E>,
) -> anyhow::Result<Vec<Applied<E>>> {
    let (audit, database) =
        store.audit().zip(KeyTable::database_of(store)).context("there is no database")?;
    let Fleet { identity, mut counts, .. } = revocations::take_turn(transaction, audit).await?;
    anyhow::ensure!(identity == database.identity, REPLACED);
    let ids = Vec::from_iter(changes.iter().map(|change| change.id.as_str()));
    let mut held = RowsOfId::fetch(transaction, &ids).await?;
    let revoked = revocations::keys_after(transaction, known_revocation).await?;
    let is_revoked = |action: &Action| {
        let accepted = action.text().filter(|_| action.target() == Some(Folder::Accepted));
        !revoked.is_empty() && accepted.and_then(mark_of).is_some_and(|it| revoked.contains(&it))
    };

    let (mut results, mut steps) = (Vec::new(), Vec::new());
    for (place, change) in changes.iter().enumerate() {
        let admit = |counts: &_| match is_revoked(&change.action) {
            true => Err(ChangeError::Conflict.into()),
            false => admit(place, counts),
        };
        results.push(rehearse(change, &mut held, &mut counts, admit).map(|old| {
            if let Action::Confirm(seen) = change.action {
                return Some(seen);
            }
            steps.push(Step { place, change, actor: actor(place), old });
            None
        }));
    }
    let lost = spend_tokens(transaction, audit, &mut steps).await?;
    for (place, result) in results.iter_mut().enumerate().filter(|_| !lost.is_empty()) {
        // A refusal may rest on a count that held the lost ones, so it is decided again too.
        if result.is_err() || lost.contains(&place) {
            *result = Err(ChangeError::Conflict.into());
        }
    }

    let left = write(transaction, &steps, placed).await?;
    for Step { place, change, .. } in &steps {
        let row = change.action.target().and_then(|to| left.get(&change.id)?.clone().take(to));
        results[*place] = Ok(row.map(|row| row.seen));
    }
    let rotate = store.rotates && steps.iter().any(|step| step.change.owes_rotation(step.actor));
    if rotate || steps.iter().any(|step| step.change.action.revokes()) {
        revocations::forget_removed(transaction, rotate).await?;
    }
    let revoked = Vec::from_iter(steps.iter().filter_map(Step::revocation));
    revocations::add(transaction, &revoked).await?;
    write_in(audit, transaction, steps.iter().map(|step| (step.actor, step.event()))).await?;
    Ok(results)
}

/// Makes a change in memory, and gives the row that it takes away.
fn rehearse<E: From<ChangeError>>(
    Change { id, action }: &Change,
    held: &mut RowsById,
    counts: &mut [usize; 4],
    admit: impl Fn(&[usize; 4]) -> Result<(), E>,
) -> Result<Option<Row>, E> {
    let about_denied = matches!(action, Action::Deny(_))
        || matches!(action, Action::Delete(seen) if seen.folder == Folder::Denied);
    let held = held.entry(id.clone()).or_default();
    let place = if about_denied { &mut held.denied } else { &mut held.own };
    if !matches!(action, Action::Deny(_)) && place.as_ref().map(|row| row.seen) != action.source() {
        return Err(ChangeError::Conflict.into());
    }
    admit(counts)?;
    if matches!(action, Action::Confirm(_)) {
        return Ok(None);
    }
    let old = std::mem::replace(place, action.target().map(Row::unwritten));
    if let Some(old) = &old {
        let count = &mut counts[old.seen.folder as usize];
        *count = count.saturating_sub(1);
    }
    action.target().into_iter().for_each(|folder| counts[folder as usize] += 1);
    Ok(old)
}

/// Takes out the steps whose proof no longer admits them, and gives their places.
async fn spend_tokens(
    transaction: &Transaction<'_>,
    audit: &Audit,
    steps: &mut Vec<Step<'_>>,
) -> anyhow::Result<Vec<usize>> {
    let accepting =
        steps.iter().filter(|step| step.change.action.target() == Some(Folder::Accepted));
    let (places, accepted): (Vec<_>, Vec<_>) = accepting
        .map(|step| (step.place, (&step.change.id, step.text().unwrap_or_default(), step.actor)))
        .unzip();
    let allowed = spend_in(transaction, audit, &accepted).await?;
    // Another node may have accepted and revoked a key since its proof was checked.
    let mark =
        |(_, text, actor): &(_, &[u8], &Actor)| (actor.by == By::Join).then(|| mark_of(text))?;
    let marks = Vec::from_iter(accepted.iter().map(mark));
    let revoked = revocations::among(transaction, marks.iter().flatten().collect()).await?;
    let is_revoked = marks.iter().map(|mark| mark.as_ref().is_some_and(|it| revoked.contains(it)));
    let lost = places.into_iter().zip(allowed).zip(is_revoked);
    let lost = Vec::from_iter(
        lost.filter(|&((_, allowed), is_revoked)| !allowed || is_revoked)
            .map(|((place, _), _)| place),
    );
    steps.retain(|step| !lost.contains(&step.place));
    Ok(lost)
}

/// Gives the rows that it leaves.
async fn write(
    transaction: &Transaction<'_>,
    steps: &[Step<'_>],
    placed: &[Option<Time>],
) -> anyhow::Result<RowsById> {
    let (mut gone, mut new) = ((Vec::new(), Vec::new()), BTreeMap::new());
    for step @ Step { change: Change { id, action }, old, .. } in steps {
        gone.extend(old.as_ref().map(|old| (id.as_str(), old.seen.folder.name())));
        let moved = old.as_ref().filter(|_| action.text().is_none());
        // Of two denied records for one id, the later stands.
        if let Some((to, text)) = action.target().zip(step.text()) {
            let placed = placed.get(step.place).copied().flatten().map(clock::system_time);
            new.insert((id.as_str(), to.name()), (text, (moved.map(|old| old.written), placed)));
        }
    }
    if !gone.0.is_empty() {
        let delete = "DELETE FROM keys WHERE id = ANY($1)
            AND (id, state) IN (SELECT * FROM unnest($1::text[], $2::text[]))";
        let delete = transaction.prepare_cached(delete).await?;
        transaction.execute(&delete, &[&gone.0, &gone.1]).await?;
    }
    if new.is_empty() {
        return Ok(RowsById::new());
    }
    let ((ids, states), (texts, times)): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) =
        new.into_iter().unzip();
    let (written, placed): (Vec<_>, Vec<_>) = times.into_iter().unzip();
    let insert = format!(
        "INSERT INTO keys (id, state, pem, written, placed)
        SELECT id, state, pem, coalesce(written, now()), coalesce(placed, now())
        FROM unnest($1::text[], $2::text[], $3::bytea[], $4::timestamptz[], $5::timestamptz[])
            AS new (id, state, pem, written, placed)
        RETURNING {COLUMNS}"
    );
    let insert = transaction.prepare_cached(&insert).await?;
    RowsOfId::gather(
        &transaction.query(&insert, &[&ids, &states, &texts, &written, &placed]).await?,
    )
}

impl Step<'_> {
    /// The key that it stores or moves.
    fn text(&self) -> Option<&[u8]> {
        self.change.action.text().or(self.old.as_ref().map(|old| old.text.as_slice()))
    }

    /// The row that keeps a restore from undoing this step. A rule's rejection needs none, since
    /// the rule would reject the id again. Open mode needs none, since it keeps nobody out.
    fn revocation(&self) -> Option<Revocation> {
        let Change { id, action } = self.change;
        let accepted =
            self.old.as_ref().filter(|_| action.revokes()).map(|old| old.text.as_slice());
        let rejects = action.target() == Some(Folder::Rejected)
            && matches!(self.actor.by, By::User | By::Outside);
        (self.actor.by != By::OpenMode && (accepted.is_some() || rejects))
            .then(|| Revocation::of_key(id, accepted, self.text().filter(|_| rejects)))
    }

    fn event(&self) -> AuditEvent {
        let old = self.old.as_ref().filter(|_| self.change.action.source().is_some());
        AuditEvent::Key(KeyEvent::of(self.change, old.map(|old| old.text.as_slice())))
    }
}
