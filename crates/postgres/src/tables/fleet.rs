//! The one row that all nodes agree on: the master key, the seeds of the secrets, and the counts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use deadpool_postgres::{GenericClient, Transaction};
use saltgate_core::audit::{Actor, Audit, AuditEvent};
use saltgate_core::rekey::ServedKeys;
use saltgate_core::state::StoreError;
use saltgate_proto::crypto::{MasterKey, PublicKey};

use super::revocations::{self, Revocation, Revoked};
use crate::audit::write_in;
use crate::connection::{Database, VERSION, in_transaction};

pub(crate) const COLUMNS: &str = "identity, master, session_seed, publish_seed, rotated_for,
    extract(epoch FROM clock_timestamp() - rotated_at)::float8, rotation_owed, last_change,
    accepted, pending, rejected, denied, (SELECT version FROM format),
    is_whole(), has_removed, policy, current_setting('transaction_read_only')::boolean,
    rekey_serial";

pub(crate) const REPLACED: &str = "it is no longer the database that this node joined";
const OTHER_MASTER: &str =
    "its nodes have another master key; copy master.pem and master.pub from one of them";

/// Random, and of no use without the private master key.
pub type Seed = [u8; 32];

/// The row, at one moment.
#[derive(Clone, Debug)]
pub struct Fleet {
    pub(crate) identity: String,
    pub(crate) master: Option<String>,
    /// For the session keys, and for the publish key. They come with the master key's pin.
    pub seeds: Option<(Seed, Seed)>,
    /// The cause of the last rotation.
    pub rotated_for: Option<String>,
    /// The time since then, by the database's clock.
    pub age: Duration,
    /// Whether a key has been revoked since then.
    pub rotation_owed: bool,
    pub(crate) last_change: i64,
    /// Whether accepted keys were deleted by hand, and no node has acted on that yet.
    pub has_removed: bool,
    /// The admission policy, as JSON, once a node has recorded one.
    pub policy: Option<String>,
    pub(crate) rekey_serial: u64,
    /// In the order of `Folder::ALL`.
    pub counts: [usize; 4],
}

impl Fleet {
    pub(crate) fn read(row: &tokio_postgres::Row) -> anyhow::Result<Self> {
        let seed = |column| {
            anyhow::Ok(row.try_get::<_, Option<&[u8]>>(column)?.map(Seed::try_from).transpose()?)
        };
        let count = |column| anyhow::Ok(row.try_get::<_, i64>(column)?.try_into().unwrap_or(0));
        // A node that goes on past a migration might misread what it is told.
        let version = usize::try_from(row.try_get::<_, i32>(12)?)?;
        ensure!(version == VERSION, "its schema is now version {version}; use a newer saltgate");
        ensure!(
            row.try_get::<_, bool>(13)?,
            "its table of keys lacks an index or a trigger; is a restore unfinished?"
        );
        // After a switchover, another host has the revocations.
        ensure!(!row.try_get::<_, bool>(16)?, "it has become read-only, so it is not the primary");
        Ok(Self {
            has_removed: row.try_get(14)?,
            policy: row.try_get(15)?,
            rekey_serial: row.try_get::<_, i64>(17)?.try_into()?,
            identity: row.try_get(0)?,
            master: row.try_get(1)?,
            seeds: seed(2)?.zip(seed(3)?),
            rotated_for: row.try_get(4)?,
            // If that clock was set back, a rotation must not wait for it to catch up.
            age: Duration::try_from_secs_f64(row.try_get(5)?).unwrap_or(Duration::MAX),
            rotation_owed: row.try_get(6)?,
            last_change: row.try_get(7)?,
            counts: [count(8)?, count(9)?, count(10)?, count(11)?],
        })
    }

    /// The master key that the nodes derive their secrets from, if it is among those `served`.
    pub(crate) fn secrets_key(&self, served: &ServedKeys) -> Option<Arc<MasterKey>> {
        served.all().find(|it| Some(master_pin(it.key.public())) == self.master).cloned()
    }

    pub(crate) async fn fetch(client: &impl GenericClient, lock: &str) -> anyhow::Result<Self> {
        let query = client.prepare_cached(&format!("SELECT {COLUMNS} FROM fleet {lock}")).await?;
        Self::read(&client.query_one(&query, &[]).await?)
    }
}

/// Takes the lock that all who change keys or tokens hold, so that a token admits nobody after it
/// is revoked. To change keys, use [`revocations::take_turn`].
pub(crate) async fn lock(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    Ok(transaction.batch_execute("SELECT FROM fleet FOR UPDATE").await?)
}

