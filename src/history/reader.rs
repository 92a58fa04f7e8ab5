//! Questions to the history. A daemon may be writing it meanwhile.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Context;
use rusqlite::{Connection, Row};
use saltgate_core::audit::Audit;
use saltgate_core::os::clock::Time;
use saltgate_core::state::Disk;
use saltgate_core::telemetry::sightings::is_admitted;
use saltgate_postgres::{Database, InDatabase};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;

use super::database;
use super::postgres::reader as shared;
use super::watch::Watch;

/// For more ids than this, one pass over the file is quicker than a search for each.
const MOST_SEARCHES: usize = 1000;
pub(super) const COLUMNS: &str =
    "id, address, outcome, fingerprint, first, last, count, transport, version, reason";

/// An id's requests from one address, with one key and one outcome.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub address: IpAddr,
    pub outcome: String,
    pub fingerprint: Option<Fingerprint>,
    pub first: Time,
    pub last: Time,
    pub count: i64,
    pub transport: String,
    pub version: Option<u8>,
    pub reason: Option<String>,
}

impl Attempt {
    pub(super) fn read(row: &Row<'_>) -> anyhow::Result<Self> {
        Ok(Self {
            address: row.get_ref(1)?.as_str()?.parse()?,
            outcome: row.get(2)?,
            fingerprint: <[u8; 32]>::try_from(row.get_ref(3)?.as_blob()?).ok().map(Into::into),
            first: row.get(4)?,
            last: row.get(5)?,
            count: row.get(6)?,
            transport: row.get(7)?,
            version: row.get(8)?,
            reason: row.get(9)?,
        })
    }

    /// Whether it ended in `outcome`.
    pub fn was(&self, outcome: Outcome) -> bool {
        self.outcome == outcome.name()
    }

    /// Whether it took an accepted key.
    pub fn is_admitted(&self) -> bool {
        is_admitted(&self.outcome)
    }
}

/// An open history. The default is an empty one.
#[derive(Default)]
pub struct History {
    file: Option<Connection>,
    shared: Option<Arc<Database>>,
}

impl History {
    /// The history that goes with an audit log, wherever that is.
    pub fn beside(audit: &Audit) -> anyhow::Result<Self> {
        match audit.database() {
            Some(database) => Ok(Self { file: None, shared: Some(Arc::clone(database)) }),
            None => Self::open(audit.disk()),
        }
    }

    /// The history in a state folder. It is empty if no daemon has written one.
    pub(super) fn open(state: &Disk) -> anyhow::Result<Self> {
        Ok(database::open_existing(state)?.map(Self::over).unwrap_or_default())
    }

    pub(super) fn over(file: Connection) -> Self {
        Self { file: Some(file), shared: None }
    }

    /// Waits until it holds every sign-in so far. `flush` has this host's daemon write its own.
    pub fn catch_up(audit: &Audit, flush: fn(&Disk) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if let Some(database) = audit.database() {
            // That only shortens the wait. The database tells whether it worked.
            return shared::wait_for_nodes(database, || drop(flush(audit.disk())))
                .context("the history is not up to date");
        }
        flush(audit.disk()).context("the daemon's history is not up to date")
    }

