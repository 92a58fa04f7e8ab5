//! Follows the master through its restarts, off the threads that serve minions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use saltgate_core::audit::{Actor, By};
use saltgate_core::relay::{RESTART_TIME, Target};
use saltgate_core::revoker::{MasterBehind, Revoker};
use saltgate_core::secrets::RotationCause;
use saltgate_core::state::Folder;
use saltgate_core::tls::{ClientCertificates, Tls, client};
use sha2::{Digest, Sha256};

use super::master_run::MasterRun;
use super::{FrontSettings, Mode, Shared};
use crate::cluster_rotation::ClusterRotation;
use crate::engine::Engine;
use crate::rotation::MasterRotation;
use crate::sessions::SessionMemory;
use crate::settings::{MasterSettings, OtherTransport};

/// How often to try again while the master runs and something else is in the way.
const RETRY: Duration = Duration::from_secs(10);
const PROBE_DEADLINE: Duration = Duration::from_secs(1);
const RESTARTING: &str = "the engine does not answer, so the master has stopped or is restarting";

/// Only the timekeeper's thread and a reload use it.
pub(super) struct MasterWatcher {
    own: FrontSettings,
    revoker: Option<Revoker>,
    /// A digest of the publish key that the engine last gave.
    publish_key: Option<[u8; 32]>,
    /// Whether the last attempt to take on the master's address and certificates failed.
    astray: bool,
    /// When the engine went away, for as long as that may be an ordinary restart.
    away_since: Option<Instant>,
    /// For this run of the master.
    sessions: Option<Arc<SessionMemory>>,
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
        client::connector(&tls.certfile, vouches.then_some((&certfile, &keyfile)))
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

/// Says what saltgate does with sign-ins in this run of the master, and why.
pub(super) fn announce(shared: &Shared, run: &MasterRun, last: Option<&MasterRun>) {
    for other in &run.settings.other_transports {
        tracing::error!("{other}; {}", OtherTransport::REMEDY);
    }
    shared.metrics.answering.set(run.auth.is_some().into());
    let salt = run.engine.as_ref().map(|engine| engine.hello.salt.as_str());
    let is_back = run.engine.is_some() && last.is_some_and(|last| !last.is_live());
    let back = if is_back { "the master is back; " } else { "" };
    match (&run.obstacle, run.mode) {
        (Some(reason), _) if reason == RESTARTING => {
            tracing::info!(reason, "passing sign-ins to the master")
        }
        (Some(reason), _) => {
            tracing::warn!(mode = run.mode.name(), reason, "{back}passing sign-ins to the master")
        }
        (None, Mode::Answer) => tracing::info!(salt, "{back}answering sign-ins for the master"),
        (None, mode) => {
            tracing::info!(mode = mode.name(), salt, "{back}passing sign-ins to the master")
        }
    }
}

impl MasterWatcher {
    pub(super) fn new(own: FrontSettings) -> Self {
        Self {
            own,
            revoker: None,
            publish_key: None,
            astray: false,
            away_since: None,
            sessions: None,
        }
    }

    /// Does whatever is due, and gives the master's next run if this one is over.
    pub(super) fn tick(&mut self, shared: &Shared, run: &MasterRun) -> Option<MasterRun> {
        // This finds an engine that has hung, and keeps the key for older minions' requests.
        let engine = run.engine.as_ref().filter(|_| run.terms.gives_publish_key);
        if let Some(Ok(key)) = engine.map(|engine| engine.publish_key(Instant::now())) {
            let digest = Sha256::digest(key.expose()).into();
            if self.publish_key.replace(digest).is_some_and(|last| last != digest) {
                let actor = Actor::new(By::Outside);
                shared.telemetry.audit_rotation(RotationCause::Master.name(), &actor);
            }
        }
        run.count_if_passing();
        run.auth.iter().for_each(|_| run.rules.joins.keep_up());
        run.preview.offer_policy(&shared.telemetry);
        self.watch_keys(shared, run);
        self.remember_sessions(shared, run);
        let is_due = shared.trial.has_just_ended() || run.began.elapsed() >= RETRY;
        if run.is_live() && (run.obstacle.is_none() || !is_due) {
            return None;
        }
        let (settings, mut engine) = self.find_master(shared, &run.settings);
        let is_overdue = self.away_since.take_if(|since| since.elapsed() > RESTART_TIME).is_some();
        match &mut engine {
            Ok(_) => self.away_since = None,
            Err(reason) if run.engine.is_some() || self.away_since.is_some() => {
                self.away_since.get_or_insert_with(Instant::now);
                *reason = RESTARTING.into();
            }
            Err(_) => {}
        }
        let still_away = engine.is_err() && run.engine.is_none() && settings == run.settings;
        let files_appeared = run.files.is_none()
            && settings.can_serve_from_files(None)
            && run.began.elapsed() >= RETRY;
        if still_away && !files_appeared && !self.astray && !is_overdue {
            return None;
        }
        Some(self.begin(shared, run, settings, engine))
    }

