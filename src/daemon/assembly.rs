//! Makes the daemon's node from the settings, and gives it new ones.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{bail, ensure};
use prometheus_client::registry::Registry;
use saltgate_core::audit::Audit;
use saltgate_core::autosign::Autosign;
use saltgate_core::mirror::SharedStore;
use saltgate_core::node::{Destination, Node};
use saltgate_core::sign_in::{Auth, TestHooks};
use saltgate_core::state::Disk;
use saltgate_core::telemetry::Telemetry;
use saltgate_core::telemetry::metrics::{Metrics, RelayMetrics};
use saltgate_core::tls::{SharedTls, Tls};
use saltgate_postgres::masters::MastersDatabase;
use saltgate_stock_master::front::{Front, FrontMetrics};

use crate::config::Config;
use crate::history::HistoryLocation;
use crate::host::sockets::PortUse;

/// A node, and what its key holder can do besides.
#[derive(Clone)]
pub struct Assembly {
    pub node: Node,
    pub history: HistoryLocation,
    /// What signs minions in, if the keys are saltgate's own.
    pub auth: Option<Arc<Auth>>,
    /// Otherwise, what follows the stock master.
    pub front: Option<Arc<Front>>,
    _claim: Option<Arc<File>>,
    pub tls: SharedTls,
}

impl Assembly {
    /// For a daemon that listens on `addresses`. The master need not be running.
    pub(super) fn start(
        config: &Config,
        addresses: &[SocketAddr],
        registry: &mut Registry,
        hooks: TestHooks,
    ) -> anyhow::Result<Self> {
        config.check_admission()?;
        let tls = SharedTls::default();
        let metrics = Arc::new(Metrics::register(registry));
        if let Some(settings) = config.front(addresses) {
            let disk = Disk::create_state(&config.state_dir(), None)?;
            let (_claim, disk) = (Some(disk.claim()?.into()), Arc::new(disk.following_its_name()?));
            let (database, history, telemetry) = match config.database() {
                Some(database) => {
                    let (database, telemetry) = MastersDatabase::open(&database, disk, metrics)?;
                    let history = HistoryLocation::with_keys(database.keys().store());
                    (Some(database as Arc<dyn SharedStore>), history, telemetry)
                }
                None => {
                    disk.ensure_not_joined()?;
                    let history = HistoryLocation::in_folder(Arc::clone(&disk));
                    (None, history, Telemetry::new(metrics, Audit::new(disk)).into())
                }
            };
            let metrics = FrontMetrics::register(registry);
            let front =
                Arc::new(Front::start(settings, telemetry, metrics, tls.clone(), database)?);
            let destination = Destination::Relay(Arc::clone(front.relay()));
            let node = Node { holder: front.clone(), destination };
            return Ok(Self { node, history, auth: None, front: Some(front), _claim, tls });
        }
        *tls.write() = config.tls.as_ref().map(Tls::load).transpose()?;
        let upstream = config.upstream();
        let target = upstream.as_ref().map(|it| it.target(addresses)).transpose()?;
        let auth = config.start_auth(None, metrics, hooks)?;
        let destination = upstream.zip(target).map_or(Destination::None, |(upstream, target)| {
            let metrics = RelayMetrics::register(registry);
            Destination::Relay(upstream.relay(target, metrics, auth.telemetry().clone()).into())
        });
        let history = HistoryLocation::with_keys(auth.keys().store());
        let node = Node { holder: auth.clone(), destination };
        Ok(Self { node, history, auth: Some(auth), front: None, _claim: None, tls })
    }

    /// Puts new settings in force, or after an error none.
    pub(super) fn reload(&self, config: &Config, addresses: &[SocketAddr]) -> anyhow::Result<()> {
        config.check_admission()?;
        let auth = match (&self.auth, &self.front, config.front(addresses)) {
            (Some(auth), _, None) => auth,
            (_, Some(front), Some(settings)) => return front.reload(settings),
            _ => bail!("setting or removing salt_config takes a restart"),
        };
        let target = config.upstream().map(|it| it.target(addresses)).transpose()?;
        let relay = self.node.relay();
        ensure!(
            target.is_some() == relay.is_some(),
            "setting or removing upstream takes a restart"
        );
        let (rules, loaded) = (config.rules(), config.tls.as_ref().map(Tls::load).transpose()?);
        let disk = auth.store().disk();
        Autosign::new(&rules.autosign, disk.owner(), disk.path()).check()?;
        auth.set_rules(rules);
        *self.tls.write() = loaded;
        relay.zip(target).into_iter().for_each(|(relay, target)| relay.set_target(target));
        Ok(())
    }
}

/// How many other hosts are connected to a stock master's own port, and one of them.
pub(super) fn strangers(port: u16) -> Option<(usize, IpAddr)> {
    // A second listener is saltgate, at another address. Its minions would be counted too.
    PortUse::of(port).ok().filter(|usage| usage.listeners.len() == 1)?.strangers
}
