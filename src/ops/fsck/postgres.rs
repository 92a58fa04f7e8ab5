//! The check of a database. A finding's path is a table's name, and then what names the row.

use std::path::{Path, PathBuf};

use anyhow::Context;
use saltgate_core::secrets::master_files::MASTER;
use saltgate_core::state::{Folder, Placeholder, UNFINISHED_IMPORT};
use saltgate_postgres::Database;
use saltgate_postgres::audit::WriteIn;
use saltgate_postgres::keys::UNFINISHED_MOVE_IN;
use saltgate_postgres::tables::fleet::{master_pin, pinned_master};
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use super::{Check, Verdict};

const KEYS: &str = "saltgate.keys";
const FLEET: &str = "saltgate.fleet";
const TOKENS: &str = "saltgate.tokens";
/// How many rows are in memory at once.
const PAGE: i32 = 4096;
const COUNTS: &str = "SELECT count(*) FILTER (WHERE state = 'accepted'),
    count(*) FILTER (WHERE state = 'pending'), count(*) FILTER (WHERE state = 'rejected'),
    count(*) FILTER (WHERE state = 'denied') FROM keys";

/// A row of `keys` that cannot be used.
struct Damage {
    id: String,
    state: String,
    version: i64,
    cause: String,
    /// The id to hold, if a minion could claim it once the row is gone.
    reserve: Option<MinionId>,
}

