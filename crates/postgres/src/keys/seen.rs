//! A node's own copy of the revocations, for a database that goes back in time.
//!
//! Each file starts with a line that names the format and the database. A JSON line for each
//! revocation follows.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use deadpool_postgres::Transaction;
use rustix::fs::OFlags;
use saltgate_core::audit::{Actor, Audit, AuditEvent, By, KeyEvent};
use saltgate_core::state::{Disk, Folder, SEEN_REVOCATIONS, StoreError};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;

use crate::audit::write_in;
use crate::connection::{Database, in_transaction};
use crate::tables::revocations::{self, Revocation, Revoked, mark_of};
use crate::tables::rows::RowsOfId;

const FORMAT: &str = "saltgate revocations 1";
/// At this size the newer file takes the place of the older: about 400,000 revocations.
const FULL_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub(super) struct SeenRevocations {
    /// It has the state folder.
    audit: Arc<Audit>,
    database: Arc<Database>,
    first_line: String,
    /// The number and the uid of the latest row that was copied.
    pub latest: Option<(i64, String)>,
}

impl SeenRevocations {
    /// Files that are about another database are dropped.
    pub(super) fn open(audit: Arc<Audit>, database: Arc<Database>) -> anyhow::Result<Self> {
        let first_line = format!("{FORMAT} {}", database.identity);
        let mut this = Self { audit, database, first_line, latest: None };
        this.latest = this.read()?.pop().map(|row| (row.number, row.uid));
        Ok(this)
    }

    fn disk(&self) -> &Disk {
        self.audit.disk()
    }

    /// All of them, oldest first. A torn line is passed over.
    fn read(&self) -> anyhow::Result<Vec<Revocation>> {
        let mut rows = Vec::new();
        for name in SEEN_REVOCATIONS {
            let Some(file) = self.disk().read(name, 4 * FULL_BYTES)? else { continue };
            let mut lines = file.bytes.split(|&byte| byte == b'\n');
            let first = lines.next().unwrap_or_default();
            anyhow::ensure!(
                first.starts_with(format!("{FORMAT} ").as_bytes()),
                "{} is damaged, or from a newer saltgate; if the database has not been restored \
                 since this node last ran, remove the file",
                self.disk().path().join(name).display()
            );
            match first == self.first_line.as_bytes() {
                true => rows.extend(lines.filter_map(|line| serde_json::from_slice(line).ok())),
                false => self.disk().remove(name)?,
            }
        }
        Ok(rows)
    }

    /// Adds rows durably. It blocks.
    pub(super) fn add(&mut self, rows: &[Revocation]) -> Result<(), StoreError> {
        let (disk, [older, newer]) = (self.disk(), SEEN_REVOCATIONS);
        let size = disk.stat(newer)?.map(|file| usize::try_from(file.size).unwrap_or(0));
        if size >= Some(FULL_BYTES) {
            disk.rename_over(newer, older)?;
        }
        if size.is_none_or(|size| size >= FULL_BYTES) {
            disk.replace_file(newer, self.first_line.as_bytes())?;
        }
        let append = || {
            let mut text = Vec::new();
            // The line end comes first, so that a torn line spoils no other.
            for row in rows {
                text.push(b'\n');
                serde_json::to_writer(&mut text, row)?;
            }
            let mut file = disk.open_at(newer, OFlags::WRONLY | OFlags::APPEND)?;
            file.write_all(&text).and_then(|()| file.sync_data())
        };
        append().map_err(|cause: io::Error| disk.error(newer, cause))?;
        self.latest = rows.last().map(|row| (row.number, row.uid.clone())).or(self.latest.take());
        Ok(())
    }

    /// Puts back each row that the database has lost, with its effect. If there is one, or to
    /// `rotate` anyway, it asks for a new publish key. It blocks.
    pub(super) fn put_back(&mut self, rotate: bool) -> anyhow::Result<usize> {
        let seen = self.read()?;
        let (count, latest) = self.database.run_slow(in_transaction(async |transaction| {
            revocations::take_turn(transaction, &self.audit).await?;
            let (missing, latest) = compare(transaction, &seen).await?;
            let mut events = Vec::new();
            for row in &missing {
                events.extend(apply(transaction, row).await?);
            }
            revocations::add(transaction, &missing).await?;
            // The publish key is that of its time again, which the revoked minions know.
            revocations::forget_removed(transaction, rotate || !missing.is_empty()).await?;
            let via = Some("a database that went back in time".into());
            let actor = Actor { via, ..Actor::new(By::Saltgate) };
            let lines = events.into_iter().map(|event| (&actor, event));
            write_in(&self.audit, transaction, lines).await?;
            Ok((missing.len(), latest))
        }))?;
        self.latest = latest;
        Ok(count)
    }
}

