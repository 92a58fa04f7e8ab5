//! Questions to the history in a state folder.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Context;
use rusqlite::{Connection, Row};
use saltgate_core::history::{Attempt, History, Watch};
use saltgate_core::os::clock::Time;
use saltgate_core::state::Disk;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;

/// For more ids than this, one pass over the file is quicker than a search for each.
const MOST_SEARCHES: usize = 1000;
pub(super) const COLUMNS: &str =
    "id, address, outcome, fingerprint, first, last, count, transport, version, reason";

/// An open history file. Without a file, the history is empty.
#[derive(Default)]
pub struct HistoryFile(pub(super) Option<Connection>);

impl History for HistoryFile {
    fn each_of(&self, ids: &[&MinionId], visit: &mut dyn FnMut(&[Attempt])) -> anyhow::Result<()> {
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

    fn ids_with(&self, outcomes: &[Outcome]) -> anyhow::Result<Vec<MinionId>> {
        let names = Vec::from_iter(outcomes.iter().map(|it| format!("'{}'", it.name()))).join(", ");
        self.ids(&format!("outcome IN ({names}) ORDER BY id"), [])
    }

    fn neighbours(&self, id: &str, reach: u32) -> anyhow::Result<Vec<MinionId>> {
        let earlier = self.ids("id < ?1 ORDER BY id DESC LIMIT ?2", (id, reach))?;
        Ok([earlier, self.ids("id >= ?1 ORDER BY id LIMIT ?2", (id, reach))?].concat())
    }

    fn last_sightings(&self) -> anyhow::Result<BTreeMap<String, Time>> {
        let query = "SELECT id, max(last) FROM sightings GROUP BY id";
        self.collect(query, [], |row| Ok(Some((row.get(0)?, row.get(1)?))))
    }

    fn watch(&self) -> anyhow::Result<Watch> {
        let query = "SELECT start, end FROM watches ORDER BY start";
        self.collect(query, [], |row| Ok(Some((row.get(0)?, row.get(1)?)))).map(Watch)
    }
}

impl HistoryFile {
    /// The history in a state folder. It is empty if no daemon has written one.
    pub fn open(state: &Disk) -> anyhow::Result<Self> {
        super::open_existing(state).map(Self)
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

    /// A row of which `read` makes nothing is left out.
    fn collect<T, C: Default + Extend<T>>(
        &self,
        query: &str,
        values: impl rusqlite::Params,
        read: impl Fn(&Row<'_>) -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<C> {
        let mut found = C::default();
        self.each_row(query, values, |row| read(row).map(|item| found.extend(item)))?;
        Ok(found)
    }

    fn ids(&self, condition: &str, values: impl rusqlite::Params) -> anyhow::Result<Vec<MinionId>> {
        let query = format!("SELECT DISTINCT id FROM sightings WHERE {condition}");
        self.collect(&query, values, |row| Ok(MinionId::stored(row.get_ref(0)?.as_bytes()?).ok()))
    }

    fn search(&self, id: &MinionId) -> anyhow::Result<Vec<Attempt>> {
        let query = format!("SELECT {COLUMNS} FROM sightings WHERE id = ?1");
        let mut found: Vec<_> =
            self.collect(&query, [id.as_str()], |row| attempt(row).map(Some))?;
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
            attempt(row).map(|read| found.push(read))
        })?;
        finish(&id, &mut found);
        Ok(())
    }
}

/// From a row of `COLUMNS`.
pub(super) fn attempt(row: &Row<'_>) -> anyhow::Result<Attempt> {
    Ok(Attempt {
        address: row.get_ref(1)?.as_str()?.parse()?,
        outcome: row.get(2)?,
        fingerprint: <[u8; 32]>::try_from(row.get_ref(3)?.as_blob()?).ok().map(Into::into),
        first: row.get(4)?,
        last: row.get(5)?,
        count: row.get(6)?,
        master: None,
        transport: row.get(7)?,
        version: row.get(8)?,
        reason: row.get(9)?,
    })
}
