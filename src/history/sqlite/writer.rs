//! Puts batches in the file, and keeps it within its bounds.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use saltgate_core::history::bounds::{MOST_ROWS, MOST_WATCHES, ROWS_PER_ID, after_eviction};
use saltgate_core::history::{HistoryWriter, Moment};
use saltgate_core::os::clock::{self, Time};
use saltgate_core::state::Disk;
use saltgate_core::telemetry::sightings::{Batch, Sighting, Tally, is_admitted};

use super::{DATABASE, INSERT, key_column, open_for_writing};

const HEARTBEAT: Duration = Duration::from_secs(60);
/// A reader that never finishes keeps SQLite from reusing its log.
const MAX_LOG_BYTES: i64 = 256 << 20;
/// Even an idle daemon writes well within this time, unless it is frozen.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);

/// Opens the file when it is needed, and starts a new one if it is deleted or damaged.
pub struct Writer {
    state: Arc<Disk>,
    file: Option<OpenFile>,
}

impl HistoryWriter for Writer {
    fn write(&mut self, batch: &Batch) -> anyhow::Result<()> {
        let written = match self.try_write(batch) {
            Err(error) if is_damage(&error) => {
                self.set_aside(&error).and_then(|()| self.try_write(batch))
            }
            result => result,
        };
        written.context(DATABASE)
    }

    fn heartbeat(&self) -> Duration {
        HEARTBEAT
    }
}

impl Writer {
    pub fn new(state: Arc<Disk>) -> Self {
        Self { state, file: None }
    }

    /// After an error the connection is closed, which rolls back, and ends the watch.
    fn try_write(&mut self, batch: &Batch) -> anyhow::Result<()> {
        let (state, now) = (&self.state, clock::now());
        let file = self.file.take().filter(|file| !file.is_orphaned(state));
        let mut file = file.map_or_else(|| OpenFile::open(state, MOST_ROWS), Ok)?;
        file.write(state, batch, now)?;
        self.file = Some(file);
        Ok(())
    }

    fn set_aside(&self, error: &anyhow::Error) -> anyhow::Result<()> {
        let kept_at = format!("{DATABASE}.damaged");
        tracing::error!(%error, kept_at, "the history is damaged, and starts afresh");
        self.state.rename_over(DATABASE, &kept_at)?;
        for side_file in ["wal", "shm"] {
            // They are usually gone, and SQLite disregards those of another database.
            let _ = self.state.remove(&format!("{DATABASE}-{side_file}"));
        }
        Ok(())
    }
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

struct OpenFile {
    database: Connection,
    inode: Option<u64>,
    most_rows: [u32; 2],
    /// Counted when first needed.
    rows: Option<[u32; 2]>,
    watch: Option<OpenWatch>,
}

/// The stretch of time, up to the last batch, in which no minion got in unrecorded.
#[derive(Clone, Copy)]
struct OpenWatch {
    start: Time,
    end: Moment,
}

impl OpenFile {
    fn open(state: &Disk, most_rows: [u32; 2]) -> anyhow::Result<Self> {
        let database = open_for_writing(state)?;
        let inode = state.stat(DATABASE)?.map(|file| file.inode);
        Ok(Self { database, inode, most_rows, rows: None, watch: None })
    }

    /// Whether the file was deleted or replaced since it was opened.
    fn is_orphaned(&self, state: &Disk) -> bool {
        state.stat(DATABASE).is_ok_and(|file| file.map(|file| file.inode) != self.inode)
    }

    /// Writes a batch that was taken at `now`, whole or not at all. Open anew after an error.
    fn write(&mut self, state: &Disk, batch: &Batch, now: Time) -> anyhow::Result<()> {
        if state.stat(&format!("{DATABASE}-wal"))?.is_some_and(|log| log.size > MAX_LOG_BYTES) {
            let checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)";
            let busy: bool = self.database.query_row(checkpoint, [], |row| row.get(0))?;
            ensure!(!busy, "another program has been reading it for too long");
        }
        // In order, so that each page is fetched once.
        let mut sightings = Vec::from_iter(&batch.sightings);
        sightings.sort_unstable_by_key(|(what, _)| &what.id);
        self.database.execute_batch("BEGIN IMMEDIATE")?;
        for (what, tally) in sightings {
            self.add(what, tally)?;
        }
        self.extend_watch(now, batch.has_gap())?;
        [false, true].into_iter().try_for_each(|admitted| self.evict(admitted))?;
        Ok(self.database.execute_batch("COMMIT")?)
    }

