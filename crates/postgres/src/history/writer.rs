//! Puts one node's batches in the database, and keeps the history within its bounds.
//!
//! Writers take turns under one lock, so they cannot deadlock. Each writes every second, with or
//! without sightings, and the watch reaches only as far as all of them have written.

use std::sync::Arc;
use std::time::{Duration, Instant};

use deadpool_postgres::{Client, Transaction};
use saltgate_core::history::bounds::{MOST_ROWS, MOST_WATCHES, ROWS_PER_ID, after_eviction};
use saltgate_core::history::{Attempt, HistoryWriter, Moment};
use saltgate_core::os::clock::{self, Time};
use saltgate_core::telemetry::sightings::Batch;
use tokio::sync::watch;

use super::{NOW, rows};
use crate::connection::{Database, PATIENCE};

/// Longer than a batch can take to fill and write, unless the node is frozen.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// A new watch starts this much later. A node that does not record may go on serving until the next
/// batch, and for a second after it is cut off.
const NEW_WATCH_DELAY: Duration = Duration::from_secs(2);

const EVICTION_PATIENCE: Duration = Duration::from_secs(120);

/// Takes the writers' lock. The commit need not be durable, since a crash loses a batch and its
/// part of the watch together. Table scans are off, since in a storm the planner's statistics are
/// stale.
const TAKE_TURN: &str = "SET LOCAL synchronous_commit = off; SET LOCAL enable_seqscan = off; SELECT FROM history FOR UPDATE";

/// Drops the stalest rows of the ids that have grown too many on one master. Gives the new totals of both kinds.
const TRIM: &str = "WITH trimmed AS (
    DELETE FROM sightings WHERE ctid = ANY (ARRAY (
        SELECT stale.ctid
        FROM (SELECT DISTINCT * FROM unnest($1::text[], $2::boolean[])) grown (id, admitted),
        LATERAL (
            SELECT ctid FROM (
                SELECT ctid, admitted, first, last, master FROM sightings WHERE id = grown.id OFFSET 0
            ) own WHERE admitted = grown.admitted AND master = $4
            ORDER BY row_number() OVER (ORDER BY first) = 1 DESC, last DESC
            OFFSET $3::bigint + 1
        ) stale
    )) RETURNING admitted
), steps (kind, step) AS (SELECT unnest($2), 1 UNION ALL SELECT admitted, -1 FROM trimmed)
UPDATE history SET
    others = others + (SELECT coalesce(sum(step), 0) FROM steps WHERE NOT kind),
    admitted = admitted + (SELECT coalesce(sum(step), 0) FROM steps WHERE kind)
RETURNING others, admitted";

/// Notes how far this node has written. Says whether the watch goes on: this node's last batch is
/// still there, no node has left with sightings unwritten, and none serves without recording.
/// A master serves minions even while it cannot reach the database.
const REPORT: &str =
    "WITH live AS MATERIALIZED (SELECT node FROM serving UNION SELECT $1::integer),
    gone AS (DELETE FROM recorders WHERE node NOT IN (TABLE live) RETURNING node),
    own AS (INSERT INTO recorders VALUES ($1, $2) ON CONFLICT (node) DO UPDATE SET until = $2)
SELECT EXISTS (SELECT FROM recorders WHERE node = $1 AND until = $3)
    AND NOT EXISTS (TABLE gone)
    AND NOT EXISTS (TABLE live EXCEPT SELECT node FROM recorders)
    AND NOT EXISTS (SELECT node FROM masters EXCEPT TABLE live)";

const EXTEND: &str =
    "UPDATE watches SET until = greatest(until, (SELECT min(until) FROM recorders))
    WHERE start = (SELECT max(start) FROM watches)";

/// One node's way to write the history.
pub struct Writer {
    database: Arc<Database>,
    /// Is set when the node stops. A write that has not finished by then is given up.
    deadline: watch::Receiver<Option<Instant>>,
    /// How far the database's clock is ahead of this node's.
    offset: Time,
    /// The last batch, if it was written, by the database's clock.
    written: Option<Moment>,
    /// The last batch failed while it made room, which in a full table may need more time.
    is_evicting: bool,
}

impl HistoryWriter for Writer {
    fn write(&mut self, batch: &Batch) -> anyhow::Result<()> {
        let instant = batch.taken.unwrap_or_else(Instant::now);
        let taken = Moment { time: clock::now() - clock::micros(instant.elapsed()), instant };
        let mut deadline = self.deadline.clone();
        let give_up = async {
            let deadline = deadline.wait_for(Option::is_some).await.ok().and_then(|it| *it);
            tokio::time::sleep_until(deadline.unwrap_or(instant).into()).await;
        };
        let (database, previous) = (Arc::clone(&self.database), self.written.take());
        let patience =
            if std::mem::take(&mut self.is_evicting) { EVICTION_PATIENCE } else { PATIENCE };
        let write = database
            .within(patience, async |client| self.send(client, batch, taken, previous).await);
        let written = database.block_on(async {
            tokio::select! {
                biased;
                () = give_up => Err(database.error(anyhow::anyhow!("no answer in time to stop"))),
                written = write => written,
            }
        });
        self.written = Some(written?);
        Ok(())
    }

    /// A node writes every batch, since commands on other hosts wait for that.
    fn heartbeat(&self) -> Duration {
        Duration::ZERO
    }
}

