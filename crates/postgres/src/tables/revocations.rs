//! The table of all that must hold for good: revoked keys, revoked tokens and used ones.

use std::collections::HashSet;

use anyhow::Context;
use deadpool_postgres::Transaction;
use saltgate_core::audit::{Actor, Audit, AuditEvent, By, KeyEvent};
use saltgate_core::os::clock::Time;
use saltgate_core::state::{Disk, Folder, StoreError};
use saltgate_proto::crypto::{Fingerprint, KeyMark, PublicKey, other_key_mark};
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

use super::fleet::Fleet;
use super::rows::RowsOfId;
use crate::audit::write_in;
use crate::connection::{Database, in_transaction};

/// How many rows stay, besides those that are younger than a token.
const KEPT: i64 = 1_000_000;
/// Old rows are dropped once in so many.
const TRIM_STEP: i64 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revocation {
    /// It has none before it is stored.
    pub(crate) number: i64,
    pub(crate) uid: String,
    /// By the database's clock. A new row gets the present time.
    pub(crate) time: Option<Time>,
    /// The mark of the accepted key that went, in hex.
    pub(crate) key: Option<String>,
    pub(crate) what: Revoked,
}

/// What a restore must not undo.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Revoked {
    /// The id's accepted key was deleted or replaced.
    Key { id: MinionId },
    /// The id was rejected.
    Id { id: MinionId, pem: String },
    /// A join token was revoked.
    Token { name: String },
    /// A use of one was taken.
    Use { name: String, digest: String, id: MinionId },
    /// An operator made this the admission policy.
    Policy { policy: String },
    /// The key was revoked before this table had rows.
    Earlier,
}

impl Revoked {
    /// Whether it may be `id` that lost the row's key. salt-cloud renames an id, and keeps its key.
    pub(crate) fn concerns(&self, id: &MinionId) -> bool {
        !matches!(self, Self::Key { id: own } | Self::Id { id: own, .. } if own != id)
    }
}

impl Revocation {
    /// A new row about no key.
    pub fn new(what: Revoked) -> Self {
        let uid = format!("{:032x}", rand::random::<u128>());
        Self { number: 0, uid, time: None, key: None, what }
    }

    /// The row for an id that has lost the key `accepted`, or is `rejected` with a key, or both.
    pub(crate) fn of_key(id: &MinionId, accepted: Option<&[u8]>, rejected: Option<&[u8]>) -> Self {
        let id = id.clone();
        let what = match rejected {
            Some(pem) => Revoked::Id { id, pem: String::from_utf8_lossy(pem).into() },
            None => Revoked::Key { id },
        };
        Self { key: accepted.and_then(mark_of), ..Self::new(what) }
    }

    pub(crate) fn read(row: &tokio_postgres::Row) -> anyhow::Result<Self> {
        Ok(Self {
            number: row.try_get("number")?,
            uid: row.try_get("uid")?,
            time: row.try_get("time")?,
            key: row.try_get("key")?,
            what: serde_json::from_str(row.try_get("what")?).context("a revocation is damaged")?,
        })
    }
}

pub(crate) fn mark_of(pem: &[u8]) -> Option<String> {
    let mark =
        PublicKey::from_pem(pem).map_or_else(|_| other_key_mark(pem), |key| Some(key.mark()));
    mark.map(hex::encode)
}

/// The marks of the keys that were revoked after the row `number`, if one is given.
pub(crate) async fn keys_after(
    transaction: &Transaction<'_>,
    number: Option<i64>,
) -> anyhow::Result<HashSet<String>> {
    let Some(number) = number else { return Ok(HashSet::new()) };
    let query = "SELECT key FROM revocations WHERE number > $1 AND key IS NOT NULL";
    let rows = transaction.query(&transaction.prepare_cached(query).await?, &[&number]).await?;
    rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

/// Those of these marks whose keys were ever revoked.
pub(crate) async fn among(
    transaction: &Transaction<'_>,
    marks: Vec<&String>,
) -> anyhow::Result<HashSet<String>> {
    if marks.is_empty() {
        return Ok(HashSet::new());
    }
    let rows =
        transaction.query("SELECT key FROM revocations WHERE key = ANY($1)", &[&marks]).await?;
    rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
}

/// Adds rows. The caller holds the lock of the fleet's row.
pub async fn add(transaction: &Transaction<'_>, rows: &[Revocation]) -> anyhow::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let insert = "WITH added AS (
            INSERT INTO revocations
            SELECT (SELECT coalesce(max(number), 0) FROM revocations) + place, uid,
                coalesce(time, micros(clock_timestamp())), key, what
            FROM unnest($1::text[], $2::bigint[], $3::text[], $4::text[])
                WITH ORDINALITY AS new (uid, time, key, what, place)
            RETURNING number
        ) SELECT min(number) - 1, max(number) FROM added";
    let (uids, times, keys): (Vec<_>, Vec<_>, Vec<_>) =
        rows.iter().map(|row| (&row.uid, row.time, &row.key)).collect();
    let whats = rows.iter().map(|row| serde_json::to_string(&row.what));
    let (whats, insert) =
        (whats.collect::<Result<Vec<_>, _>>()?, transaction.prepare_cached(insert));
    let numbers = transaction.query_one(&insert.await?, &[&uids, &times, &keys, &whats]).await?;
    let (before, after): (i64, i64) = (numbers.try_get(0)?, numbers.try_get(1)?);
    if before / TRIM_STEP < after / TRIM_STEP {
        let trim = "DELETE FROM revocations WHERE number <= $1 AND number < (
            SELECT coalesce(min(number), $1) FROM revocations
            WHERE number <= $1 AND time >= (SELECT min(made) FROM tokens))";
        transaction.execute(trim, &[&(after - KEPT)]).await?;
    }
    Ok(())
}