    fn add(&mut self, what: &Sighting, tally: &Tally) -> rusqlite::Result<()> {
        let Tally { first, last, count, transport, version, reason } = tally;
        let (id, address, outcome) = (what.id.as_str(), what.address.to_string(), what.outcome);
        let (key, admitted) = (key_column(what.fingerprint.as_ref()), is_admitted(outcome));
        let row = params![
            id, address, outcome, key, last, count, transport, version, reason, first, admitted
        ];
        let update = "UPDATE sightings
            SET last = ?5, count = count + ?6, transport = ?7, version = ?8, reason = ?9
            WHERE id = ?1 AND address = ?2 AND outcome = ?3 AND fingerprint = ?4";
        if self.database.prepare_cached(update)?.execute(&row[..9])? > 0 {
            return Ok(());
        }
        let mut rows = self.rows()?;
        self.database.prepare_cached(INSERT)?.execute(row)?;
        let rows_of_kind = &mut rows[usize::from(admitted)];
        *rows_of_kind = (*rows_of_kind + 1).saturating_sub(self.trim(id, admitted)?);
        self.rows = Some(rows);
        Ok(())
    }

    /// Drops an id's stalest row of one kind if it has too many, and says how many went.
    fn trim(&self, id: &str, admitted: bool) -> rusqlite::Result<u32> {
        let count = "SELECT count(*) FROM sightings WHERE id = ?1 AND admitted = ?2";
        let rows: u32 =
            self.database.prepare_cached(count)?.query_row((id, admitted), |row| row.get(0))?;
        if rows <= ROWS_PER_ID + 1 {
            return Ok(0);
        }
        let delete = "DELETE FROM sightings WHERE id = ?1 AND (address, outcome, fingerprint) = (
            SELECT address, outcome, fingerprint FROM (
                SELECT * FROM sightings WHERE id = ?1 AND admitted = ?2 ORDER BY first LIMIT -1 OFFSET 1
            ) ORDER BY last LIMIT 1)";
        self.database.prepare_cached(delete)?.execute((id, admitted)).map(|_| 1)
    }

    fn rows(&self) -> rusqlite::Result<[u32; 2]> {
        let count = "SELECT count(*) FILTER (WHERE NOT admitted), count(*) FILTER (WHERE admitted) FROM sightings";
        let count = || self.database.query_row(count, [], |row| Ok([row.get(0)?, row.get(1)?]));
        self.rows.map_or_else(count, Ok)
    }

    /// Drops the stalest rows of one kind, if there are too many of it.
    fn evict(&mut self, admitted: bool) -> rusqlite::Result<()> {
        let (kind, most) = (usize::from(admitted), self.most_rows[usize::from(admitted)]);
        let Some(rows) = self.rows.as_mut().filter(|it| it[kind] > most) else { return Ok(()) };
        let cutoff =
            "SELECT last FROM sightings WHERE admitted = ?1 ORDER BY last LIMIT 1 OFFSET ?2";
        let surplus = rows[kind] - after_eviction(most) - 1;
        let cutoff: Option<Time> =
            self.database.query_row(cutoff, (admitted, surplus), |row| row.get(0)).optional()?;
        let delete = "DELETE FROM sightings WHERE admitted = ?1 AND last <= ?2";
        let deleted = self.database.execute(delete, (admitted, cutoff))?;
        rows[kind] = rows[kind].saturating_sub(u32::try_from(deleted).unwrap_or(u32::MAX));
        if admitted {
            // Whoever got in before then may now look as if it never had.
            self.database.execute("DELETE FROM watches WHERE start <= ?1", [cutoff])?;
            self.watch = None;
        }
        Ok(())
    }

    fn extend_watch(&mut self, now: Time, has_gap: bool) -> rusqlite::Result<()> {
        let end = Moment::at(now);
        let unbroken = self.watch.filter(|it| !has_gap && it.end.leads_to(end, LONGEST_SILENCE));
        if unbroken.is_none() {
            // Cut off watches in the future, so that no time counts twice after the clock is set
            // back. Drop empty ones, or a long gap would add a row with each batch.
            self.database.execute("DELETE FROM watches WHERE start >= ?1 OR end = start", [now])?;
            self.database.execute("UPDATE watches SET end = ?1 WHERE end > ?1", [now])?;
            self.database.execute(
                "DELETE FROM watches WHERE start <= (SELECT start FROM watches ORDER BY start DESC LIMIT 1 OFFSET ?1)",
                [MOST_WATCHES - 1],
            )?;
        }
        let start = unbroken.map_or(now, |watch| watch.start);
        let replace = "REPLACE INTO watches VALUES (?1, ?2)";
        self.database.prepare_cached(replace)?.execute([start, now])?;
        self.watch = Some(OpenWatch { start, end });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use saltgate_core::history::History;
    use saltgate_proto::id::MinionId;

    use super::super::HistoryFile;
    use super::*;

    const SECOND: Time = 1_000_000;

    fn id(name: &str) -> MinionId {
        MinionId::stored(name.as_bytes()).unwrap()
    }

    fn batch(name: &str, host: u8, outcome: &'static str, time: Time) -> Batch {
        let what =
            Sighting { id: id(name), address: [10, 0, 0, host].into(), outcome, fingerprint: None };
        let tally = Tally {
            first: time,
            last: time,
            count: 1,
            transport: "tcp",
            version: None,
            reason: None,
        };
        let mut batch = Batch::default();
        batch.sightings.insert(what, tally);
        batch
    }

    fn rig() -> (tempfile::TempDir, Disk, OpenFile, HistoryFile) {
        let folder = tempfile::tempdir().unwrap();
        let state = Disk::create_state(folder.path(), None).unwrap();
        let writer = OpenFile::open(&state, [20, 20]).unwrap();
        let history = HistoryFile::open(&state).unwrap();
        (folder, state, writer, history)
    }

    #[test]
    fn made_up_ids_and_addresses_push_out_only_their_own_kind() {
        let (_folder, state, mut writer, history) = rig();
        writer.write(&state, &batch("web1", 1, "accepted", 0), 0).unwrap();
        for host in 1..50 {
            writer.write(&state, &batch("web1", host, "denied", host.into()), 0).unwrap();
        }
        let times =
            || Vec::from_iter(history.attempts(&id("web1")).unwrap().iter().map(|a| a.last));
        assert_eq!(times(), [49, 48, 47, 46, 45, 44, 43, 42, 1, 0]);
        for time in 100..300 {
            writer.write(&state, &batch(&format!("m{time}"), 1, "shed", time), 0).unwrap();
            let mut rows = 0;
            history.each_id(|_, attempts| rows += attempts.len()).unwrap();
            assert!(rows <= 21, "{rows}");
        }
        assert_eq!(times(), [0]);
        assert_eq!(history.attempts(&id("m299")).unwrap().len(), 1);
    }

    #[test]
    fn only_time_in_which_nothing_was_missed_counts_as_watched() {
        let (_folder, state, mut writer, history) = rig();
        let mut watched_after = |batch: &Batch, second| {
            writer.write(&state, batch, second * SECOND).unwrap();
            history.watch().unwrap().since(0).as_secs()
        };
        let (quiet, mut lossy) = (Batch::default(), Batch::default());
        lossy.dropped_admitted = true;
        assert_eq!([100, 101, 102].map(|second| watched_after(&quiet, second)), [0, 1, 2]);
        assert_eq!(watched_after(&lossy, 103), 2);
        // The clock is set forward, and then back.
        assert_eq!([104, 9000, 9001].map(|second| watched_after(&quiet, second)), [3, 3, 4]);
        assert_eq!([101, 102].map(|second| watched_after(&quiet, second)), [1, 2]);
        // Accepted minions are forgotten for want of room.
        let crowd = |number| batch(&format!("m{number}"), 1, "accepted", 102 * SECOND + number);
        assert_eq!((0..21).map(|number| watched_after(&crowd(number), 102)).last(), Some(0));
    }
}
