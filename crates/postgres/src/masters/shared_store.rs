//! The database as one master's mirror uses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use deadpool_postgres::GenericClient;
use saltgate_core::audit::{Actor, Audit, AuditLog, Line, Reader};
use saltgate_core::mirror::{Copies, KeyCopy, MirrorInbox, Reading, SharedStore, Wanted};
use saltgate_core::os::clock::{self, Time};
use saltgate_core::state::{Disk, Member, StoreError};
use saltgate_core::store::{Applied, Change, KeyLru, NodeStore};
use saltgate_core::telemetry::Telemetry;
use saltgate_core::telemetry::metrics::Metrics;
use saltgate_proto::id::MinionId;
use tokio::sync::Semaphore;

use crate::audit::AuditTable;
use crate::connection::{Database, DatabaseSettings};
use crate::keys::write::Changes;
use crate::keys::{FollowedKeys, Following, KeyTable, Subscriber, write};
use crate::tables::fleet::{Fleet, REPLACED};
use crate::tables::revocations::{self, Revoked};
use crate::tables::rows::{Row, RowsOfId};

/// How many ids one query of a survey gives.
const PAGE: i64 = 16_384;
/// How many lines of the audit log can wait for the database, and how often each is tried.
const WAITING_LINES: (usize, Duration) = (256, Duration::from_secs(2));

pub struct MastersDatabase {
    keys: FollowedKeys,
    database: Arc<Database>,
    member: Member,
    news: Arc<News>,
}

#[derive(Default)]
struct News {
    inbox: MirrorInbox,
    /// How often the follower has lost track, as with each new connection.
    breaks: AtomicU64,
}

impl Subscriber for News {
    fn changed(&self, id: MinionId, _: bool) {
        self.inbox.changed(id);
    }

    fn lost_track(&self) {
        self.breaks.fetch_add(1, Ordering::AcqRel);
        self.inbox.missed_changes();
    }
}

/// A master rotates whether or not the database is there, so the line for that may have to wait.
struct PatientLog(AuditTable, Arc<Semaphore>);

impl AuditLog for PatientLog {
    fn append(&self, line: &Line) -> Result<(), StoreError> {
        let (database, line) = (Arc::clone(&self.0.0), line.clone());
        let seat = Arc::clone(&self.1).try_acquire_owned();
        let seat = seat.map_err(|_| database.error(anyhow!("too many lines wait for it")))?;
        // Held weakly, or this task would keep its own runtime alive.
        let (runtime, weak) = (database.runtime(), Arc::downgrade(&database));
        runtime.spawn(async move {
            while let Some(table) = weak.upgrade().map(AuditTable) {
                if table.add(line.clone()).await.is_ok() {
                    break;
                }
                drop(table);
                tokio::time::sleep(WAITING_LINES.1).await;
            }
            drop(seat);
        });
        Ok(())
    }

    fn read(
        &self,
        place: &mut Reader,
        wanted: &dyn Fn(&Line) -> bool,
    ) -> Result<Vec<Line>, StoreError> {
        self.0.read(place, wanted)
    }
}

impl MastersDatabase {
    /// For a `state` folder whose master has moved in. The database need not answer.
    pub fn open(
        settings: &DatabaseSettings,
        state: Arc<Disk>,
        metrics: Arc<Metrics>,
    ) -> anyhow::Result<(Arc<Self>, Arc<Telemetry>)> {
        let (joined, member) = state.membership()?;
        let database = Database::expecting(settings, joined.identity)?;
        database.member.get_or_init(|| member.clone());
        let log = PatientLog(AuditTable(database.clone()), Semaphore::new(WAITING_LINES.0).into());
        let audit = Audit::with(Arc::clone(&state), log, Some(member.name.clone()));
        let telemetry = Arc::new(Telemetry::new(metrics, Arc::clone(&audit)));
        let (store, news) =
            (KeyTable::store_with(database.clone(), state, audit), Arc::<News>::default());
        let following = Following {
            master: None,
            entries: KeyLru::new(1),
            subscriber: news.clone(),
            when_lost: "the database is lost; accepted minions are served from the key folders",
        };
        let keys = FollowedKeys::start(store, database.clone(), following, telemetry.clone())?;
        Ok((Arc::new(Self { keys, database, member, news }), telemetry))
    }