/// The rows that the database lacks, and the latest one before them that it has in its place.
async fn compare(
    transaction: &Transaction<'_>,
    seen: &[Revocation],
) -> anyhow::Result<(Vec<Revocation>, Option<(i64, String)>)> {
    let query = "SELECT number, (SELECT coalesce(min(number), 0) FROM revocations)
        FROM unnest($1::text[]) WITH ORDINALITY AS seen (uid, place) LEFT JOIN revocations USING (uid)
        ORDER BY place";
    let uids = Vec::from_iter(seen.iter().map(|row| &row.uid));
    let (mut missing, mut met, mut latest, mut agrees) = (Vec::new(), HashSet::new(), None, true);
    for (row, found) in seen.iter().zip(transaction.query(query, &[&uids]).await?) {
        let (number, oldest): (Option<i64>, i64) = (found.try_get(0)?, found.try_get(1)?);
        // The database drops its oldest rows.
        if number.is_none() && row.number < oldest {
            continue;
        }
        agrees &= number == Some(row.number);
        latest = if agrees { Some((row.number, row.uid.clone())) } else { latest };
        missing.extend((number.is_none() && met.insert(&row.uid)).then(|| row.clone()));
    }
    Ok((missing, latest))
}

async fn apply(
    transaction: &Transaction<'_>,
    row: &Revocation,
) -> anyhow::Result<Option<AuditEvent>> {
    match &row.what {
        Revoked::Key { id } => apply_to_key(transaction, row, id, None).await,
        Revoked::Id { id, pem } => apply_to_key(transaction, row, id, Some(pem.as_bytes())).await,
        Revoked::Token { name } => {
            let count = transaction.execute("DELETE FROM tokens WHERE name = $1", &[name]).await?;
            let (action, token) = ("revoke".into(), name.clone());
            Ok((count > 0).then_some(AuditEvent::Token { action, token, detail: None }))
        }
        // It is not spent, so that this very minion, whose key was lost too, gets in again.
        Revoked::Use { name, digest, id } => {
            let take = "WITH taken AS (
                    INSERT INTO token_uses SELECT name, $2, $3, false FROM tokens WHERE name = $1
                    ON CONFLICT DO NOTHING RETURNING name
                ) UPDATE tokens SET used = used + 1 WHERE name IN (TABLE taken)";
            transaction.execute(take, &[name, digest, &id.as_str()]).await?;
            Ok(None)
        }
        Revoked::Policy { policy } => {
            let adopt = "UPDATE fleet SET policy = $1 WHERE NOT EXISTS
                (SELECT FROM revocations WHERE time > $2 AND what LIKE '{\"kind\":\"policy\"%')";
            let count = transaction.execute(adopt, &[policy, &row.time]).await?;
            Ok((count > 0).then(|| AuditEvent::Policy { policy: policy.clone() }))
        }
        Revoked::Earlier => Ok(None),
    }
}

async fn apply_to_key(
    transaction: &Transaction<'_>,
    row: &Revocation,
    id: &MinionId,
    rejected: Option<&[u8]>,
) -> anyhow::Result<Option<AuditEvent>> {
    let now =
        RowsOfId::fetch(transaction, &[id.as_str()]).await?.remove(id).and_then(|held| held.own);
    let is_settled = now.as_ref().is_some_and(|now| {
        // A key that was accepted after this revocation stays.
        (now.seen.folder == Folder::Accepted && Some(now.seen.identity.changed / 1000) > row.time)
            || now.seen.folder == Folder::Rejected
            || (rejected.is_none() && mark_of(&now.text) != row.key)
    });
    if is_settled || (now.is_none() && rejected.is_none()) {
        return Ok(None);
    }
    let delete = "DELETE FROM keys WHERE id = $1 AND state <> 'denied'";
    transaction.execute(delete, &[&id.as_str()]).await?;
    if let Some(pem) = rejected {
        let reject = "INSERT INTO keys (id, state, pem) VALUES ($1, 'rejected', $2)";
        transaction.execute(reject, &[&id.as_str(), &pem]).await?;
    }
    let old = now.as_ref().and_then(|now| Fingerprint::of_file(&now.text));
    let fingerprint = rejected.map_or(old, Fingerprint::of_file);
    Ok(Some(AuditEvent::Key(KeyEvent {
        id: id.clone(),
        from: now.map(|now| now.seen.folder),
        to: rejected.map(|_| Folder::Rejected),
        fingerprint,
        replaced: old.filter(|_| old != fingerprint),
    })))
}
