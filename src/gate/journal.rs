//! Records each outcome once: in the metrics, as an event, and in a log that cannot be flooded.

use std::fmt::Display;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::Peer;
use crate::activity::Activity;
use crate::admission::{FixedTable, Rate};
use crate::audit::{Actor, Audit, Deed};
use crate::crypto::Fingerprint;
use crate::events::{Event, Events};
use crate::id::{MAX_ID_BYTES, MinionId};
use crate::metrics::Metrics;
use crate::outcome::{Outcome, ShedCause};
use crate::refusal::Refusal;
use crate::revoker::Inbox;
use crate::secrets::RotationCause;
use crate::sightings::{MASTER_SILENT, REQUEST, Sighting, Sightings};
use crate::store::{Change, Folder, KeyCache, Layout, Store};
use crate::text::Escaped;
use crate::wire::reply::Gist;
use crate::wire::request::SignIn;

/// The same news about the same minion is logged once in this time, with a count of repeats.
const QUIET: Duration = Duration::from_secs(60);
/// Lines a second for each outcome, and the burst before that applies.
const LINE_RATE: (u32, u32) = (5, 100);
const TABLE_SLOTS: usize = 16_384;

/// Is given a sign-in's outcome and its valid id.
pub type Witness = Arc<OnceLock<(Outcome, Option<MinionId>)>>;

/// Where all that happens is written down.
pub struct Journal {
    pub metrics: Arc<Metrics>,
    pub events: Events,
    pub activity: Activity,
    pub audit: Arc<Audit>,
    /// What sign-ins tell the revoker, and ask of it.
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

/// One request's record. If it is dropped before it is closed, the minion has left.
pub struct Entry<'a> {
    journal: &'a Journal,
    pub peer: Peer,
    pub arrived: Instant,
    pub id: Option<MinionId>,
    /// The start of an id that is not valid.
    bad_id: Option<Box<[u8]>>,
    version: Option<u8>,
    /// Of the offered key, if a history is kept.
    fingerprint: Option<Fingerprint>,
    /// Whether its key is pending and must wait for a person.
    pub(super) is_held: bool,
    /// What a stock master answered.
    passed_as: Option<Outcome>,
    /// Whether its reply is up to a stock master.
    is_with_master: AtomicBool,
    pub(super) witness: Option<Witness>,
    closed: bool,
}

impl Journal {
    pub fn new(metrics: Arc<Metrics>, audit: Arc<Audit>) -> Self {
        Self {
            metrics,
            audit,
            revoker: Arc::default(),
            sightings: OnceLock::new(),
            events: Events::default(),
            activity: Activity::new(Instant::now().into_std()),
            logged: FixedTable::new(TABLE_SLOTS),
            line_rates: Outcome::ALL.map(|_| Rate::new(LINE_RATE.0, LINE_RATE.1)),
            admissions: FixedTable::new(TABLE_SLOTS),
            other_request: std::sync::Once::new(),
        }
    }

