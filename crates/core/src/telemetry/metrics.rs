//! Every metric's name, labels and help text. No label ever holds an id or an address.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use saltgate_proto::crypto::Backend;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::outcome::Outcome;
use saltgate_proto::refusal::Refusal;

/// In seconds: from one RSA operation up to a minion's timeout.
const BUCKETS: [f64; 13] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0];

/// Handles on the metrics, resolved once, so that counting takes no lookup.
pub struct Metrics {
    pub requests: Counter,
    pub other_requests: Counter,
    outcomes: [(Counter, Option<Counter>); Outcome::ALL.len()],
    pub latency: Histogram,
    pub queue_wait: Histogram,
    pub queue_depth: Gauge,
    pub replies_built: Counter,
    /// In the order of `Backend::ALL`.
    rsa_backends: [Gauge; Backend::ALL.len()],
    pub rsa_faults: Counter,
    pub cache_hits: Counter,
    pub cache_misses: Counter,
    /// In the order of `Folder::ALL`.
    pub keys: [Gauge; 4],
    pub rotations: Counter,
    pub is_rekeying: Gauge,
    /// On the old key, on the new one, and unknown.
    pub pins: [Gauge; 3],
    pub rescued_pillars: Counter,
    pub database_lost: Gauge,
    /// In the order of `Cause::NAMES`.
    faults: [Gauge; Cause::NAMES.len()],
    pub pushed_out: Counter,
    pub connections: Gauge,
    pub max_connections: Gauge,
    pub closed_idle: Counter,
    pub closed_slow: Counter,
    pub closed_malformed: Counter,
    pub closed_over_budget: Counter,
    pub closed_tls: Counter,
    pub closed_proxy: Counter,
    pub rsa_restarts: Counter,
    pub key_writer_restarts: Counter,
    pub listener_restarts: Counter,
    pub connection_panics: Counter,
    pub dropped_events: Counter,
    pub history_dropped: Counter,
    pub reloads_applied: Counter,
    pub reloads_refused: Counter,
    pub admitted_tokens: Counter,
    pub unknown_tokens: Counter,
    pub expired_tokens: Counter,
    pub spent_tokens: Counter,
    pub mismatched_tokens: Counter,
    pub admitted_joins: Counter,
    pub refused_joins: Counter,
    pub hook_answers: Counter,
    pub hook_failures: Counter,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let r = registry.sub_registry_with_prefix("saltgate");
        let outcome =
            labelled(r, "sign_ins", "outcome", "Sign-in requests, by what became of them");
        let shed = labelled(r, "shed", "cause", "Sign-ins dropped without a reply, by cause");
        let cache = labelled(r, "key_cache_lookups", "result", "Lookups of a stored key");
        let keys = labelled(r, "keys", "state", "Minion keys in the store");
        let closed = labelled(r, "closed_connections", "cause", "Connections that saltgate closed");
        let restarts = labelled(r, "worker_restarts", "worker", "Panics that were survived");
        let reloads = labelled(r, "reloads", "result", "Attempts to read the settings again");
        let backend = labelled(r, "rsa_backend", "backend", "1 for the RSA back end in use");
        let tokens =
            labelled(r, "join_tokens", "result", "Tokens offered with a new or pending key");
        let joins = labelled(r, "joins", "result", "Proofs offered with a new or pending key");
        let calls = labelled(r, "hook_calls", "result", "Questions for the policy hook");
        let pins = labelled(
            r,
            "rekey_minions",
            "pin",
            "Accepted minions, by the master key that they pin",
        );
        let fault =
            labelled(r, "fault", "cause", "1 while minions cannot sign in, enrol or return jobs");
        let mut seconds = |name, help| {
            let histogram = Histogram::new(BUCKETS);
            r.register(name, help, histogram.clone());
            histogram
        };
        Self {
            latency: seconds("sign_in_duration_seconds", "Time from a request to its signed reply"),
            queue_wait: seconds("queue_wait_seconds", "Time spent waiting for an RSA thread"),
            requests: plain(r, "sign_in_requests", "Sign-in requests received, malformed ones too"),
            other_requests: plain(r, "other_requests", "Requests that only a master can answer"),
            outcomes: Outcome::ALL.map(|each| match each {
                Outcome::Shed(cause) => (outcome(each.name()), Some(shed(cause.name()))),
                _ => (outcome(each.name()), None),
            }),
            queue_depth: plain(r, "queue_depth", "Sign-ins waiting for an RSA thread"),
            replies_built: plain(r, "replies_built", "Sign-ins that an RSA thread worked on"),
            rsa_backends: Backend::ALL.map(|each| backend(each.name())),
            rsa_faults: plain(r, "rsa_faults", "Results of vector RSA that failed their check"),
            cache_hits: cache("hit"),
            cache_misses: cache("miss"),
            keys: ["accepted", "pending", "rejected", "denied"].map(keys),
            rotations: plain(r, "rotations", "Changes of the publish key"),
            is_rekeying: plain(r, "rekey_under_way", "1 while the master key is being changed"),
            pins: ["old", "new", "unknown"].map(pins),
            rescued_pillars: plain(
                r,
                "rekey_rescues",
                "Pillar requests that got an error, since the minion pins the other key",
            ),
            database_lost: plain(r, "database_lost", "1 while this node has lost its database"),
            faults: Cause::NAMES.map(fault),
            pushed_out: plain(r, "pushed_out_keys", "Pending keys of a flood that were deleted"),
            connections: plain(r, "connections", "Open minion connections"),
            max_connections: plain(r, "max_connections", "The most minion connections at once"),
            closed_idle: closed("idle"),
            closed_slow: closed("slow"),
            closed_malformed: closed("malformed"),
            closed_over_budget: closed("over_budget"),
            closed_tls: closed("tls"),
            closed_proxy: closed("proxy"),
            rsa_restarts: restarts("rsa"),
            key_writer_restarts: restarts("key_writer"),
            listener_restarts: restarts("listener"),
            connection_panics: restarts("connection"),
            dropped_events: plain(r, "dropped_events", "Events that a slow subscriber missed"),
            history_dropped: plain(
                r,
                "history_dropped",
                "Requests that the history could not take",
            ),
            reloads_applied: reloads("applied"),
            reloads_refused: reloads("refused"),
            admitted_tokens: tokens("admitted"),
            unknown_tokens: tokens("unknown"),
            expired_tokens: tokens("expired"),
            spent_tokens: tokens("spent"),
            mismatched_tokens: tokens("mismatched"),
            admitted_joins: joins("admitted"),
            refused_joins: joins("refused"),
            hook_answers: calls("answered"),
            hook_failures: calls("failed"),
        }
    }

    pub fn show_faults(&self, causes: &[Cause], faults: &[Fault]) {
        for &cause in causes {
            self.faults[cause as usize].set(faults.iter().any(|it| it.cause == cause).into());
        }
    }

    pub fn show_backend(&self, backend: Backend) {
        for (each, gauge) in Backend::ALL.into_iter().zip(&self.rsa_backends) {
            gauge.set((each == backend).into());
        }
    }

    pub fn count(&self, outcome: Outcome) {
        let (total, by_cause) = &self.outcomes[outcome.index()];
        total.inc();
        by_cause.as_ref().map(Counter::inc);
    }

    pub fn counted(&self, outcome: Outcome) -> u64 {
        let (total, by_cause) = &self.outcomes[outcome.index()];
        by_cause.as_ref().unwrap_or(total).get()
    }
}

