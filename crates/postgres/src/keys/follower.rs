//! Keeps one node's cache of keys in step with the database.
//!
//! One task does all that touches the cache. Each round it reads what has changed, drops those
//! ids, fetches the keys that sign-ins wait for, and only then shows the fleet's row. So whoever
//! has seen a publish key finds no key in the cache that was revoked before that one was made.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{anyhow, ensure};
use parking_lot::RwLock;
use saltgate_core::rekey::MasterKeys;
use saltgate_core::state::{Folder, Placeholder, StoreError};
use saltgate_core::store::{KeyLru, Revocations, StoredKey};
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_postgres::{Client, Row};

use super::seen::SeenRevocations;
use crate::connection::{Database, Listener, NO_ANSWER, ask_task, no_answer};
use crate::tables::fleet::{self, Fleet};
use crate::tables::revocations::Revocation;
use crate::tables::rows::{OF_IDS, RowsOfId};

/// How long after a round began its findings are used. Notices only make that shorter.
pub const TRUST: Duration = Duration::from_secs(1);
const BETWEEN_ROUNDS: Duration = Duration::from_millis(250);
/// A round that takes longer has lost its connection. A minion waits five seconds.
const ROUND_PATIENCE: Duration = Duration::from_secs(2);
/// The most keys that one round fetches.
const GROUP: usize = 1024;
/// How long a disk that failed is left alone.
const DISK_REST: Duration = Duration::from_secs(5);

type Found = Option<Arc<StoredKey>>;

/// The id whose key is wanted, if any. It is answered by a round that begins after it was asked.
type Question = (Option<MinionId>, oneshot::Sender<(Arc<Fleet>, Found)>);

/// Hears of each change before the round that found it ends.
pub(crate) trait Subscriber: Send + Sync {
    fn changed(&self, id: MinionId, is_revoked: bool);

    /// Any id may have changed.
    fn lost_track(&self) {}
}

impl Subscriber for Revocations {
    fn changed(&self, id: MinionId, is_revoked: bool) {
        self.keys_lost(is_revoked.then_some(&id), false);
    }
}

/// For whom a follower works.
pub(crate) struct Following {
    /// A stock master has none to show, since its secrets are its own.
    pub master: Option<Arc<MasterKeys>>,
    /// The cache to fill and empty.
    pub entries: KeyLru,
    pub subscriber: Arc<dyn Subscriber>,
    /// What the log says when the database is lost.
    pub when_lost: &'static str,
}

/// A time by both clocks, since the steady one stands still while the machine sleeps.
#[derive(Clone, Copy)]
struct Moment(Instant, SystemTime);

impl Moment {
    fn is_within(self, age: Duration) -> bool {
        self.0.elapsed() < age && self.1.elapsed().is_ok_and(|elapsed| elapsed < age)
    }
}

#[derive(Default)]
struct LastRound {
    /// The last round's findings, and when it began.
    latest: Option<(Arc<Fleet>, Moment)>,
    /// What has gone wrong since.
    fault: Option<StoreError>,
}

/// A handle on the task. Dropping it stops the task.
pub struct Follower {
    database: Arc<Database>,
    last_round: Arc<RwLock<LastRound>>,
    questions: mpsc::Sender<Question>,
    _task: JoinSet<()>,
}

struct Task {
    database: Arc<Database>,
    following: Following,
    telemetry: Arc<Telemetry>,
    last_round: Arc<RwLock<LastRound>>,
    inbox: mpsc::Receiver<Question>,
    /// Kept across a new connection.
    in_hand: Vec<Question>,
    seen: SeenRevocations,
    /// Adds rows to that copy, so that a slow disk holds up no round.
    copying: JoinSet<anyhow::Result<SeenRevocations>>,
    next_copy: Instant,
}