    /// A cache over `store`, whose changes, hits and misses are recorded here.
    pub fn key_cache(&self, store: Store, capacity: u64) -> KeyCache {
        let (hits, misses) = (self.metrics.cache_hits.clone(), self.metrics.cache_misses.clone());
        let store = store.with_audit(Arc::clone(&self.audit)).of_daemon();
        let revoker = Arc::clone(&self.revoker);
        KeyCache::new(store, capacity, hits, misses).telling(move |id, key| revoker.served(id, key))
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
            let what = Sighting {
                id: id.clone(),
                address: peer.address,
                outcome: REQUEST,
                fingerprint: None,
            };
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

    pub fn revoked(&self, id: &MinionId) {
        self.events.publish(|| Event::Revocation { id: id.clone() });
    }

    /// The same for a change by this process. In a database the follower tells of every revocation,
    /// so this waits for it, and the events keep their order.
    pub fn revoked_here(&self, keys: &KeyCache, id: &MinionId) {
        match keys.store().database() {
            Some(_) => keys.catch_up(),
            // The revoker tells of every revocation in a stock master's folders.
            None if keys.store().disk().layout() == Layout::Flat => {}
            None => self.revoked(id),
        }
    }

    pub fn refused(&self, refusal: Refusal, address: IpAddr) {
        self.events.publish(|| Event::Unopened { refusal, address });
        if let Some(repeats) = self.is_news((refusal, address), Outcome::Refused) {
            tracing::info!(%address, reason = refusal.to_string(), repeats, "a request is refused");
        }
    }

    pub fn rotated(&self, cause: RotationCause) {
        self.metrics.rotations.inc();
        tracing::info!(cause = cause.name(), "publish key rotated");
        self.events.publish(|| Event::Rotation { cause: cause.name() });
    }

    /// A rotation shuts revoked minions out, so it goes ahead even without its line.
    pub fn audit_rotation(&self, cause: &str, actor: &Actor) {
        if let Err(error) = self.audit.record(actor, Deed::Rotation { cause: cause.into() }) {
            self.trouble("a rotation is missing from the audit log", &error);
        }
    }

    /// Logs a fault of ours that may come again at every sign-in.
    pub fn trouble(&self, what: &'static str, error: &dyn Display) {
        if let Some(repeats) = self.is_news(what, Outcome::Failed) {
            tracing::error!(%error, repeats, "{what}");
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

impl<'a> Entry<'a> {
    pub fn open(journal: &'a Journal, peer: Peer) -> Self {
        journal.metrics.requests.inc();
        let arrived = Instant::now();
        let (id, bad_id, version, fingerprint, passed_as, witness) = Default::default();
        Self {
            journal,
            peer,
            arrived,
            id,
            bad_id,
            version,
            fingerprint,
            passed_as,
            witness,
            is_held: false,
            is_with_master: false.into(),
            closed: false,
        }
    }

    pub fn describe(&mut self, request: &SignIn<'_>, id: Option<&MinionId>) {
        self.version = Some(request.version);
        self.id = id.cloned();
        self.fingerprint =
            self.journal.sightings.get().and_then(|_| Fingerprint::of_file(request.public_key));
        self.bad_id = id.is_none().then(|| request.id[..request.id.len().min(MAX_ID_BYTES)].into());
    }

    pub fn close(mut self, outcome: Outcome, reason: Option<&dyn Display>) {
        self.record(outcome, reason);
    }

    /// From now on, a missing reply is the stock master's, and no sign of load on saltgate.
    pub fn waits_for_master(&self) {
        self.is_with_master.store(true, Relaxed);
    }

    /// Closes a sign-in that a stock master answered.
    pub fn close_passed(mut self, answer: Gist) {
        self.passed_as = match answer {
            Gist::Accepted => Some(Outcome::Accepted),
            Gist::Pending => Some(Outcome::Pending),
            Gist::Refused => Some(Outcome::Refused),
            Gist::Full => Some(Outcome::Full),
            Gist::Complaint => None,
        };
        self.record(Outcome::Passed, None);
    }

    pub fn claimed_id(&self) -> Option<&[u8]> {
        self.id.as_ref().map(|id| id.as_str().as_bytes()).or(self.bad_id.as_deref())
    }

    fn record(&mut self, outcome: Outcome, reason: Option<&dyn Display>) {
        self.closed = true;
        let (journal, peer) = (self.journal, self.peer);
        let cause = if let Outcome::Shed(cause) = outcome { Some(cause.name()) } else { None };
        let reason = reason.or(cause.as_ref().map(|cause| cause as _));
        journal.metrics.count(outcome);
        self.witness.as_ref().map(|witness| witness.set((outcome, self.id.clone())));
        let is_signed = !matches!(outcome, Outcome::Shed(_) | Outcome::Malformed | Outcome::TooOld);
        let now = Instant::now();
        let latency = is_signed.then(|| now - self.arrived);
        latency.inspect(|latency| journal.metrics.latency.observe(latency.as_secs_f64()));
        journal.activity.count(now.into_std(), peer.address, outcome, latency);
        if let (Outcome::Pending, Some(id)) = (outcome, &self.id) {
            journal.activity.note_waiting(id, peer.address);
        }
        journal.events.publish(|| Event::SignIn {
            outcome,
            id: self.claimed_id().map(|id| String::from_utf8_lossy(id).into()),
            minion: self.id.clone(),
            address: peer.address,
            transport: peer.transport.name(),
            version: self.version,
            held: self.is_held && outcome == Outcome::Pending,
            reason: reason.map(ToString::to_string),
        });
        if let (Outcome::Accepted, Some(id)) = (outcome, &self.id) {
            journal.watch_for_clone(id, peer.address);
        }
        let is_unanswered = self.is_with_master.load(Relaxed)
            && matches!(outcome, Outcome::Shed(ShedCause::Expired | ShedCause::Abandoned));
        let remembered = if is_unanswered { Some(&MASTER_SILENT as _) } else { reason };
        self.remember(self.passed_as.unwrap_or(outcome), remembered);
        self.log(outcome, reason);
    }

    fn remember(&self, outcome: Outcome, reason: Option<&dyn Display>) -> Option<()> {
        let sightings = self.journal.sightings.get()?;
        let id = self.id.clone().or_else(|| MinionId::stored(self.bad_id.as_ref()?).ok())?;
        let (address, outcome, fingerprint) = (self.peer.address, outcome.name(), self.fingerprint);
        let (transport, reason) = (self.peer.transport.name(), reason.map(ToString::to_string));
        sightings.add(
            Sighting { id, address, outcome, fingerprint },
            transport,
            self.version,
            reason,
        );
        Some(())
    }

    fn log(&self, outcome: Outcome, reason: Option<&dyn Display>) {
        let (journal, id, address) = (self.journal, self.claimed_id(), self.peer.address);
        let repeats = match outcome {
            Outcome::Accepted | Outcome::Passed | Outcome::Shed(ShedCause::Abandoned) => None,
            // Overload is one piece of news, however many minions it touches.
            Outcome::Shed(_) => journal.is_news((), outcome),
            _ => journal.is_news((id, address), outcome),
        };
        // The level of a line has to be a constant. Ids go in as strings, which the log quotes.
        macro_rules! line {
            ($level:ident) => {
                tracing::$level!(
                    outcome = outcome.name(),
                    id = id.map(|id| Escaped(id).to_string()),
                    %address,
                    transport = self.peer.transport.name(),
                    version = self.version,
                    reason = reason.map(ToString::to_string),
                    repeats = repeats.flatten(),
                    "sign-in"
                )
            };
        }
        match outcome {
            _ if repeats.is_none() => line!(debug),
            Outcome::Pending | Outcome::Rejected => line!(info),
            Outcome::Retry | Outcome::Failed => line!(error),
            _ => line!(warn),
        }
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        match (self.closed, std::thread::panicking()) {
            (true, _) => {}
            (false, true) => self.record(Outcome::Failed, Some(&"the sign-in panicked")),
            // The minion's time was up, which is a sign of overload.
            (false, false) if self.arrived.elapsed() >= super::sign_in::BRIEF_WAIT => {
                self.record(Outcome::Shed(ShedCause::Expired), None);
            }
            (false, false) => self.record(Outcome::Shed(ShedCause::Abandoned), None),
        }
    }
}