/// Takes the lock of the fleet's row, and gives each accepted key that was deleted by hand its
/// effects: a line in the audit log, a row here, and a call for a rotation.
pub(crate) async fn take_turn(
    transaction: &Transaction<'_>,
    audit: &Audit,
) -> anyhow::Result<Fleet> {
    let fleet = Fleet::fetch(transaction, "FOR UPDATE").await?;
    if !fleet.has_removed {
        return Ok(fleet);
    }
    let removed = transaction.query("SELECT id, pem, time FROM removed ORDER BY time", &[]).await?;
    let ids = removed.iter().map(|row| row.try_get(0)).collect::<Result<Vec<&str>, _>>()?;
    let (held, actor) = (RowsOfId::fetch(transaction, &ids).await?, Actor::new(By::Outside));
    let (mut rows, mut lines) = (Vec::new(), Vec::new());
    for (row, id) in removed.iter().zip(ids) {
        let Ok(id) = MinionId::stored(id.as_bytes()) else { continue };
        let (old, now) = (row.try_get(1)?, held.get(&id).and_then(|held| held.own.as_ref()));
        let to = now.map(|now| now.seen.folder);
        let text_if = |folder| now.filter(|_| to == Some(folder)).map(|now| now.text.as_slice());
        if text_if(Folder::Accepted).is_some_and(|text| mark_of(text) == mark_of(old)) {
            continue;
        }
        let revocation = Revocation::of_key(&id, Some(old), text_if(Folder::Rejected));
        rows.push(Revocation { time: row.try_get(2)?, ..revocation });
        let old = Fingerprint::of_file(old);
        let fingerprint = now.map_or(old, |now| Fingerprint::of_file(&now.text));
        let (from, replaced) = (Some(Folder::Accepted), old.filter(|_| old != fingerprint));
        lines.push((&actor, AuditEvent::Key(KeyEvent { id, from, to, fingerprint, replaced })));
    }
    add(transaction, &rows).await?;
    forget_removed(transaction, !rows.is_empty()).await?;
    write_in(audit, transaction, lines).await?;
    Ok(fleet)
}

/// Clears the trigger's notes of removed keys, and marks a rotation as owed if `rotate`. saltgate
/// calls this before it commits, so a note that is still there later means a deletion by hand.
pub(crate) async fn forget_removed(
    transaction: &Transaction<'_>,
    rotate: bool,
) -> anyhow::Result<()> {
    let forget = format!(
        "DELETE FROM removed; NOTIFY saltgate;
        UPDATE fleet SET has_removed = false, rotation_owed = rotation_owed OR {rotate}"
    );
    Ok(transaction.batch_execute(&forget).await?)
}

/// Gives the keys that were deleted by hand their effects. It blocks.
pub fn settle_removed(database: &Database, audit: &Audit) -> Result<(), StoreError> {
    let settle = in_transaction(async |transaction| take_turn(transaction, audit).await);
    database.run_slow(settle).map(drop)
}

/// When the key was last revoked, by the database's clock.
pub async fn revoked_at(database: &Database, key: KeyMark) -> Result<Option<Time>, StoreError> {
    let key = hex::encode(key);
    let look = async move |client: &mut deadpool_postgres::Client| {
        let query =
            "SELECT (SELECT max(time) FROM revocations WHERE key = $1), has_removed FROM fleet";
        let row = client.query_one(query, &[&key]).await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    };
    match database.call(look).await? {
        (time, false) => Ok(time),
        (_, true) => Err(database.error(anyhow::anyhow!("keys were deleted by hand just now"))),
    }
}

/// Copies a state folder's record of revoked keys into the database.
pub async fn copy_in(state: &Disk, transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let row = |(key, time)| Revocation {
        key: Some(hex::encode(key)),
        time: Some(time),
        ..Revocation::new(Revoked::Earlier)
    };
    add(transaction, &Vec::from_iter(state.all_revoked()?.into_iter().map(row))).await
}

/// The other way.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    let query = "SELECT key, NULL::bytea, time FROM revocations WHERE key IS NOT NULL
        UNION ALL SELECT NULL, pem, time FROM removed";
    let mut revoked = Vec::new();
    for row in transaction.query(query, &[]).await? {
        let (key, pem): (Option<String>, Option<&[u8]>) = (row.try_get(0)?, row.try_get(1)?);
        let key = key.or(pem.and_then(mark_of));
        let key = key.and_then(|key| <KeyMark as hex::FromHex>::from_hex(key).ok());
        revoked.extend(key.zip(row.try_get::<_, Option<Time>>(2)?));
    }
    Ok(state.note_revoked(revoked)?)
}