    /// `None` if keys were deleted by hand, and their revocations are not on record yet.
    async fn read_once(
        client: &impl GenericClient,
        wanted: &[Wanted<'_>],
    ) -> anyhow::Result<Option<Reading>> {
        let ids = Vec::from_iter(wanted.iter().map(|(id, _)| id.as_str()));
        // The rows come first, so that each revocation behind a missing row is read too.
        let rows = RowsOfId::fetch(client, &ids).await?;
        let copy = |row: Row| KeyCopy::new(row.seen, row.text);
        let copies = |(id, RowsOfId { own, denied })| {
            (id, Copies { own: own.map(copy), denied: denied.map(copy), outranked: Vec::new() })
        };
        let (rows, mut reading) = (rows.into_iter().map(copies).collect(), Reading::default());
        let query = "SELECT has_removed, micros(clock_timestamp()),
                (SELECT coalesce(min(number), 0) FROM revocations),
                (SELECT coalesce(max(number), 0) FROM revocations), place, time, what
            FROM fleet LEFT JOIN (
                unnest($1::text[]) WITH ORDINALITY AS wanted (key, place) JOIN revocations USING (key)
            ) ON true";
        let marks =
            wanted.iter().flat_map(|(id, marks)| marks.iter().flatten().map(move |it| (*id, it)));
        let (owners, marks): (Vec<_>, Vec<_>) = marks.map(|(id, it)| (id, hex::encode(it))).unzip();
        let (query, asked) = (client.prepare_cached(query).await?, clock::now());
        let (found, answered) = (client.query(&query, &[&marks]).await?, clock::now());
        for row in found {
            if row.try_get(0)? {
                return Ok(None);
            }
            (reading.oldest_revocation, reading.latest_revocation) =
                (row.try_get(2)?, row.try_get(3)?);
            // The clocks count as equal, unless this query shows that they are not.
            let theirs: Time = row.try_get(1)?;
            reading.clock_lead = (asked - theirs).max(0).min(answered - theirs);
            let Some(place) = row.try_get::<_, Option<i64>>(4)? else { continue };
            let id = owners[usize::try_from(place - 1)?];
            if serde_json::from_str::<Revoked>(row.try_get(6)?)?.concerns(id) {
                let time: Time = row.try_get(5)?;
                let latest = reading.revoked.entry(id.clone()).or_insert(time);
                *latest = time.max(*latest);
            }
        }
        Ok(Some(Reading { rows, ..reading }))
    }
}

/// As [`SharedStore::read`], for one who holds the lock of the fleet's row.
pub(super) async fn read_in_turn(
    client: &impl GenericClient,
    wanted: &[Wanted<'_>],
) -> anyhow::Result<Reading> {
    MastersDatabase::read_once(client, wanted).await?.context("keys were deleted by hand just now")
}

impl SharedStore for MastersDatabase {
    fn keys(&self) -> &dyn NodeStore {
        &self.keys
    }

    fn inbox(&self) -> &MirrorInbox {
        &self.news.inbox
    }

    fn master_name(&self) -> &str {
        &self.member.name
    }

    fn fault(&self) -> Option<StoreError> {
        self.keys.follower.loss()
    }

    fn catch_up(&self) -> Result<(), StoreError> {
        self.keys.follower.catch_up().map(drop)
    }

    fn survey(&self, visit: &mut dyn FnMut(MinionId, i64)) -> Result<(), StoreError> {
        let query = "SELECT id, sum(version + micros(placed))::bigint FROM keys WHERE id > $1
            GROUP BY id ORDER BY id LIMIT $2";
        let mut after = String::new();
        loop {
            let is_last = self.database.run(async |client| {
                let page = client.query(query, &[&after, &PAGE]).await?;
                for row in &page {
                    after = row.try_get(0)?;
                    if let Ok(id) = MinionId::stored(after.as_bytes()) {
                        visit(id, row.try_get(1)?);
                    }
                }
                Ok(page.is_empty())
            })?;
            if is_last {
                return Ok(());
            }
        }
    }

    fn read(&self, wanted: &[Wanted<'_>]) -> Result<Reading, StoreError> {
        let audit = &self.keys.telemetry.audit;
        for _ in 0..3 {
            let breaks = self.news.breaks.load(Ordering::Acquire);
            let reading = self.database.run(async |client| {
                ensure!(
                    Fleet::fetch(client, "").await?.identity == self.database.identity,
                    REPLACED
                );
                Self::read_once(client, wanted).await
            })?;
            let Some(reading) = reading else {
                revocations::settle_removed(&self.database, audit)?;
                continue;
            };
            // The follower is what notices a database that has gone back in time.
            self.catch_up()?;
            if self.news.breaks.load(Ordering::Acquire) == breaks {
                return Ok(reading);
            }
        }
        Err(self.database.error(anyhow!("the connection keeps breaking")))
    }

    fn write(
        &self,
        changes: &[Change],
        origins: &[(Actor, Option<Time>)],
        reading: &Reading,
    ) -> Vec<Applied> {
        let placed = Vec::from_iter(origins.iter().map(|(_, placed)| *placed));
        let all =
            Changes { changes, known_revocation: Some(reading.latest_revocation), placed: &placed };
        let actor = |place: usize| &origins[place].0;
        let applied = write::apply(self.keys.store(), &self.database, all, actor, |_, _| Ok(()));
        // A revocation counts once the follower has its copy, since a failover may lose the row.
        match changes.iter().any(|it| it.action.revokes()).then(|| self.catch_up()) {
            Some(Err(error)) => changes.iter().map(|_| Err(error.clone().into())).collect(),
            _ => applied,
        }
    }

    fn report(&self, held: usize) -> Result<(), StoreError> {
        let report = "INSERT INTO masters (uid, name, node, missing) VALUES ($1, $2, $3, $4)
            ON CONFLICT (uid) DO UPDATE SET node = $3, missing = $4, seen = now()";
        let (Member { uid, name }, node) = (&self.member, self.database.node);
        self.database.run(async |client| {
            Ok(client
                .execute(report, &[uid, name, &node, &i64::try_from(held)?])
                .await
                .map(drop)?)
        })
    }
}