impl Follower {
    pub(crate) fn start(
        database: Arc<Database>,
        following: Following,
        telemetry: Arc<Telemetry>,
    ) -> anyhow::Result<Self> {
        let (last_round, (questions, inbox)) = (Arc::default(), mpsc::channel(GROUP));
        let task = Task {
            database: Arc::clone(&database),
            following,
            last_round: Arc::clone(&last_round),
            inbox,
            in_hand: Vec::new(),
            seen: SeenRevocations::open(Arc::clone(&telemetry.audit), Arc::clone(&database))?,
            telemetry,
            copying: JoinSet::new(),
            next_copy: Instant::now(),
        };
        let mut tasks = JoinSet::new();
        tasks.spawn_on(task.run(), database.runtime());
        Ok(Self { database, last_round, questions, _task: tasks })
    }

    /// The fleet's row, if it and the cache are recent enough to act on.
    pub fn trusted(&self) -> Option<Arc<Fleet>> {
        self.younger_than(TRUST)
    }

    /// The row as it was last read, however long ago.
    pub fn latest(&self) -> Option<Arc<Fleet>> {
        self.last_round.read().latest.as_ref().map(|(fleet, _)| Arc::clone(fleet))
    }

    /// Whether the row has been recent enough at any time since `then`.
    pub fn was_trusted_since(&self, then: Instant) -> bool {
        self.younger_than(TRUST + then.elapsed()).is_some()
    }

    /// Why the database counts as lost, if it does. While a round is merely slow, sign-ins wait.
    pub fn loss(&self) -> Option<StoreError> {
        let is_silent = || self.younger_than(TRUST + ROUND_PATIENCE).is_none();
        self.fault().or_else(|| is_silent().then(|| self.database.error(anyhow!(NO_ANSWER))))
    }

    /// Waits until all that was committed before this call is in force here.
    pub fn catch_up(&self) -> Result<Arc<Fleet>, StoreError> {
        Ok(self.database.block_on(self.ask(None))?.0)
    }

    /// The same without blocking, and with the key that `id` then has.
    pub async fn ask(&self, id: Option<&MinionId>) -> Result<(Arc<Fleet>, Found), StoreError> {
        if let Some(fault) = self.fault() {
            return Err(fault);
        }
        let answer = ask_task(&self.questions, id.cloned(), ROUND_PATIENCE).await;
        let silence = || self.database.error(anyhow!(NO_ANSWER));
        answer.ok_or_else(|| self.fault().unwrap_or_else(silence))
    }

    /// A connection that is made again within the time of trust costs no minion its sign-in.
    fn fault(&self) -> Option<StoreError> {
        let fault = self.last_round.read().fault.clone();
        fault.filter(|_| self.trusted().is_none())
    }

    fn younger_than(&self, age: Duration) -> Option<Arc<Fleet>> {
        let round = self.last_round.read();
        let (fleet, began) = round.latest.as_ref()?;
        began.is_within(age).then(|| Arc::clone(fleet))
    }
}

impl Task {
    async fn run(mut self) {
        loop {
            let Err(cause) = self.follow().await;
            let error = cause.downcast().unwrap_or_else(|cause| self.database.error(cause));
            let had_failed = self.last_round.write().fault.replace(error.clone()).is_some();
            self.telemetry.metrics.database_lost.set(1);
            self.telemetry.trouble(self.following.when_lost, &error);
            if had_failed {
                sleep(BETWEEN_ROUNDS).await;
            }
        }
    }

