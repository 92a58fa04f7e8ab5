//! The log in a database, which all nodes write.

use std::io::{BufWriter, Write};
use std::sync::Arc;

use deadpool_postgres::Transaction;
use rustix::fs::OFlags;
use saltgate_core::audit::{
    Actor, Audit, AuditEvent, AuditLog, GENERATIONS, Line, MAX_FILE_BYTES, Reader, Stream,
    read_file, timestamp,
};
use saltgate_core::os::clock::{self, Time};
use saltgate_core::os::files;
use saltgate_core::state::{AUDIT, Disk, StoreError};
use tokio_postgres::Row;

use crate::connection::{Database, each_result, in_transaction};

/// How far another node's clock may be behind, in microseconds.
const CLOCK_SLACK: Time = 60_000_000;
const GENERATION: i64 = MAX_FILE_BYTES.cast_signed();

/// Lines on their way into the table, by column.
#[derive(Default)]
struct Rows {
    streams: Vec<&'static str>,
    times: Vec<String>,
    texts: Vec<String>,
}

/// The log in a database.
pub(crate) struct AuditTable(pub Arc<Database>);

impl AuditTable {
    pub(crate) async fn add(&self, line: Line) -> Result<(), StoreError> {
        self.0
            .call(async move |client| {
                let transaction = client.transaction().await?;
                append(&transaction, vec![line]).await?;
                Ok(transaction.commit().await?)
            })
            .await
    }
}

impl AuditLog for AuditTable {
    fn append(&self, line: &Line) -> Result<(), StoreError> {
        self.0.block_on(self.add(line.clone()))
    }

    fn read(
        &self,
        place: &mut Reader,
        wanted: &dyn Fn(&Line) -> bool,
    ) -> Result<Vec<Line>, StoreError> {
        let (since, began, mut lines) = (timestamp(place.since), clock::now(), Vec::new());
        self.0.run_slow(in_transaction(async |transaction| {
            for stream in Stream::ALL {
                each_text(transaction, stream, &since, |_, text| {
                    lines.extend(serde_json::from_str(text).ok().filter(wanted));
                    Ok(())
                })
                .await?;
            }
            Ok(())
        }))?;
        lines.sort_by(|one, other| one.time.cmp(&other.time));
        *place = Reader::since(began - CLOCK_SLACK);
        Ok(lines)
    }
}

/// Writes lines that stand or fall with `transaction`. Take every other lock before this.
pub async fn write_in<'a>(
    audit: &Audit,
    transaction: &Transaction<'_>,
    lines: impl IntoIterator<Item = (&'a Actor, AuditEvent)>,
) -> anyhow::Result<()> {
    let lines = lines.into_iter().filter_map(|(actor, event)| audit.line(actor, event)).collect();
    append(transaction, lines).await
}

impl Rows {
    fn push(&mut self, stream: Stream, time: String, text: String) {
        self.streams.push(stream.name());
        self.times.push(time);
        self.texts.push(text);
    }

    /// Gives each stream that grew, with its lengths before and after.
    async fn insert(
        self,
        transaction: &Transaction<'_>,
    ) -> anyhow::Result<Vec<(String, i64, i64)>> {
        let insert = "WITH new AS (
                SELECT *, sum(size) OVER (PARTITION BY stream ORDER BY number) - size AS start
                FROM unnest($1::text[], $2::text[], $3::text[])
                    WITH ORDINALITY AS given (stream, time, line, number),
                    LATERAL (SELECT octet_length(line) + 1 AS size) AS sized
            ), grown AS (
                UPDATE audit_streams SET length = length + added
                FROM (SELECT stream AS name, sum(size) AS added FROM new GROUP BY stream) AS sums
                WHERE stream = name RETURNING stream, length - added AS before, length
            ), inserted AS (
                INSERT INTO audit
                SELECT stream, before + start, time, line FROM new JOIN grown USING (stream)
            )
            SELECT stream, before, length FROM grown";
        let insert = transaction.prepare_cached(insert).await?;
        let grown = transaction.query(&insert, &[&self.streams, &self.times, &self.texts]).await?;
        grown.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?))).collect()
    }
}

/// As with files, the oldest generation of a stream goes when a new one starts.
async fn append(transaction: &Transaction<'_>, lines: Vec<Line>) -> anyhow::Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    let mut rows = Rows::default();
    for line in lines {
        rows.push(line.stream(), line.time.clone(), line.text()?);
    }
    for (stream, before, after) in rows.insert(transaction).await? {
        let kept_from = (after / GENERATION + 1 - i64::from(GENERATIONS)) * GENERATION;
        if kept_from > 0 && before / GENERATION < after / GENERATION {
            let trim = "DELETE FROM audit WHERE stream = $1 AND place < $2";
            transaction.execute(trim, &[&stream, &kept_from]).await?;
        }
    }
    Ok(())
}

/// Visits a stream's lines as they were written, with their places, oldest first.
async fn each_text(
    transaction: &Transaction<'_>,
    stream: Stream,
    since: &str,
    mut visit: impl FnMut(i64, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let query = "SELECT place, line FROM audit WHERE stream = $1 AND time >= $2 ORDER BY place";
    let visit = |row: &Row| visit(row.try_get(0)?, row.try_get(1)?);
    each_result(transaction, query, &[&stream.name(), &since], visit).await
}

/// Copies a state folder's log, line for line. Torn lines, which no reader shows, are passed over.
/// A line that names no master gets the name of `master`.
pub async fn copy_in(
    state: &Disk,
    transaction: &Transaction<'_>,
    master: Option<&str>,
) -> anyhow::Result<()> {
    for stream in Stream::ALL {
        for path in (0..GENERATIONS).rev().map(|generation| stream.path(generation)) {
            let mut rows = Rows::default();
            let mut keep = |line: Line, text: &[u8]| {
                let master = master.filter(|_| line.master.is_none()).map(String::from);
                let named = master.map(|name| Line { master: Some(name), ..line.clone() }.text());
                let as_it_is = || String::from_utf8_lossy(text.trim_ascii()).into();
                rows.push(stream, line.time, named.and_then(Result::ok).unwrap_or_else(as_it_is));
            };
            let file = state.open_at(&path, OFlags::RDONLY);
            let read = files::optional(file.and_then(|file| read_file(file, 0, &mut keep)));
            read.map_err(|cause| state.error(&path, cause))?;
            rows.insert(transaction).await?;
        }
    }
    Ok(())
}

/// The other way, into a folder without a log. Nothing is synced.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    for stream in Stream::ALL {
        let query = "SELECT coalesce(max(place), 0) FROM audit WHERE stream = $1";
        let newest: i64 = transaction.query_one(query, &[&stream.name()]).await?.try_get(0)?;
        let mut generations: [Option<BufWriter<_>>; GENERATIONS as usize] = Default::default();
        each_text(transaction, stream, "", |place, text| {
            let age = u32::try_from(newest / GENERATION - place / GENERATION)?.min(GENERATIONS - 1);
            let file = match &mut generations[age as usize] {
                Some(file) => file,
                none => {
                    state.make_folder(AUDIT)?;
                    none.insert(BufWriter::new(state.open_marker(&stream.path(age))?))
                }
            };
            Ok(writeln!(file, "{text}").map_err(|cause| state.error(&stream.path(age), cause))?)
        })
        .await?;
        let flushed = generations.iter_mut().flatten().try_for_each(Write::flush);
        flushed.map_err(|cause| state.error(AUDIT, cause))?;
    }
    Ok(())
}
