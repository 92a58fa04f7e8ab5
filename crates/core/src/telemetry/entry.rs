//! The record of one sign-in, from its arrival to its one outcome.

use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::{MAX_ID_BYTES, MinionId};
use saltgate_proto::outcome::{Outcome, ShedCause};
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::reply::ReplyKind;
use saltgate_proto::wire::request::SignIn;
use tokio::time::Instant;

use super::Telemetry;
use super::events::Event;
use super::sightings::{MASTER_SILENT, Sighting};
use crate::tls::ClientChain;

/// Just under Salt's default `auth_timeout`. An admission rule and a throttled minion get this
/// long. Any other sign-in waits for as long as its minion does: one that gives up hangs up or
/// resends, and either cancels it.
pub const BRIEF_WAIT: Duration = Duration::from_millis(4500);

/// Is given a sign-in's outcome and its valid id.
pub type OutcomeSlot = Arc<OnceLock<(Outcome, Option<MinionId>)>>;

/// One request's record. If it is dropped before it is closed, the minion has left.
pub struct SignInRecord<'a> {
    telemetry: &'a Telemetry,
    pub peer: Peer,
    /// What the minion has shown in a TLS handshake, until that is looked at.
    pub client_chain: Option<ClientChain>,
    pub arrived: Instant,
    pub id: Option<MinionId>,
    /// The start of an id that is not valid.
    bad_id: Option<Box<[u8]>>,
    version: Option<u8>,
    /// Of the offered key, if a history is kept.
    fingerprint: Option<Fingerprint>,
    /// Whether its key is pending and must wait for a person.
    pub(crate) is_held: bool,
    /// What the master behind this node answered.
    passed_as: Option<Outcome>,
    /// Whether its reply is up to that master.
    is_with_master: AtomicBool,
    pub outcome_slot: Option<OutcomeSlot>,
    closed: bool,
}

impl<'a> SignInRecord<'a> {
    pub fn open(telemetry: &'a Telemetry, peer: Peer) -> Self {
        telemetry.metrics.requests.inc();
        Self {
            telemetry,
            peer,
            client_chain: None,
            arrived: Instant::now(),
            id: None,
            bad_id: None,
            version: None,
            fingerprint: None,
            passed_as: None,
            outcome_slot: None,
            is_held: false,
            is_with_master: false.into(),
            closed: false,
        }
    }

    pub fn describe(&mut self, request: &SignIn<'_>, id: Option<&MinionId>) {
        self.version = Some(request.version);
        self.id = id.cloned();
        self.fingerprint =
            self.telemetry.sightings.get().and_then(|_| Fingerprint::of_file(request.public_key));
        self.bad_id = id.is_none().then(|| request.id[..request.id.len().min(MAX_ID_BYTES)].into());
    }

    pub fn close(mut self, outcome: Outcome, reason: Option<&dyn Display>) {
        self.record(outcome, reason);
    }

    /// From now on, a missing reply is the master's, and no sign of load on saltgate.
    pub fn waits_for_master(&self) {
        self.is_with_master.store(true, Relaxed);
    }

    pub fn close_passed(mut self, answer: ReplyKind) {
        self.passed_as = match answer {
            ReplyKind::Accepted => Some(Outcome::Accepted),
            ReplyKind::Pending => Some(Outcome::Pending),
            ReplyKind::Refused => Some(Outcome::Refused),
            ReplyKind::Full => Some(Outcome::Full),
            ReplyKind::Complaint => None,
        };
        self.record(Outcome::Passed, None);
    }

    pub fn claimed_id(&self) -> Option<&[u8]> {
        self.id.as_ref().map(|id| id.as_str().as_bytes()).or(self.bad_id.as_deref())
    }

    fn record(&mut self, outcome: Outcome, reason: Option<&dyn Display>) {
        self.closed = true;
        let (telemetry, peer) = (self.telemetry, self.peer);
        let cause = if let Outcome::Shed(cause) = outcome { Some(cause.name()) } else { None };
        let reason = reason.or(cause.as_ref().map(|cause| cause as _));
        telemetry.metrics.count(outcome);
        self.outcome_slot.as_ref().map(|outcome_slot| outcome_slot.set((outcome, self.id.clone())));
        let is_signed = !matches!(outcome, Outcome::Shed(_) | Outcome::Malformed | Outcome::TooOld);
        let now = Instant::now();
        let latency = is_signed.then(|| now - self.arrived);
        latency.inspect(|latency| telemetry.metrics.latency.observe(latency.as_secs_f64()));
        telemetry.activity.count(now.into_std(), peer.address, outcome, latency);
        if let (Outcome::Pending, Some(id)) = (outcome, &self.id) {
            telemetry.activity.note_waiting(id, peer.address);
        }
        telemetry.events.publish(|| Event::SignIn {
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
            telemetry.watch_for_clone(id, peer.address);
        }
        let is_unanswered = self.is_with_master.load(Relaxed)
            && matches!(outcome, Outcome::Shed(ShedCause::Expired | ShedCause::Abandoned));
        let remembered = if is_unanswered { Some(&MASTER_SILENT as _) } else { reason };
        self.remember(self.passed_as.unwrap_or(outcome), remembered);
        self.log(outcome, reason);
    }

    fn remember(&self, outcome: Outcome, reason: Option<&dyn Display>) -> Option<()> {
        let sightings = self.telemetry.sightings.get()?;
        let id = self.id.clone().or_else(|| MinionId::stored(self.bad_id.as_ref()?).ok())?;
        let (address, outcome, fingerprint) = (self.peer.address, outcome.name(), self.fingerprint);
        let (transport, reason) = (self.peer.transport.name(), reason.map(ToString::to_string));
        let what = Sighting { id, address, outcome, fingerprint };
        sightings.add(what, transport, self.version, reason);
        Some(())
    }

    fn log(&self, outcome: Outcome, reason: Option<&dyn Display>) {
        let (telemetry, id, address) = (self.telemetry, self.claimed_id(), self.peer.address);
        let repeats = match outcome {
            Outcome::Accepted | Outcome::Passed | Outcome::Shed(ShedCause::Abandoned) => None,
            // Overload is one piece of news, however many minions it touches.
            Outcome::Shed(_) => telemetry.is_news((), outcome),
            _ => telemetry.is_news((id, address), outcome),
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

impl Drop for SignInRecord<'_> {
    fn drop(&mut self) {
        match (self.closed, std::thread::panicking()) {
            (true, _) => {}
            (false, true) => self.record(Outcome::Failed, Some(&"the sign-in panicked")),
            // The minion's time was up, which is a sign of overload.
            (false, false) if self.arrived.elapsed() >= BRIEF_WAIT => {
                self.record(Outcome::Shed(ShedCause::Expired), None);
            }
            (false, false) => self.record(Outcome::Shed(ShedCause::Abandoned), None),
        }
    }
}