    /// Takes new settings of saltgate's own, and reads the master's certificates again.
    pub(super) fn reload(
        &mut self,
        shared: &Shared,
        run: &MasterRun,
        own: FrontSettings,
    ) -> anyhow::Result<MasterRun> {
        endpoints(&own, &run.settings, run.engine.as_deref())?;
        self.own = own;
        shared.trial.forget_failure();
        let (settings, engine) = self.find_master(shared, &run.settings);
        Ok(self.begin(shared, run, settings, engine))
    }

    fn begin(
        &mut self,
        shared: &Shared,
        last: &MasterRun,
        mut settings: MasterSettings,
        mut engine: Result<Arc<Engine>, String>,
    ) -> MasterRun {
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
        if (&settings.pki_dir, &settings.cachedir, &settings.cluster)
            != (&last.settings.pki_dir, &last.settings.cachedir, &last.settings.cluster)
        {
            self.revoker = None;
        }
        self.sessions.take_if(|_| !last.is_live());
        let run = MasterRun::new(shared, &self.own, settings, engine);
        self.remember_sessions(shared, &run);
        run
    }

    /// Keeps the session keys in mind while saltgate answers for workers that do the same.
    fn remember_sessions(&mut self, shared: &Shared, run: &MasterRun) {
        let release = run.engine.as_ref().and_then(|engine| engine.hello.release());
        let is_needed = run.auth.is_some() && release.is_some_and(|it| !it.notices_session_files());
        let Some((_, sessions)) = run.files.as_ref().filter(|_| is_needed) else { return };
        let lifetime = Duration::from_secs(run.settings.publish_session.into());
        let memory = self.sessions.get_or_insert_with(|| SessionMemory::new(lifetime).into());
        if let Err(error) = sessions.remember_in(memory) {
            shared.telemetry.trouble("cannot list the master's session files", &error);
        }
    }

    /// The settings that the running master has. Its files may have been edited since it started.
    fn find_master(
        &self,
        shared: &Shared,
        known: &MasterSettings,
    ) -> (MasterSettings, Result<Arc<Engine>, String>) {
        let written = MasterSettings::load(&self.own.etc).inspect_err(|error| {
            shared.telemetry.trouble("cannot read the master's settings", error);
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

    /// Starts the revoker once there are key files. A mirror does that work itself.
    pub(super) fn watch_keys(&mut self, shared: &Shared, run: &MasterRun) {
        let settings = &run.settings;
        if !settings.plain_key_files {
            self.revoker = None;
        }
        // The master makes this folder when it first starts.
        let has_run = || {
            run.is_live() || settings.minion_key_dir().join(Folder::Accepted.salt_name()).exists()
        };
        if self.revoker.is_some() || shared.mirroring.is_some() || run.files.is_none() || !has_run()
        {
            return;
        }
        let telemetry = &shared.telemetry;
        let (cachedir, terms) = (&settings.cachedir, shared.rotation.clone());
        let master: Box<dyn MasterBehind> = match &settings.cluster {
            Some(cluster) => Box::new(ClusterRotation::new(&cluster.pki_dir, cachedir, terms)),
            None => Box::new(MasterRotation::new(cachedir, terms)),
        };
        match Revoker::start(settings.minion_key_dir(), Arc::clone(telemetry), Some(master)) {
            Ok(revoker) => self.revoker = Some(revoker),
            Err(error) => telemetry.trouble("cannot watch the master's keys", &error),
        }
    }

    /// Asks for any rotation that is owed, and writes down what the next run needs.
    pub(super) fn stop(&mut self, shared: &Shared, run: &MasterRun) {
        // A daemon can be stopped before its first tick.
        self.watch_keys(shared, run);
        self.revoker = None;
    }
}