    async fn follow(&mut self) -> anyhow::Result<Infallible> {
        // A master starts without its database, which may then have an older schema.
        if self.following.master.is_none() && self.last_round.read().latest.is_none() {
            let database = Arc::clone(&self.database);
            tokio::task::spawn_blocking(move || database.greet(&[], false)).await??;
        }
        let listener = self.database.listen().await?;
        let Listener { client, bell, .. } = &listener;
        let news = format!(
            "SELECT {}, ids, revoked,
                (SELECT uid FROM revocations WHERE number = $2) AS seen_uid,
                (SELECT min(number) FROM revocations) AS oldest_revocation,
                (SELECT max(number) FROM revocations) AS latest_revocation
            FROM fleet, (
                SELECT array_agg(id) AS ids, array_agg(revoked) AS revoked
                FROM (SELECT * FROM changes WHERE number > $1 ORDER BY number) AS new
            ) AS news",
            fleet::COLUMNS
        );
        let prepare =
            async { anyhow::Ok((client.prepare(&news).await?, client.prepare(OF_IDS).await?)) };
        let (news, keys) = timeout(ROUND_PATIENCE, prepare).await.map_err(no_answer)??;
        // Rows that are still being copied to disk may be the very ones that the database has lost.
        while let Some(copied) = self.copying.join_next().await {
            self.seen = copied?.unwrap_or_else(|_| self.seen.clone());
        }
        let (mut is_new_connection, mut has_put_back) = (true, false);
        loop {
            let known = self.last_round.read().latest.as_ref().map(|(fleet, _)| fleet.last_change);
            self.in_hand.retain(|(_, answer)| !answer.is_closed());
            let wanted = self.in_hand.iter().filter_map(|(id, _)| id.as_ref());
            let wanted = Vec::from_iter(wanted.map(MinionId::as_str));
            if let Some(copied) = self.copying.try_join_next() {
                self.seen = copied?.unwrap_or_else(|error| {
                    self.telemetry
                        .trouble("cannot keep this node's copy of the revocations", &error);
                    self.next_copy = Instant::now() + DISK_REST;
                    self.seen.clone()
                });
            }
            let seen = self.seen.latest.as_ref().map_or(0, |(number, _)| *number);
            let began = Moment(Instant::now(), SystemTime::now());
            // Changes first and then keys, so that no fetched key is older than the changes.
            let round = async {
                let news = client.query_one(&news, &[&known, &seen]).await?;
                let rows = match wanted.is_empty() {
                    true => Vec::new(),
                    false => client.query(&keys, &[&wanted]).await?,
                };
                anyhow::Ok((news, rows))
            };
            let (news, rows) = timeout(ROUND_PATIENCE, round).await.map_err(no_answer)??;
            let fleet = self.drop_changed(&news, known.filter(|_| !is_new_connection))?;
            // If the database lost changes, accepted keys may be gone although none was revoked.
            let has_lost_changes = known > Some(fleet.last_change) && !has_put_back;
            if has_lost_changes || self.has_gone_back(&news)? {
                self.put_back(has_lost_changes).await?;
                has_put_back = true;
                is_new_connection = true;
                continue;
            }
            if news.try_get::<_, Option<i64>>("latest_revocation")? > Some(seen) {
                let copy = self.copy_after(seen, client);
                timeout(ROUND_PATIENCE, copy).await.map_err(no_answer)??;
            }
            self.conclude(fleet.into(), &rows, began)?;
            (is_new_connection, has_put_back) = (false, false);
            if !self.in_hand.is_empty() {
                continue;
            }
            tokio::select! {
                biased;
                _ = self.inbox.recv_many(&mut self.in_hand, GROUP) => {}
                () = bell.notified() => {}
                () = sleep(BETWEEN_ROUNDS) => {}
            }
        }
    }

    /// Whether the database lacks the latest revocation that this node has seen.
    fn has_gone_back(&self, news: &Row) -> anyhow::Result<bool> {
        let Some((number, uid)) = &self.seen.latest else { return Ok(false) };
        let is_dropped = news.try_get::<_, Option<i64>>("oldest_revocation")? > Some(*number);
        Ok(!is_dropped && news.try_get::<_, Option<&str>>("seen_uid")? != Some(uid))
    }

    /// Applies the lost revocations again. No round ends meanwhile, so the cache is not trusted.
    async fn put_back(&mut self, rotate: bool) -> anyhow::Result<()> {
        while self.copying.join_next().await.is_some() {}
        let mut seen = self.seen.clone();
        let work = move || seen.put_back(rotate).map(|count| (count, seen));
        let count;
        (count, self.seen) = tokio::task::spawn_blocking(work).await??;
        if count > 0 {
            tracing::warn!(count, "the database went back in time; revocations were applied again");
        }
        Ok(())
    }

