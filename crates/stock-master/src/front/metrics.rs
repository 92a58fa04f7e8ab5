//! The metrics that a node has only in front of a master.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use saltgate_core::telemetry::metrics::{RelayMetrics, labelled, plain};
use saltgate_proto::fault::PassCause;

pub struct FrontMetrics {
    pub relay: RelayMetrics,
    /// In the order of [`Mode`](super::Mode).
    pub modes: [Gauge; 3],
    pub comparisons: Counter,
    pub answering: Gauge,
    /// In the order of `PassCause::ALL`.
    pub left_to_master: [Gauge; PassCause::ALL.len()],
    pub disagreements: Counter,
    pub dropped_bus_events: Counter,
    pub bus_backlog: Gauge,
    pub lease_lost: Gauge,
}

impl FrontMetrics {
    /// Registers every metric, at zero.
    pub fn register(registry: &mut Registry) -> Self {
        let relay = RelayMetrics::register(registry);
        let r = registry.sub_registry_with_prefix("saltgate");
        let mode = labelled(r, "mode", "mode", "1 for the mode that the settings ask for");
        Self {
            relay,
            modes: ["answer", "shadow", "pass"].map(mode),
            comparisons: plain(r, "shadow_comparisons", "Sign-ins compared in shadow mode"),
            left_to_master: PassCause::NAMES.map(labelled(
                r,
                "left_to_master",
                "cause",
                "1 while saltgate cannot judge some or all sign-ins, and passes them",
            )),
            answering: plain(
                r,
                "answering",
                "1 while saltgate answers sign-ins, 0 while it passes them",
            ),
            disagreements: plain(
                r,
                "shadow_disagreements",
                "Answers of the master's that differed",
            ),
            lease_lost: plain(r, "lease_lost", "1 while the redirect has lost its lease"),
            bus_backlog: plain(r, "bus_backlog", "Events that wait for the master's bus"),
            dropped_bus_events: plain(
                r,
                "dropped_bus_events",
                "Events that the master's bus did not take",
            ),
        }
    }
}
