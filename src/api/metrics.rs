//! The gate's metrics in a host's registry.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;
use saltgate_core::state::Folder;
use saltgate_core::store::KeyCount;
use saltgate_core::telemetry::metrics::{Metrics, RequestMetrics};

use super::gate::Shared;

pub(super) struct HostMetrics {
    pub(super) common: Arc<Metrics>,
    pub(super) requests: RequestMetrics,
    pub(super) gauges: Arc<Gauges>,
}

/// Writes nothing itself. A registry asks it before its sub-registries, which hold the gauges.
pub(super) struct Gauges {
    pub(super) gate: OnceLock<Weak<Shared>>,
    key_counts: Mutex<[KeyCount; 4]>,
}

impl HostMetrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let common = Arc::new(Metrics::register(registry));
        let requests = RequestMetrics::register(registry);
        let key_counts = Folder::ALL.map(KeyCount::new).into();
        let gauges = Arc::new(Gauges { gate: OnceLock::new(), key_counts });
        registry.register_collector(Box::new(Arc::clone(&gauges)));
        Self { common, requests, gauges }
    }
}

impl Collector for Gauges {
    fn encode(&self, _: DescriptorEncoder<'_>) -> fmt::Result {
        if let Some(gate) = self.gate.get().and_then(Weak::upgrade) {
            let ports: Vec<_> = gate.ports.lock().iter().filter_map(Weak::upgrade).collect();
            let connections = ports.iter().map(|port| port.connections());
            gate.node.set_gauges(connections, &mut self.key_counts.lock());
        }
        Ok(())
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}
