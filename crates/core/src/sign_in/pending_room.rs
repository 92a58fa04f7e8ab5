//! Makes room at `max_pending_keys`, at the cost of the source that floods and of no other.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use saltgate_proto::id::MinionId;

use crate::audit::{Actor, By, Origins};
use crate::limits::source;
use crate::state::{Folder, StoreError};
use crate::store::{Action, Change, KeyCount, NodeStore};
use crate::telemetry::Telemetry;

/// A source counts as a flood once it has more than 1/`SHARE` of the cap.
const SHARE: usize = 10;
/// 1/`BATCH` of the cap is freed at once, so that a flood pays for few syncs and listings.
const BATCH: usize = 100;

pub(super) struct PendingRoom {
    keys: Arc<dyn NodeStore>,
    pushed_out: Counter,
    key_counts: Mutex<[KeyCount; 4]>,
    sources: Mutex<Sources>,
    /// Whether the last round made room. Sign-ins wait for this lock, and not on a thread each.
    made_room: Arc<tokio::sync::Mutex<bool>>,
    rounds: AtomicU64,
}

#[derive(Default)]
struct Sources {
    origins: Origins,
    /// The floods that have filled the cap, and how many of its own keys each has pushed out since.
    turnover: HashMap<IpAddr, usize>,
}

/// The pending ids of each source that floods, oldest first.
type Floods = HashMap<IpAddr, Vec<MinionId>>;

impl PendingRoom {
    pub(super) fn new(keys: &Arc<dyn NodeStore>, telemetry: &Telemetry) -> Arc<Self> {
        let (keys, pushed_out) = (Arc::clone(keys), telemetry.metrics.pushed_out.clone());
        let (sources, made_room, rounds) = Default::default();
        let key_counts = Folder::ALL.map(KeyCount::new).into();
        Arc::new(Self { keys, pushed_out, key_counts, sources, made_room, rounds })
    }

    /// How many keys a folder has, or none if that is unknown. It blocks.
    pub(super) fn count(&self, folder: Folder) -> usize {
        self.keys.count(&mut self.key_counts.lock()[folder as usize]).unwrap_or(0)
    }

    /// Whether there are keys to push out. It blocks.
    pub(super) fn has_flood(&self, cap: usize) -> bool {
        self.floods(&mut self.sources.lock(), cap).is_ok_and(|floods| !floods.is_empty())
    }

    /// Makes room for a key from `address`, and says whether that is worth another try.
    pub(super) async fn room_for(self: &Arc<Self>, address: IpAddr, cap: usize) -> bool {
        let round = self.rounds.load(Ordering::Acquire);
        let mut made_room = Arc::clone(&self.made_room).lock_owned().await;
        // A round that ended while this sign-in waited counts for it too.
        if self.rounds.load(Ordering::Acquire) != round {
            return *made_room;
        }
        let this = Arc::clone(self);
        let work = tokio::task::spawn_blocking(move || {
            *made_room = this.push_out(address, cap).unwrap_or(false);
            this.rounds.fetch_add(1, Ordering::Release);
            *made_room
        });
        work.await.unwrap_or(false)
    }

    /// Deletes the oldest pending keys of one flood, and says whether there was any. It blocks.
    pub(super) fn push_out(&self, address: IpAddr, cap: usize) -> Result<bool, StoreError> {
        let (sources, own) = (&mut *self.sources.lock(), source(address));
        let floods = self.floods(sources, cap)?;
        let Some((from, ids)) = sources.who_pays(&floods, own) else { return Ok(false) };
        let oldest = &ids[..(cap / BATCH).clamp(1, ids.len() - share(cap))];
        let mut changes = Vec::new();
        self.keys.records().each(oldest, |store, id| {
            // The denied key goes too, or denied keys would pile up without end.
            if let Some(pending) = store.seen(Folder::Pending, id)? {
                let files = [pending].into_iter().chain(store.seen(Folder::Denied, id)?);
                changes
                    .extend(files.map(|it| Change { id: id.clone(), action: Action::Delete(it) }));
            }
            Ok::<_, StoreError>(())
        })?;
        let actor = Actor::sign_in(By::Minion, address).named("max_pending_keys");
        let made = self.keys.records().apply_by(&changes, |_| &actor).iter().any(Result::is_ok);
        self.pushed_out.inc_by(if made { oldest.len() as u64 } else { 0 });
        if from == own {
            *sources.turnover.entry(own).or_default() += oldest.len();
        }
        Ok(made)
    }

    fn floods(&self, sources: &mut Sources, cap: usize) -> Result<Floods, StoreError> {
        let store = self.keys.records();
        let Some(audit) = store.audit() else { return Ok(Floods::new()) };
        let mut keys = sources.origins.of(audit, &store.list(Folder::Pending)?)?;
        keys.sort_by_key(|(_, time, _)| *time);
        let (mut floods, latest) = (Floods::new(), keys.last().map(|(from, ..)| source(*from)));
        keys.into_iter().for_each(|(from, _, id)| floods.entry(source(from)).or_default().push(id));
        floods.retain(|_, ids| ids.len() > share(cap));
        sources.turnover.retain(|source, _| floods.contains_key(source));
        if sources.turnover.is_empty() {
            sources.turnover.extend(latest.filter(|it| floods.contains_key(it)).map(|it| (it, 0)));
        }
        Ok(floods)
    }
}

impl Sources {
    /// The flood whose keys are pushed out for the source `own`. Many honest minions may share an
    /// address and look like a flood. So a flood that wants more room loses its own keys, unless
    /// another flood has filled the cap and has offered more keys.
    fn who_pays<'a>(&self, floods: &'a Floods, own: IpAddr) -> Option<(IpAddr, &'a [MinionId])> {
        let rank = |(from, ids): &(&IpAddr, &Vec<_>)| {
            let (turnover, is_own) = (self.turnover.get(from), **from == own);
            (is_own || turnover.is_some(), ids.len() + turnover.unwrap_or(&0), is_own)
        };
        floods.iter().max_by_key(rank).map(|(from, ids)| (*from, ids.as_slice()))
    }
}

/// How many pending keys of one source are never pushed out.
fn share(cap: usize) -> usize {
    (cap / SHARE).max(2)
}