/// The metrics of a node that opens requests for the program that it is part of.
#[derive(Clone)]
pub struct RequestMetrics {
    pub opened: Counter,
    refused: [Counter; Refusal::ALL.len()],
}

impl RequestMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let r = registry.sub_registry_with_prefix("saltgate");
        let refused = labelled(r, "unopened_requests", "cause", "Requests that were not believed");
        Self {
            opened: plain(r, "opened_requests", "Requests whose sender was proven"),
            refused: Refusal::ALL.map(|refusal| refused(refusal.name())),
        }
    }

    pub fn count(&self, refusal: Refusal) {
        self.refused[refusal as usize].inc();
    }
}

/// Registers a metric without labels.
pub fn plain<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub type Labelled<M> = Family<[(&'static str, &'static str); 1], M>;

/// Registers a family with one label, and gives a way to get the member for each value.
pub fn labelled<M: Clone + Default>(
    registry: &mut Registry,
    name: &str,
    label: &'static str,
    help: &str,
) -> impl Fn(&'static str) -> M + use<M>
where
    Labelled<M>: Metric,
{
    let family: Labelled<M> = plain(registry, name, help);
    move |value| family.get_or_create_owned(&[(label, value)])
}

#[derive(Clone)]
pub struct RelayMetrics {
    /// In the order of `relay::Class::ALL`.
    pub relayed: [Counter; 5],
    pub refused: Counter,
    pub dropped_full: Counter,
    pub dropped_abandoned: Counter,
    pub dropped_duplicate: Counter,
    pub dropped_unanswered: Counter,
    pub waiting: Gauge,
    pub waiting_bytes: Gauge,
}

impl RelayMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let r = registry.sub_registry_with_prefix("saltgate");
        let relayed = labelled(r, "relayed", "class", "Requests sent to the master");
        let dropped =
            labelled(r, "relay_dropped", "cause", "Requests with no reply from the master");
        Self {
            relayed: ["return", "sign_in", "ordinary", "pillar", "unproven"].map(relayed),
            refused: dropped("refused"),
            dropped_full: dropped("queue_full"),
            dropped_abandoned: dropped("abandoned"),
            dropped_duplicate: dropped("duplicate"),
            dropped_unanswered: dropped("unanswered"),
            waiting: plain(r, "relay_requests", "Requests waiting for the master or with it"),
            waiting_bytes: plain(r, "relay_request_bytes", "The size of those requests"),
        }
    }
}