impl Check<'_> {
    /// `master` is this host's key, if it has one.
    pub(super) fn database(&mut self, database: &Database, master: Option<&PublicKey>) {
        // The counts come first: a repair of a row would carry their error along.
        let results = [
            (KEYS, self.triggers(database)),
            (FLEET, self.counts(database)),
            (KEYS, self.rows(database)),
            (FLEET, self.pin(database, master)),
            (TOKENS, self.tokens(Path::new(TOKENS))),
        ];
        for (table, result) in results {
            if let Err(error) = result {
                let remedy = "see the database's log, and run fsck again";
                self.manual(Path::new(table), format!("cannot be checked: {error:#}"), remedy);
            }
        }
    }

    fn triggers(&mut self, database: &Database) -> anyhow::Result<()> {
        let query = "SELECT is_whole()";
        if !database
            .run(async |client| Ok(client.query_one(query, &[]).await?.try_get::<_, bool>(0)?))?
        {
            self.manual(
                Path::new(KEYS),
                "a trigger is off or missing, or an index is, so no node serves",
                "`ALTER TABLE saltgate.keys ENABLE TRIGGER USER`, or restore a whole dump",
            );
        }
        Ok(())
    }

    fn counts(&mut self, database: &Database) -> anyhow::Result<()> {
        let (names, repair) = ("(accepted, pending, rejected, denied)", self.quarantine.is_some());
        let agree = database.run_slow(async |client| {
            let compare = format!("SELECT {names} = ({COUNTS}) FROM fleet");
            let agree: bool = client.query_one(&compare, &[]).await?.try_get(0)?;
            if !agree && repair {
                let mend =
                    format!("SELECT FROM fleet FOR UPDATE; UPDATE fleet SET {names} = ({COUNTS})");
                client.batch_execute(&mend).await?;
            }
            Ok(agree)
        })?;
        let (path, what) = (Path::new(FLEET), "its counts of keys, on which the caps rest,");
        match (agree, repair) {
            (true, _) => {}
            (false, true) => self.add(path, format!("{what} are right again"), Verdict::Harmless),
            (false, false) => {
                self.manual(
                    path,
                    format!("{what} are wrong"),
                    "`saltgate fsck --repair` counts again",
                );
            }
        }
        Ok(())
    }

    fn rows(&mut self, database: &Database) -> anyhow::Result<()> {
        let mut damaged = Vec::new();
        database.run_slow(async |client| {
            let transaction = client.transaction().await?;
            let all = "SELECT id, state, pem, version FROM keys ORDER BY id, state";
            let cursor = transaction.bind(all, &[]).await?;
            loop {
                let page = transaction.query_portal(&cursor, PAGE).await?;
                if page.is_empty() {
                    return Ok(transaction.commit().await?);
                }
                for row in &page {
                    damaged.extend(self.row(row)?);
                }
            }
        })?;
        for damage in damaged {
            let path = PathBuf::from(format!("{KEYS}/{}/{}", damage.state, damage.id));
            let moved = self.quarantine.is_some().then(|| self.move_row(database, &path, &damage));
            self.report.reserved.extend(damage.reserve.filter(|_| matches!(moved, Some(Ok(_)))));
            self.add(&path, damage.cause, Verdict::of_repair(moved));
        }
        if database.document(UNFINISHED_IMPORT)?.is_some() {
            let what = "an import was cut short, and no node will start";
            self.manual(Path::new(KEYS), what, "run `saltgate import` again");
        }
        if database.document(UNFINISHED_MOVE_IN)?.is_some() {
            let what = "a move into the database was cut short, and no node will start";
            self.manual(Path::new(KEYS), what, "run `saltgate store move-in` again");
        }
        Ok(())
    }

    fn row(&mut self, row: &tokio_postgres::Row) -> anyhow::Result<Option<Damage>> {
        let (name, state, text): (&str, &str, &[u8]) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        let (cause, reserve) = match (MinionId::stored(name.as_bytes()), PublicKey::from_pem(text))
        {
            (Err(error), _) => (format!("an impossible name: {error}"), None),
            (Ok(_), Ok(_)) => {
                self.report.keys += 1;
                return Ok(None);
            }
            (Ok(id), _) if Placeholder::of(text).is_some() => {
                self.report.reserved.push(id);
                return Ok(None);
            }
            (Ok(id), Err(error)) => {
                (error.to_string(), (state != Folder::Denied.name()).then_some(id))
            }
        };
        let version = row.try_get(3)?;
        Ok(Some(Damage { id: name.into(), state: state.into(), version, cause, reserve }))
    }

    /// With its placeholder and its audit line, in one transaction: at no moment is the id free.
    fn move_row(
        &self,
        database: &Database,
        path: &Path,
        damage: &Damage,
    ) -> anyhow::Result<PathBuf> {
        let Damage { id, state, version, cause, reserve } = damage;
        let audit = self.store.audit().context("there is no audit log")?;
        let take = "WITH gone AS (DELETE FROM keys WHERE id = $1 AND version = $2 RETURNING *)
            INSERT INTO quarantine (id, state, pem) SELECT id, state, pem FROM gone RETURNING number";
        Ok(database.run(async |client| {
            let transaction = client.transaction().await?;
            let taken = transaction.query_opt(take, &[id, version]).await?;
            let number: i64 = taken.context("the row changed meanwhile")?.try_get(0)?;
            if reserve.is_some() {
                let hold = "INSERT INTO keys (id, state, pem) VALUES ($1, $2, $3)";
                transaction.execute(hold, &[id, state, &Placeholder::Repair.text()]).await?;
            }
            let kept_at = PathBuf::from(format!("saltgate.quarantine/{number}"));
            let event = super::repair_event(path, cause, &kept_at);
            audit.write_in(&transaction, [(&self.user, event)]).await?;
            transaction.commit().await?;
            Ok(kept_at)
        })?)
    }

    fn pin(&mut self, database: &Database, master: Option<&PublicKey>) -> anyhow::Result<()> {
        match (pinned_master(database)?, master) {
            (Some(pin), Some(master)) if pin != master_pin(master) => self.manual(
                Path::new(MASTER.private),
                "not the master key of the database's nodes, so this one will not start",
                "copy master.pem and master.pub from one of them",
            ),
            (None, _) if self.store.disk().joined()?.is_some() => self.manual(
                Path::new(FLEET),
                "no master key is pinned, though this folder has joined",
                "run `saltgate store move-in` again",
            ),
            _ => {}
        }
        Ok(())
    }
}
