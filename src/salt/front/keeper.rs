//! Follows the master through its restarts, off the threads that serve minions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};

use super::era::Era;
use super::{FrontSettings, Mode, Shared};
use crate::audit::{Actor, By};
use crate::relay::{self, Target};
use crate::salt::engine::Engine;
use crate::salt::outside::OutsideChanges;
use crate::salt::rotation::{self, Revocations};
use crate::salt::settings::MasterSettings;
use crate::secrets::RotationCause;
use crate::store::{Disk, Folder};
use crate::transport::{ClientCertificates, Tls};

/// How often to try again while the master runs and something else is in the way.
const RETRY: Duration = Duration::from_secs(10);
const PROBE_DEADLINE: Duration = Duration::from_secs(1);

/// What only the keeping thread, or a reload, touches.
pub(super) struct Keeper {
    own: FrontSettings,
    revocations: Option<Revocations>,
    outside: Option<OutsideChanges>,
    /// A digest of the publish key that the engine last gave.
    publish_key: Option<[u8; 32]>,
    /// The id of the master that was last heard from.
    master_id: Option<String>,
    /// Whether the last attempt to take on the master's address and certificates failed.
    astray: bool,
}

/// How minions reach saltgate, and how saltgate reaches the master.
pub(super) fn endpoints(
    own: &FrontSettings,
    master: &MasterSettings,
    engine: Option<&Engine>,
) -> anyhow::Result<(Option<Tls>, Target)> {
    let address = address(master)?;
    ensure!(
        !Target::loops_back(address, &own.addresses),
        "the master's request port is {}, where saltgate listens; move it with `saltgate salt-setup`",
        address.port()
    );
    let connector = master.tls.as_ref().map(|tls| {
        let (certfile, keyfile) =
            own.relay_identity.clone().unwrap_or((tls.certfile.clone(), tls.keyfile.clone()));
        // A certificate vouches for every minion, so it is shown only while saltgate asks of
        // them what the running master would.
        let differs = |engine: &Engine| {
            master.differences(&engine.hello.settings).iter().any(|name| name == "ssl")
        };
        let vouches =
            tls.client_certificates == ClientCertificates::Required && !engine.is_some_and(differs);
        relay::tls::connector(&tls.certfile, vouches.then_some((&certfile, &keyfile)))
    });
    let tls = master.tls.as_ref().map(Tls::load).transpose().context("the master's ssl setting")?;
    Ok((tls, Target { address, transport: master.transport, tls: connector.transpose()? }))
}

fn address(master: &MasterSettings) -> anyhow::Result<SocketAddr> {
    let context = || format!("the master's interface {:?} is not an address", master.interface);
    let host = master.interface.trim_matches(['[', ']']);
    let mut address = (host, master.ret_port)
        .to_socket_addrs()
        .with_context(context)?
        .min_by_key(SocketAddr::is_ipv6)
        .with_context(context)?;
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    Ok(address)
}

pub(super) fn connect(settings: &MasterSettings) -> Result<Arc<Engine>, String> {
    Engine::connect(&settings.sock_dir).map(Arc::new).map_err(|error| {
        format!(
            "the engine does not answer ({error}); start the master, after `saltgate salt-setup`"
        )
    })
}

/// Says what saltgate does with sign-ins in this era, and why.
pub(super) fn announce(shared: &Shared, era: &Era) {
    era.settings.log_other_transports();
    shared.metrics.answering.set(era.gate.is_some().into());
    let salt = era.engine.as_ref().map(|engine| engine.hello.salt.as_str());
    match (&era.obstacle, era.mode) {
        (Some(reason), _) => {
            tracing::warn!(mode = era.mode.name(), reason, "passing sign-ins to the master")
        }
        (None, Mode::Answer) => tracing::info!(salt, "answering sign-ins for the master"),
        (None, mode) => tracing::info!(mode = mode.name(), salt, "passing sign-ins to the master"),
    }
}

impl Keeper {
    pub(super) fn new(own: FrontSettings) -> Self {
        Self {
            own,
            revocations: None,
            outside: None,
            publish_key: None,
            master_id: None,
            astray: false,
        }
    }

    /// Does whatever is due, and gives the next era if this one is over.
    pub(super) fn tick(&mut self, shared: &Shared, era: &Era) -> Option<Era> {
        if let Some(engine) = &era.engine {
            // This finds an engine that has hung, and keeps the key for older minions' requests.
            if let Some(Ok(key)) =
                era.obstacle.is_none().then(|| engine.publish_key(Instant::now()))
            {
                let digest = Sha256::digest(key.expose()).into();
                if self.publish_key.replace(digest).is_some_and(|last| last != digest) {
                    shared
                        .journal
                        .audit_rotation(RotationCause::Master.name(), &Actor::new(By::Outside));
                }
            }
        }
        era.count_if_passing();
        self.rotate_after_revocations(shared, era, false);
        self.audit_outside_changes(shared, era, false);
        if era.is_live() && (era.obstacle.is_none() || era.began.elapsed() < RETRY) {
            return None;
        }
        let (settings, engine) = self.find_master(shared, &era.settings);
        let still_away = engine.is_err() && era.engine.is_none() && settings == era.settings;
        let files_appeared =
            era.files.is_none() && settings.plain_key_files && era.began.elapsed() >= RETRY;
        if still_away && !files_appeared && !self.astray {
            return None;
        }
        Some(self.begin(shared, era, settings, engine))
    }