    fn each_row(
        &self,
        query: &str,
        values: impl rusqlite::Params,
        mut visit: impl FnMut(&Row<'_>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(database) = &self.file else { return Ok(()) };
        let read = || {
            let mut statement = database.prepare_cached(query)?;
            let mut rows = statement.query(values)?;
            while let Some(row) = rows.next()? {
                visit(row)?;
            }
            anyhow::Ok(())
        };
        read().context("cannot read the history; if it is damaged, delete it to start afresh")
    }

    /// One id's attempts, the latest first.
    pub fn attempts(&self, id: &MinionId) -> anyhow::Result<Vec<Attempt>> {
        let mut found = Vec::new();
        self.each_of(&[id], |attempts| found = attempts.into())?;
        Ok(found)
    }

    /// Calls `visit` for each of `ids`, which are in order, with its attempts, the latest first.
    pub fn each_of(
        &self,
        ids: &[&MinionId],
        mut visit: impl FnMut(&[Attempt]),
    ) -> anyhow::Result<()> {
        if let Some(database) = &self.shared {
            return shared::each_of(database, ids, visit);
        }
        if ids.len() <= MOST_SEARCHES {
            return ids.iter().try_for_each(|id| self.search(id).map(|found| visit(&found)));
        }
        let mut ids = ids.iter().map(|id| id.as_str()).peekable();
        self.each_id(|seen, attempts| {
            while let Some(id) = ids.next_if(|&id| id <= seen) {
                visit(if id == seen { attempts } else { &[] });
            }
        })?;
        ids.for_each(|_| visit(&[]));
        Ok(())
    }

    fn search(&self, id: &MinionId) -> anyhow::Result<Vec<Attempt>> {
        let (query, mut found) =
            (format!("SELECT {COLUMNS} FROM sightings WHERE id = ?1"), Vec::new());
        self.each_row(&query, [id.as_str()], |row| {
            Attempt::read(row).map(|read| found.push(read))
        })?;
        found.sort_by_key(|attempt| Reverse(attempt.last));
        Ok(found)
    }

    /// Calls `visit` with each id in the file, in order, and its attempts, the latest first.
    pub(super) fn each_id(&self, mut visit: impl FnMut(&str, &[Attempt])) -> anyhow::Result<()> {
        let (mut id, mut found) = (String::new(), Vec::<Attempt>::new());
        let mut finish = |id: &str, found: &mut Vec<Attempt>| {
            found.sort_by_key(|attempt| Reverse(attempt.last));
            if !found.is_empty() {
                visit(id, found);
            }
            found.clear();
        };
        self.each_row(&format!("SELECT {COLUMNS} FROM sightings ORDER BY id"), [], |row| {
            let next = row.get_ref(0)?.as_str()?;
            if next != id {
                finish(&id, &mut found);
                next.clone_into(&mut id);
            }
            Attempt::read(row).map(|read| found.push(read))
        })?;
        finish(&id, &mut found);
        Ok(())
    }

    /// The ids, in order, that have an attempt with one of these outcomes.
    pub(super) fn ids_with(&self, outcomes: &[Outcome]) -> anyhow::Result<Vec<MinionId>> {
        let names = Vec::from_iter(outcomes.iter().map(|it| format!("'{}'", it.name()))).join(", ");
        let query =
            format!("SELECT DISTINCT id FROM sightings WHERE outcome IN ({names}) ORDER BY id");
        let mut found = Vec::new();
        if let Some(database) = &self.shared {
            for row in database.run(async |client| Ok(client.query_typed(&query, &[]).await?))? {
                found.extend(MinionId::stored(row.try_get::<_, &str>(0)?.as_bytes()));
            }
        }
        self.each_row(&query, [], |row| {
            found.extend(MinionId::stored(row.get_ref(0)?.as_bytes()?));
            Ok(())
        })?;
        Ok(found)
    }

    /// The latest attempt of every id.
    pub(super) fn last_sightings(&self) -> anyhow::Result<BTreeMap<String, Time>> {
        if let Some(database) = &self.shared {
            return shared::last_sightings(database);
        }
        let mut found = BTreeMap::new();
        self.each_row("SELECT id, max(last) FROM sightings GROUP BY id", [], |row| {
            found.insert(row.get(0)?, row.get(1)?);
            Ok(())
        })?;
        Ok(found)
    }

    /// The nodes' database, if the history is there.
    pub(super) fn database(&self) -> Option<&Database> {
        self.shared.as_deref()
    }

    /// Up to `reach` ids on either side of `id`, in their order.
    pub fn neighbours(&self, id: &str, reach: u32) -> anyhow::Result<Vec<MinionId>> {
        if let Some(database) = &self.shared {
            return shared::neighbours(database, id, reach);
        }
        let mut found = Vec::new();
        for side in ["< ?1 ORDER BY id DESC", ">= ?1 ORDER BY id"] {
            let query = format!("SELECT DISTINCT id FROM sightings WHERE id {side} LIMIT ?2");
            self.each_row(&query, (id, reach), |row| {
                found.extend(MinionId::stored(row.get_ref(0)?.as_bytes()?));
                Ok(())
            })?;
        }
        Ok(found)
    }

    /// When saltgate has been watching.
    pub fn watch(&self) -> anyhow::Result<Watch> {
        if let Some(database) = &self.shared {
            return Ok(database.run(async |client| shared::watch(client).await)?);
        }
        let mut watch = Watch::default();
        self.each_row("SELECT start, end FROM watches ORDER BY start", [], |row| {
            watch.0.push((row.get(0)?, row.get(1)?));
            Ok(())
        })?;
        Ok(watch)
    }
}