/// Stands for a master key, however its file is spelled.
pub fn master_pin(master: &PublicKey) -> String {
    hex::encode(master.digest())
}

/// The [`master_pin`] of the first node, if one has joined.
pub fn pinned_master(database: &Database) -> Result<Option<String>, StoreError> {
    database.run(async |client| {
        Ok(client.query_one("SELECT master FROM fleet", &[]).await?.try_get(0)?)
    })
}

/// Fails if the database is tied to another master key.
pub fn check_master(database: &Database, master: &PublicKey) -> Result<(), StoreError> {
    match pinned_master(database)? {
        Some(pin) if pin != master_pin(master) => Err(database.error(anyhow!(OTHER_MASTER))),
        _ => Ok(()),
    }
}

/// Ties the database to `master`, and makes the first seeds. It is an error if it has another.
pub async fn pin_master(transaction: &Transaction<'_>, master: &PublicKey) -> anyhow::Result<()> {
    let pin = master_pin(master);
    let first = "UPDATE fleet SET master = $1, session_seed = $2, publish_seed = $3,
        rotated_at = clock_timestamp(), rotation_owed = false WHERE master IS NULL";
    transaction.execute(first, &[&pin, &new_seed()?, &new_seed()?]).await?;
    ensure!(Fleet::fetch(transaction, "").await?.master == Some(pin), OTHER_MASTER);
    Ok(())
}

/// Ties the database to `kept`, with new seeds, since a thief of the `retired` key may know those.
pub(crate) async fn retire_master(
    transaction: &Transaction<'_>,
    retired: &PublicKey,
    kept: &PublicKey,
) -> anyhow::Result<()> {
    let (retired, kept) = (master_pin(retired), master_pin(kept));
    let renew = "UPDATE fleet SET master = $2, session_seed = $3, publish_seed = $4,
        rotated_for = 'request', rotation_owed = false, rotated_at = clock_timestamp()
        WHERE master IN ($1, $2)";
    transaction.execute(renew, &[&retired, &kept, &new_seed()?, &new_seed()?]).await?;
    let list = "UPDATE masters SET master_key = $2 WHERE master_key = $1";
    Ok(transaction.execute(list, &[&retired, &kept]).await.map(drop)?)
}

/// For keys that arrive from elsewhere: whoever was revoked there may know this database's key.
pub async fn renew_publish_seed(transaction: &Transaction<'_>) -> anyhow::Result<()> {
    let renew = "UPDATE fleet SET publish_seed = $1, rotated_at = clock_timestamp()";
    Ok(transaction.execute(renew, &[&new_seed()?]).await.map(drop)?)
}

/// Replaces the publish key, unless it is `only` for a seed that another node has replaced.
pub fn rotate(
    database: &Database,
    audit: &Audit,
    only: Option<Seed>,
    cause: &str,
    actor: &Actor,
) -> Result<(), StoreError> {
    let update = "UPDATE fleet SET publish_seed = $1, rotated_for = $2, rotation_owed = false,
        rotated_at = clock_timestamp() WHERE publish_seed = coalesce($3, publish_seed)";
    let only = only.map(Vec::from);
    database.run(in_transaction(async |transaction| {
        if transaction.execute(update, &[&new_seed()?, &cause, &only]).await? > 0 {
            let event = AuditEvent::Rotation { cause: cause.into() };
            write_in(audit, transaction, [(actor, event)]).await?;
            transaction.batch_execute("NOTIFY saltgate").await?;
        }
        Ok(())
    }))
}

/// Makes `policy` the fleet's. Only an `operator` replaces one.
pub fn set_policy(
    database: &Database,
    audit: &Audit,
    policy: &str,
    operator: Option<&Actor>,
) -> Result<(), StoreError> {
    let update = "UPDATE fleet SET policy = $1 WHERE policy IS NULL OR ($2 AND policy <> $1)";
    database.run(in_transaction(async |transaction| {
        if transaction.execute(update, &[&policy, &operator.is_some()]).await? > 0 {
            let row = operator.map(|_| Revocation::new(Revoked::Policy { policy: policy.into() }));
            revocations::add(transaction, row.as_slice()).await?;
            let line = operator.map(|actor| (actor, AuditEvent::Policy { policy: policy.into() }));
            write_in(audit, transaction, line).await?;
            transaction.batch_execute("NOTIFY saltgate").await?;
        }
        Ok(())
    }))
}

fn new_seed() -> anyhow::Result<Vec<u8>> {
    Ok(saltgate_core::secrets::random::<{ size_of::<Seed>() }>()?.to_vec())
}