    /// Takes new settings of saltgate's own, and reads the master's certificates again.
    pub(super) fn reload(
        &mut self,
        shared: &Shared,
        era: &Era,
        own: FrontSettings,
    ) -> anyhow::Result<Era> {
        endpoints(&own, &era.settings, era.engine.as_deref())?;
        self.own = own;
        let (settings, engine) = self.find_master(shared, &era.settings);
        Ok(self.begin(shared, era, settings, engine))
    }

    fn begin(
        &mut self,
        shared: &Shared,
        last: &Era,
        mut settings: MasterSettings,
        mut engine: Result<Arc<Engine>, String>,
    ) -> Era {
        let endpoints = endpoints(&self.own, &settings, engine.as_deref().ok());
        self.astray = endpoints.is_err();
        match endpoints {
            Ok((tls, target)) => {
                *shared.tls.write() = tls;
                shared.relay.set_target(target);
            }
            Err(error) => {
                // The port keeps its old terms, which may let in more than the master's new ones.
                if settings.tls != last.settings.tls {
                    shared.relay.withdraw_tls();
                }
                (settings, engine) = (last.settings.clone(), Err(format!("{error:#}")));
            }
        }
        if (&settings.pki_dir, &settings.cachedir)
            != (&last.settings.pki_dir, &last.settings.cachedir)
        {
            (self.revocations, self.outside) = (None, None);
        }
        Era::new(shared, &self.own, settings, engine)
    }

    /// The settings that the running master has. Its files may have been edited since it started.
    fn find_master(
        &self,
        shared: &Shared,
        known: &MasterSettings,
    ) -> (MasterSettings, Result<Arc<Engine>, String>) {
        let written = MasterSettings::load(&self.own.etc).inspect_err(|error| {
            shared.journal.trouble("cannot read the master's settings", &format_args!("{error:#}"));
        });
        let Some(written) = written.ok().filter(|written| written != known) else {
            return (known.clone(), connect(known));
        };
        let engine = connect(&written).or_else(|_| connect(known));
        let unchanged = match &engine {
            Ok(engine) => {
                let fits = |settings: &MasterSettings| {
                    settings.differences(&engine.hello.settings).is_empty()
                };
                !fits(&written) && fits(known)
            }
            Err(_) => {
                let listens = |old| TcpStream::connect_timeout(&old, PROBE_DEADLINE).is_ok();
                written.ret_port != known.ret_port && address(known).is_ok_and(listens)
            }
        };
        (if unchanged { known.clone() } else { written }, engine)
    }

    /// Asks for a rotation if one is due, or `at_once` if one is owed. A failure leaves it owed.
    pub(super) fn rotate_after_revocations(&mut self, shared: &Shared, era: &Era, at_once: bool) {
        // Here, since a daemon can be stopped before its first tick.
        if let Some(engine) = &era.engine {
            self.master_id = Some(engine.hello.id.clone());
        }
        if let Err(error) = self.watch_revocations(era, at_once) {
            shared
                .journal
                .trouble("cannot rotate after keys are removed", &format_args!("{error:#}"));
        }
    }

    /// Logs what others have done to the master's keys. `at_once`, the next run is told too.
    pub(super) fn audit_outside_changes(&mut self, shared: &Shared, era: &Era, at_once: bool) {
        let mut poll = || match &mut self.outside {
            Some(changes) => changes.poll(at_once),
            None if era.files.is_none() => Ok(()),
            none => {
                let audit = Arc::clone(&shared.journal.audit);
                none.insert(OutsideChanges::watch(&era.settings.pki_dir, audit)?).poll(at_once)
            }
        };
        if let Err(error) = poll() {
            shared
                .journal
                .trouble("cannot audit the master's key folders", &format_args!("{error:#}"));
        }
    }

    fn watch_revocations(&mut self, era: &Era, at_once: bool) -> anyhow::Result<()> {
        let settings = &era.settings;
        let has_keys =
            settings.plain_key_files && (era.files.is_some() || self.revocations.is_some());
        if era.mode != Mode::Answer || !settings.rotate_aes_key || !has_keys {
            self.revocations = None;
            return Ok(());
        }
        let watch = match &mut self.revocations {
            Some(watch) => watch,
            // The master makes this folder when it first starts.
            None if !era.is_live()
                && !settings.pki_dir.join(Folder::Accepted.salt_name()).exists() =>
            {
                return Ok(());
            }
            none => {
                let state = Disk::open_state(&self.own.gate.state_dir)?;
                none.insert(Revocations::watch(&settings.pki_dir, &settings.cachedir, state)?)
            }
        };
        if watch.poll(Instant::now())? || (at_once && watch.is_owed()) {
            let id = self.master_id.as_ref().or(settings.id.as_ref());
            let id =
                id.context("the master's id is unknown without its engine; restart the master")?;
            if rotation::request(&settings.cachedir, id)? {
                tracing::info!(
                    "an accepted key is gone, so the master is asked for a new publish key"
                );
            }
            watch.settle();
        }
        watch.record(Instant::now(), at_once)
    }
}