    async fn copy_after(&mut self, seen: i64, client: &Client) -> anyhow::Result<()> {
        if !self.copying.is_empty() || Instant::now() < self.next_copy {
            return Ok(());
        }
        let query = "SELECT * FROM revocations WHERE number > $1 ORDER BY number LIMIT 10000";
        let (rows, mut copy) = (client.query(query, &[&seen]).await?, self.seen.clone());
        self.copying.spawn_blocking(move || {
            copy.add(&rows.iter().map(Revocation::read).collect::<Result<Vec<_>, _>>()?)?;
            Ok(copy)
        });
        Ok(())
    }

    /// Unless every change since `known` is at hand, all is dropped. A new connection may have
    /// reached a database that was restored, and then no number means what it did.
    fn drop_changed(&self, news: &Row, known: Option<i64>) -> anyhow::Result<Fleet> {
        let (fleet, Following { master, entries, subscriber, .. }) =
            (Fleet::read(news)?, &self.following);
        // Around the end of a change, the node and the database are not at the same step.
        let was = self.last_round.read().latest.as_ref().and_then(|(it, _)| it.master.clone());
        let is_ours = |master: &Arc<MasterKeys>| {
            fleet.secrets_key(&master.known()).is_some() || (was.is_some() && fleet.master == was)
        };
        ensure!(
            fleet.identity == self.database.identity && master.as_ref().is_none_or(is_ours),
            fleet::REPLACED
        );
        let ids: Vec<&str> = news.try_get::<_, Option<_>>("ids")?.unwrap_or_default();
        let revoked: Vec<bool> = news.try_get::<_, Option<_>>("revoked")?.unwrap_or_default();
        if known.map(|known| fleet.last_change - known) != Some(ids.len().try_into()?) {
            entries.invalidate_all();
            subscriber.lost_track();
        }
        for (id, revoked) in ids.into_iter().zip(revoked) {
            let Ok(id) = MinionId::stored(id.as_bytes()) else { continue };
            entries.invalidate(&id);
            subscriber.changed(id, revoked);
        }
        Ok(fleet)
    }

    fn conclude(&mut self, fleet: Arc<Fleet>, rows: &[Row], began: Moment) -> anyhow::Result<()> {
        let mut found = std::collections::HashMap::new();
        for (id, RowsOfId { own, denied }) in RowsOfId::gather(rows)? {
            let Some(own) = own else { continue };
            let unusable = |cause| {
                let cause = Placeholder::why_unusable(&own.text, cause);
                let place = format!("the {} key of {}", own.seen.folder.name(), id.as_str());
                StoreError::at(place, cause)
            };
            let is_read = own.seen.folder != Folder::Rejected;
            let entry = Arc::new(StoredKey {
                seen: own.seen,
                key: is_read.then(|| PublicKey::from_pem(&own.text).map_err(unusable)),
                durable: true.into(),
                denied: denied.and_then(|row| PublicKey::from_pem(&row.text).ok()).map(Box::new),
            });
            self.following.entries.insert(id.clone(), Arc::clone(&entry));
            found.insert(id, entry);
        }
        let round = LastRound { latest: Some((Arc::clone(&fleet), began)), fault: None };
        if std::mem::replace(&mut *self.last_round.write(), round).fault.is_some() {
            self.telemetry.metrics.database_lost.set(0);
            tracing::info!("the database is back");
        }
        // An answer that took too long is no answer. The next round asks again.
        if !began.is_within(TRUST) {
            return Ok(());
        }
        for (id, answer) in self.in_hand.drain(..) {
            let _ = answer.send((Arc::clone(&fleet), id.and_then(|id| found.get(&id).cloned())));
        }
        Ok(())
    }
}
