//! Records each outcome once: in the metrics, as an event, and in a log that cannot be flooded.

pub mod activity;
mod entry;
pub mod events;
pub mod metrics;
mod revoker_inbox;
pub mod sightings;

use std::fmt::Display;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::Peer;
use tokio::time::Instant;

use activity::Activity;
pub use entry::{BRIEF_WAIT, OutcomeSlot, SignInRecord};
use events::{Event, Events};
use metrics::Metrics;
pub use revoker_inbox::Inbox;
pub(crate) use revoker_inbox::Mail;
use sightings::{REQUEST, Sighting, Sightings};

use crate::audit::{Actor, Audit, AuditEvent};
use crate::file_store::FileCache;
use crate::limits::{FixedTable, Rate};
use crate::state::Folder;
use crate::store::{Change, NodeStore, Revocations, Store};

/// The same news about the same minion is logged once in this time, with a count of repeats.
const QUIET: Duration = Duration::from_secs(60);
/// Lines a second for each outcome, and the burst before that applies.
const LINE_RATE: (u32, u32) = (5, 100);
const TABLE_SLOTS: usize = 16_384;

pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub events: Events,
    pub activity: Activity,
    pub audit: Arc<Audit>,
    /// Hears of every accepted key that an id loses.
    pub revocations: Arc<Revocations>,
    pub revoker: Arc<Inbox>,
    /// There once a history is kept.
    pub sightings: OnceLock<Arc<Sightings>>,
    /// When each piece of news was last logged, and how often it has come since.
    logged: FixedTable<(Instant, u64)>,
    /// One for each outcome, so that a flood of junk cannot hide a damaged key.
    line_rates: [Rate; Outcome::ALL.len()],
    /// Where and when each id last got in.
    admissions: FixedTable<(IpAddr, Instant)>,
    other_request: std::sync::Once,
}

impl Telemetry {
    pub fn new(metrics: Arc<Metrics>, audit: Arc<Audit>) -> Self {
        let events = Events::default();
        let sender = events.clone();
        let announce = move |id: &MinionId| sender.publish(|| Event::Revocation { id: id.clone() });
        Self {
            metrics,
            revocations: Revocations::new(announce).into(),
            audit,
            revoker: Arc::default(),
            sightings: OnceLock::new(),
            events,
            activity: Activity::new(Instant::now().into_std()),
            logged: FixedTable::new(TABLE_SLOTS),
            line_rates: Outcome::ALL.map(|_| Rate::new(LINE_RATE.0, LINE_RATE.1)),
            admissions: FixedTable::new(TABLE_SLOTS),
            other_request: std::sync::Once::new(),
        }
    }

    /// A cache over the key files of `store`, whose changes, hits and misses are recorded here.
    pub fn file_cache(&self, store: Store, capacity: u64) -> Arc<dyn NodeStore> {
        let (hits, misses) = (self.metrics.cache_hits.clone(), self.metrics.cache_misses.clone());
        let mut store = store.with_audit(Arc::clone(&self.audit));
        store.node = Some(Arc::clone(&self.revocations));
        let revoker = Arc::clone(&self.revoker);
        let cache = FileCache::new(store, capacity, hits, misses);
        Arc::new(cache.telling(move |id, key| revoker.served(id, key)))
    }

    pub fn other_request(&self, peer: Peer) {
        self.metrics.other_requests.inc();
        self.other_request.call_once(|| {
            tracing::warn!(
                address = %peer.address,
                "a minion asked for more than a sign-in, and gets no answer: saltgate hands out \
                 keys only, so point minions at a Salt master for pillar, files and jobs"
            );
        });
    }

    /// Notes a request that `id` has been proven to have sent: a sign of life between sign-ins.
    pub fn relayed(&self, id: &MinionId, peer: Peer) {
        if let Some(sightings) = self.sightings.get() {
            let (id, address) = (id.clone(), peer.address);
            let what = Sighting { id, address, outcome: REQUEST, fingerprint: None };
            sightings.add(what, peer.transport.name(), None, None);
        }
    }

    pub fn key_changed(&self, change: &Change) {
        let Some(folder) = change.action.target() else {
            return;
        };
        let (id, state) = (&change.id, folder.name());
        // A denied record can change without end, and its sign-in is logged anyway.
        if folder != Folder::Denied {
            tracing::info!(id = id.to_string(), state, "key stored");
        }
        self.events.publish(|| Event::Key { id: id.clone(), state: folder });
    }

    pub fn refused(&self, refusal: Refusal, address: IpAddr) {
        self.events.publish(|| Event::Unopened { refusal, address });
        if let Some(repeats) = self.is_news((refusal, address), Outcome::Refused) {
            tracing::info!(%address, reason = refusal.to_string(), repeats, "a request is refused");
        }
    }

    pub fn rotated(&self, cause: &'static str) {
        self.metrics.rotations.inc();
        tracing::info!(cause, "publish key rotated");
        self.events.publish(|| Event::Rotation { cause });
    }

    /// A rotation shuts revoked minions out, so it goes ahead even without its line.
    pub fn audit_rotation(&self, cause: &str, actor: &Actor) {
        if let Err(error) = self.audit.record(actor, AuditEvent::Rotation { cause: cause.into() }) {
            self.trouble("a rotation is missing from the audit log", &error);
        }
    }

    /// Logs a fault of ours that may come again at every sign-in, with its causes.
    pub fn trouble(&self, what: &'static str, error: &dyn Display) {
        if let Some(repeats) = self.is_news(what, Outcome::Failed) {
            tracing::error!(error = %format_args!("{error:#}"), repeats, "{what}");
        }
    }

    /// Whether to log `news` now, and if so how often it came unlogged.
    pub fn is_news(&self, news: impl Hash, kind: Outcome) -> Option<Option<u64>> {
        self.logged.with((news, kind), |logged| {
            let recent = logged.is_some_and(|(at, _)| at.elapsed() < QUIET);
            if recent || self.line_rates[kind.index()].take().is_err() {
                logged.iter_mut().for_each(|(_, repeats)| *repeats += 1);
                return None;
            }
            let before = logged.replace((Instant::now(), 0));
            Some(before.map(|(_, repeats)| repeats).filter(|&repeats| repeats > 0))
        })
    }

    /// Two hosts made from one image share an id and a key, and both get every job for it.
    fn watch_for_clone(&self, id: &MinionId, address: IpAddr) {
        let last = self.admissions.with(id, |last| last.replace((address, Instant::now())));
        if let Some((other, at)) = last
            && other != address
            && at.elapsed() < QUIET
            && self.is_news(id, Outcome::Accepted).is_some()
        {
            tracing::warn!(id = id.to_string(), %address, %other, "likely clone: one id and key at two addresses");
        }
    }
}
