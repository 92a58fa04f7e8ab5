//! Questions to the history. A daemon may be writing it meanwhile.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Context;
use rusqlite::{Connection, Row};

use super::database;
use crate::crypto::Fingerprint;
use crate::id::MinionId;
use crate::outcome::Outcome;
use crate::sightings::{Time, is_admitted};
use crate::store::Disk;

const COLUMNS: &str =
    "id, address, outcome, fingerprint, first, last, count, transport, version, reason";

/// An id's requests from one address, with one key and one outcome.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "as in `Sighting` and `Tally`")]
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
    fn read(row: &Row<'_>) -> anyhow::Result<Self> {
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

/// The stretches of time in which every minion that got in was recorded, in order.
#[derive(Default)]
pub struct Watch(Vec<(Time, Time)>);

impl Watch {
    /// How much of the time since `moment` was watched.
    pub fn since(&self, moment: Time) -> Duration {
        let later = &self.0[self.0.partition_point(|&(_, end)| end <= moment)..];
        let length = |&(start, end): &(Time, Time)| end.saturating_sub(start.max(moment)).max(0);
        Duration::from_micros(later.iter().map(length).fold(0, Time::saturating_add).unsigned_abs())
    }

    /// When watching began.
    pub fn start(&self) -> Option<Time> {
        self.0.first().map(|&(start, _)| start)
    }
}

/// An open history. The default is an empty one.
#[derive(Default)]
pub struct History(Option<Connection>);

impl History {
    /// The history in a state folder. It is empty if no daemon has written one.
    pub fn open(state: &Disk) -> anyhow::Result<Self> {
        database::open_existing(state).map(Self)
    }

    pub(super) fn over(database: Connection) -> Self {
        Self(Some(database))
    }

    fn each_row(
        &self,
        query: &str,
        values: impl rusqlite::Params,
        mut visit: impl FnMut(&Row<'_>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Some(database) = &self.0 else { return Ok(()) };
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
        let (query, mut found) =
            (format!("SELECT {COLUMNS} FROM sightings WHERE id = ?1"), Vec::new());
        self.each_row(&query, [id.as_str()], |row| {
            Attempt::read(row).map(|read| found.push(read))
        })?;
        found.sort_by_key(|attempt| Reverse(attempt.last));
        Ok(found)
    }

    /// Calls `visit` with each id, in order, and its attempts, the latest first.
    pub fn each_id(&self, mut visit: impl FnMut(&str, &[Attempt])) -> anyhow::Result<()> {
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

    /// Up to `reach` ids on either side of `id`, in their order.
    pub fn neighbours(&self, id: &str, reach: u32) -> anyhow::Result<Vec<MinionId>> {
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
        let mut watch = Watch::default();
        self.each_row("SELECT start, end FROM watches ORDER BY start", [], |row| {
            watch.0.push((row.get(0)?, row.get(1)?));
            Ok(())
        })?;
        Ok(watch)
    }
}
