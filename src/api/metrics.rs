//! The gate's metrics in a host's registry.

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;

use super::gate::Shared;
use crate::gate::Service;
use crate::metrics::{Metrics, RequestMetrics};
use crate::store::{Census, Folder};

pub(super) struct HostMetrics {
    pub(super) common: Arc<Metrics>,
    pub(super) requests: RequestMetrics,
    gauges: Arc<Gauges>,
}

/// Writes nothing itself. A registry asks it before its sub-registries, which hold the gauges.
struct Gauges {
    gate: OnceLock<Weak<Shared>>,
    censuses: Mutex<[Census; 4]>,
}

impl HostMetrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let common = Arc::new(Metrics::register(registry));
        let metrics =
            Self { requests: RequestMetrics::register(registry), ..Self::unlisted(common) };
        registry.register_collector(Box::new(Arc::clone(&metrics.gauges)));
        metrics
    }

    /// Adds to `common` what no registry shows.
    pub(super) fn unlisted(common: Arc<Metrics>) -> Self {
        let gauges =
            Gauges { gate: OnceLock::new(), censuses: Folder::ALL.map(Census::new).into() };
        let requests = RequestMetrics::register(&mut Registry::default());
        Self { common, requests, gauges: gauges.into() }
    }

    pub(super) fn follow(&self, gate: &Arc<Shared>) {
        let _ = self.gauges.gate.set(Arc::downgrade(gate));
    }
}

impl Collector for Gauges {
    fn encode(&self, _: DescriptorEncoder<'_>) -> fmt::Result {
        if let Some(gate) = self.gate.get().and_then(Weak::upgrade) {
            let ports: Vec<_> = gate.ports.lock().iter().filter_map(Weak::upgrade).collect();
            let connections = ports.iter().map(|port| port.connections());
            let service: &dyn Service = &*gate.core;
            service.set_gauges(connections, &mut self.censuses.lock());
        }
        Ok(())
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}