impl Writer {
    pub fn new(database: Arc<Database>, deadline: watch::Receiver<Option<Instant>>) -> Self {
        Self { database, deadline, offset: 0, written: None, is_evicting: false }
    }

    async fn send(
        &mut self,
        client: &mut Client,
        batch: &Batch,
        taken: Moment,
        previous: Option<Moment>,
    ) -> anyhow::Result<Moment> {
        let clock = client.prepare_cached(&format!("SELECT {NOW}")).await?;
        let asked = Instant::now();
        let now: Time = client.query_one(&clock, &[]).await?.try_get(0)?;
        // By the database's clock, the batch was taken between these two times. An offset that
        // still fits is kept, so that the times of two batches keep their order.
        let earliest = now - clock::micros(taken.instant.elapsed());
        let latest = now - clock::micros(asked.duration_since(taken.instant));
        self.offset = (taken.time + self.offset).clamp(earliest, latest) - taken.time;
        // If this node's clock was set meanwhile, a sighting must still not look old.
        let oldest = taken.time - clock::micros(LONGEST_SILENCE);
        let rows = additions(batch, self.database.master_name(), |time| {
            time.clamp(oldest, taken.time) + self.offset
        });

        let transaction = client.transaction().await?;
        transaction.batch_execute(TAKE_TURN).await?;
        let forgot_admitted =
            !rows.is_empty() && add(&transaction, &rows, &mut self.is_evicting).await?;
        let reached = Moment { time: earliest, ..taken };
        let has_gap = batch.has_gap() || forgot_admitted;
        let previous = previous.filter(|it| !has_gap && it.leads_to(reached, LONGEST_SILENCE));
        let report = transaction.prepare_cached(REPORT).await?;
        let (node, previous) = (self.database.node, previous.map(|it| it.time));
        if transaction.query_one(&report, &[&node, &reached.time, &previous]).await?.try_get(0)? {
            transaction.execute(&transaction.prepare_cached(EXTEND).await?, &[]).await?;
        } else {
            transaction.batch_execute(&new_watch()).await?;
        }
        transaction.commit().await?;
        self.is_evicting = false;
        Ok(reached)
    }
}

/// The batch's rows, with their times converted. They are sorted, so that each page is fetched
/// once.
fn additions<'a>(
    batch: &'a Batch,
    master: Option<&str>,
    convert: impl Fn(Time) -> Time,
) -> Vec<(&'a str, Attempt)> {
    let mut rows = Vec::from_iter(batch.sightings.iter().map(|(what, tally)| {
        let (first, last) = (convert(tally.first), convert(tally.last));
        let master = master.map(Into::into);
        (what.id.as_str(), Attempt { first, last, master, ..Attempt::of(what, tally) })
    }));
    rows.sort_unstable_by_key(|(id, _)| *id);
    rows
}

/// Says whether minions that got in were forgotten to make room.
async fn add(
    transaction: &Transaction<'_>,
    rows: &[(&str, Attempt)],
    is_evicting: &mut bool,
) -> anyhow::Result<bool> {
    let (ids, kinds) = rows::merge(transaction, rows).await?;
    if ids.is_empty() {
        return Ok(false);
    }
    let trim = transaction.prepare_cached(TRIM).await?;
    let master = rows.first().and_then(|(_, row)| row.master.as_deref()).unwrap_or_default();
    let held =
        transaction.query_one(&trim, &[&ids, &kinds, &i64::from(ROWS_PER_ID), &master]).await?;
    let is_over = |kind: usize| held.try_get(kind).map(|rows: i64| rows > MOST_ROWS[kind].into());
    *is_evicting = is_over(0)? || is_over(1)?;
    if is_over(0)? {
        evict(transaction, false).await?;
    }
    if is_over(1)? {
        evict(transaction, true).await?;
    }
    Ok(is_over(1)?)
}

/// Drops the stalest rows of one kind. Whoever got in before then may now look as if it never had.
async fn evict(transaction: &Transaction<'_>, admitted: bool) -> anyhow::Result<()> {
    let kept = after_eviction(MOST_ROWS[usize::from(admitted)]);
    let (kind, count) =
        if admitted { ("admitted", "admitted") } else { ("NOT admitted", "others") };
    let evict = format!(
        "WITH cutoff AS (SELECT last FROM sightings WHERE {kind} ORDER BY last DESC LIMIT 1 OFFSET {kept}),
            unsure AS (DELETE FROM watches WHERE {admitted} AND start <= (TABLE cutoff))
        DELETE FROM sightings WHERE {kind} AND last <= (TABLE cutoff);
        UPDATE history SET {count} = (SELECT count(*) FROM sightings WHERE {kind})"
    );
    Ok(transaction.batch_execute(&evict).await?)
}

/// Starts a new watch. It first cuts off those in the future, so that no time counts twice after
/// the clock is set back.
fn new_watch() -> String {
    let delay = clock::micros(NEW_WATCH_DELAY);
    format!(
        "DELETE FROM watches WHERE until <= start OR start >= {NOW}
            OR start <= (SELECT start FROM watches ORDER BY start DESC LIMIT 1 OFFSET {MOST_WATCHES} - 1);
        UPDATE watches SET until = {NOW} WHERE until > {NOW};
        INSERT INTO watches SELECT start, start FROM (SELECT {NOW} + {delay}) soon (start)"
    )
}
