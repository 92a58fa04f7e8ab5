//! What `saltgate fsck` and `saltgate doctor` ask of the database, and what a repair changes in it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use saltgate_core::audit::{Actor, Audit, AuditEvent};
use saltgate_core::state::{Placeholder, StoreError};
use saltgate_proto::crypto::PublicKey;

use crate::audit::write_in;
use crate::connection::{Database, each_result, in_transaction};
use crate::tables::fleet::{master_pin, pinned_master};

const COUNTS: &str = "SELECT count(*) FILTER (WHERE state = 'accepted'),
    count(*) FILTER (WHERE state = 'pending'), count(*) FILTER (WHERE state = 'rejected'),
    count(*) FILTER (WHERE state = 'denied') FROM keys";

const FACTS: &str = "SELECT
    (SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()) AS tls,
    inet_client_addr() AS client,
    master IS NOT NULL AS is_pinned,
    current_setting('fsync')::boolean AS fsync,
    current_setting('synchronous_commit') <> 'off' AS waits_for_disk,
    current_setting('synchronous_standby_names') = '' AND EXISTS (TABLE pg_stat_replication) AS standby_lags,
    (SELECT count(DISTINCT node) FROM serving) AS nodes,
    (SELECT count(DISTINCT node) FROM serving WHERE node NOT IN (SELECT node FROM recorders)) AS unrecorded,
    least(
        current_setting('max_connections')::integer
            - current_setting('superuser_reserved_connections')::integer
            - (SELECT count(*) FROM pg_stat_activity WHERE usename IS NOT NULL AND datname IS NOT NULL
                AND (usename, datname) <> (current_user, current_database())),
        (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = current_user),
        (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database())
    ) AS room,
    clock_timestamp() AS clock
    FROM fleet";

/// How the server is set up, and how it is used.
pub struct ServerFacts {
    pub tls: bool,
    /// This host as the server sees it, unless they share a socket file.
    pub client: Option<IpAddr>,
    /// Whether it is tied to a master key.
    pub is_pinned: bool,
    pub fsync: bool,
    pub waits_for_disk: bool,
    /// Whether there is a standby, and commits wait for none.
    pub standby_lags: bool,
    /// How many nodes serve, and how many of those keep no history.
    pub nodes: i64,
    pub unrecorded: i64,
    /// How many connections saltgate's user may have.
    pub room: i64,
    /// This host's clock before the query, the server's during it, and this host's after it.
    pub clocks: [SystemTime; 3],
}

/// Names one version of a row of the table of keys, which may be damaged in any way.
pub struct KeyRow {
    pub id: String,
    pub state: String,
    version: i64,
}

impl Database {
    pub fn server_facts(&self) -> Result<ServerFacts, StoreError> {
        self.run(async |client| {
            let (asked, row) = (SystemTime::now(), client.query_one(FACTS, &[]).await?);
            Ok(ServerFacts {
                tls: row.try_get("tls")?,
                client: row.try_get("client")?,
                is_pinned: row.try_get("is_pinned")?,
                fsync: row.try_get("fsync")?,
                waits_for_disk: row.try_get("waits_for_disk")?,
                standby_lags: row.try_get("standby_lags")?,
                nodes: row.try_get("nodes")?,
                unrecorded: row.try_get("unrecorded")?,
                room: row.try_get("room")?,
                clocks: [asked, row.try_get("clock")?, SystemTime::now()],
            })
        })
    }

    /// Whether `master` is the key of its nodes. `None` if it is tied to no key yet.
    pub fn is_pinned_to(&self, master: &PublicKey) -> Result<Option<bool>, StoreError> {
        Ok(pinned_master(self)?.map(|pin| pin == master_pin(master)))
    }

    /// Whether the table of keys has all its indexes, and its triggers are on.
    pub fn has_triggers(&self) -> Result<bool, StoreError> {
        self.run(async |client| Ok(client.query_one("SELECT is_whole()", &[]).await?.try_get(0)?))
    }

    /// Says whether the stored counts of keys were right. With `repair`, wrong ones are corrected.
    pub fn check_counts(&self, repair: bool) -> Result<bool, StoreError> {
        let names = "(accepted, pending, rejected, denied)";
        self.run_slow(async |client| {
            let compare = format!("SELECT {names} = ({COUNTS}) FROM fleet");
            let agree: bool = client.query_one(&compare, &[]).await?.try_get(0)?;
            if !agree && repair {
                let mend =
                    format!("SELECT FROM fleet FOR UPDATE; UPDATE fleet SET {names} = ({COUNTS})");
                client.batch_execute(&mend).await?;
            }
            Ok(agree)
        })
    }

    /// Calls `visit` with every row of the table of keys and its text, whatever they hold.
    pub fn each_key_row(&self, mut visit: impl FnMut(KeyRow, &[u8])) -> Result<(), StoreError> {
        self.run_slow(in_transaction(async |transaction| {
            let all = "SELECT id, state, version, pem FROM keys ORDER BY id, state";
            each_result(transaction, all, &[], |row| {
                let (id, state, version) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
                visit(KeyRow { id, state, version }, row.try_get(3)?);
                Ok(())
            })
            .await
        }))
    }

    /// Moves a row to the quarantine, and says where it is now. With `reserve`, a placeholder takes
    /// its place in the same transaction, so at no moment is the id free.
    pub fn quarantine(
        &self,
        KeyRow { id, state, version }: &KeyRow,
        reserve: bool,
        (audit, actor): (&Audit, &Actor),
        event: impl FnOnce(&Path) -> AuditEvent,
    ) -> Result<PathBuf, StoreError> {
        let take = "WITH gone AS (DELETE FROM keys WHERE id = $1 AND version = $2 RETURNING *)
            INSERT INTO quarantine (id, state, pem) SELECT id, state, pem FROM gone RETURNING number";
        self.run(in_transaction(async |transaction| {
            let taken = transaction.query_opt(take, &[id, version]).await?;
            let number: i64 = taken.context("the row changed meanwhile")?.try_get(0)?;
            if reserve {
                let hold = "INSERT INTO keys (id, state, pem) VALUES ($1, $2, $3)";
                transaction.execute(hold, &[id, state, &Placeholder::Repair.text()]).await?;
            }
            let kept_at = PathBuf::from(format!("saltgate.quarantine/{number}"));
            write_in(audit, transaction, [(actor, event(&kept_at))]).await?;
            Ok(kept_at)
        }))
    }
}
