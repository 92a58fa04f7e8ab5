//! The daemon's server inside the test's process, where faults can be injected.

use std::net::SocketAddr;

use saltgate::internal::{Config, Server};
use saltgate_core::sign_in::TestHooks;
use saltgate_core::telemetry::metrics::Metrics;
use saltgate_proto::outcome::Outcome;
use tokio::runtime::Runtime;

use super::State;

pub struct Embedded {
    pub address: SocketAddr,
    pub server: Server,
    pub runtime: Runtime,
}

impl Embedded {
    pub fn start(state: &State, hooks: TestHooks) -> Self {
        Self::start_with(Self::config(state).unwrap(), hooks)
    }

    pub fn start_with(config: Config, hooks: TestHooks) -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        // Idle threads end soon, so that a count of threads settles.
        builder.thread_keep_alive(std::time::Duration::from_millis(200));
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let server = runtime.block_on(async { Server::start(config, hooks) });
        let server = server.unwrap();
        Self { address: server.addresses[0], server, runtime }
    }

    /// The state's settings, with a free loopback port.
    pub fn config(state: &State) -> anyhow::Result<Config> {
        let config = Config::load(Some(&state.config_file()))?;
        Ok(Config { state_dir: Some(state.dir()), listen: vec!["127.0.0.1:0".into()], ..config })
    }

    pub fn metrics(&self) -> &Metrics {
        self.server.auth().unwrap().metrics()
    }

    pub fn counted(&self, outcome: Outcome) -> u64 {
        self.metrics().counted(outcome)
    }
}
