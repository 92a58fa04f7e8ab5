//! saltgate on a stock master's request port: it answers sign-ins, and relays the rest.

mod leaving;
mod master_run;
mod metrics;
mod passing;
mod rekey;
mod secrets;
mod shadow;
mod trial;
mod watcher;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use saltgate_core::answering::Received;
use saltgate_core::audit::Actor;
use saltgate_core::limits::{ByteBudget, Offload, Rate};
use saltgate_core::mirror::{Mirror, SharedStore};
use saltgate_core::node::KeyHolder;
use saltgate_core::os::thread::OwnedThread;
use saltgate_core::rekey::{Record, Rekeying};
use saltgate_core::relay::{Classified, Relay, RelayLimits, Resumed};
use saltgate_core::requests::Keyring;
use saltgate_core::sign_in::{AuthSettings, Forecast, ForecastAction, Rules, unwritable};
use saltgate_core::state::{Disk, SPOOL, StoreError};
use saltgate_core::store::NodeStore;
use saltgate_core::telemetry::{SignInRecord, Telemetry};
use saltgate_core::tls::SharedTls;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::policy::DecidedBy;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::request::SignIn;

use master_run::MasterRun;
pub use metrics::FrontMetrics;
use rekey::PinJobs;
pub use rekey::SurveyReport;
pub use shadow::Shadow;
use watcher::MasterWatcher;

use crate::mirroring::Mirroring;
use crate::rotation::RotationTerms;
use crate::settings::MasterSettings;
use crate::{Conflict, local_client};

/// Who answers sign-ins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// saltgate answers them whenever it can.
    #[default]
    Answer,
    /// The master answers, and saltgate reports where it would have differed.
    Shadow,
    /// The master answers, and saltgate only paces them.
    Pass,
}

impl Mode {
    /// As the settings spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Answer => "answer",
            Self::Shadow => "shadow",
            Self::Pass => "pass",
        }
    }
}

/// What a front is told. The rest it reads from the master.
#[derive(Clone)]
pub struct FrontSettings {
    /// The folder of the master's settings.
    pub etc: PathBuf,
    pub mode: Mode,
    /// Threads and sizes.
    pub auth: AuthSettings,
    /// The limits that only saltgate has.
    pub rules: Rules,
    /// A window of 0 follows the master's number of workers.
    pub relay: RelayLimits,
    /// The certificate and key to show the master, if not its own.
    pub relay_identity: Option<(PathBuf, PathBuf)>,
    /// Where saltgate listens, which is where it must never relay to.
    pub addresses: Vec<SocketAddr>,
}

impl FrontSettings {
    /// Names what does nothing in this mode. It is no error: a roll-out keeps its rules in place.
    fn log_unused(&self, shared: &Shared) {
        if self.mode == Mode::Answer {
            return;
        }
        let (mode, rules) = (self.mode.name(), &self.rules);
        let rotation =
            shared.mirroring.is_none().then_some(", and rotation after a key is removed by hand");
        tracing::info!("no effect in {mode} mode: join tokens{}", rotation.unwrap_or_default());
        let settings = [
            ("[[rule]]", !rules.ordered.is_empty()),
            ("[[join]]", !rules.joins.is_empty()),
            ("[hook]", rules.hook.is_some()),
            ("auto_accept", rules.autosign.auto_accept),
            ("max_accepted_keys", rules.caps.accepted.is_some()),
        ];
        for (setting, _) in settings.into_iter().filter(|(_, is_set)| *is_set) {
            tracing::warn!("no effect in {mode} mode: {setting}; the master decides who gets in");
        }
    }
}

/// What lasts through every run of the master.
struct Shared {
    telemetry: Arc<Telemetry>,
    metrics: FrontMetrics,
    relay: Arc<Relay>,
    tls: SharedTls,
    trial: trial::Trial,
    rotation: Arc<Mutex<RotationTerms>>,
    pin_jobs: Arc<PinJobs>,
    /// There if the master shares a database with others.
    mirroring: Option<Mirroring>,
}

/// A node in front of a master.
pub struct Front {
    /// First, so that it stops ahead of what it uses.
    _mover: OwnedThread,
    shared: Arc<Shared>,
    /// Applies saltgate's own rules to sign-ins that are passed on, which reads files.
    lookups: Offload,
    run: Arc<ArcSwap<MasterRun>>,
    /// Past runs that are still in use. Ending one joins threads, which no I/O thread may do.
    past: Mutex<Vec<Arc<MasterRun>>>,
    watcher: Mutex<MasterWatcher>,
    /// The pace of sign-ins that are passed on.
    pace: ArcSwap<Rate>,
    tally: Mutex<shadow::Tally>,
    /// What waiting sign-ins keep for the master.
    kept: ByteBudget,
}

impl Front {
    /// Reads the master's settings. The master need not be running. Its TLS goes into `tls`.
    pub fn start(
        own: FrontSettings,
        telemetry: Arc<Telemetry>,
        metrics: FrontMetrics,
        tls: SharedTls,
        database: Option<Arc<dyn SharedStore>>,
    ) -> anyhow::Result<Self> {
        let settings = MasterSettings::load(&own.etc)?;
        let engine = watcher::connect(&settings);
        let target;
        (*tls.write(), target) = watcher::endpoints(&own, &settings, engine.as_deref().ok())?;
        let workers = settings.worker_threads.max(settings.pool_workers);
        let counts = metrics.relay.clone();
        let relay = Arc::new(Relay::new(target, own.relay, workers, counts, telemetry.clone()));
        let ((trial, rotation), mirroring) = (Default::default(), database.map(Mirroring::new));
        let pin_jobs = PinJobs::new(Rekeying::new(Arc::clone(&telemetry), true)).into();
        let shared = Arc::new(Shared {
            telemetry,
            metrics,
            relay,
            tls,
            trial,
            rotation,
            pin_jobs,
            mirroring,
        });
        let tally = shadow::Tally::begin(&shared, &own).into();
        let run = MasterRun::new(&shared, &own, settings, engine);
        run.log_unread(&[]);
        run.preview.offer_policy(&shared.telemetry);
        own.log_unused(&shared);
        watcher::announce(&shared, &run, None);
        let (run, pace) = (Arc::new(ArcSwap::from_pointee(run)), ArcSwap::new(pace(&own)));
        Ok(Self {
            _mover: rekey::start(Arc::clone(&shared), Arc::clone(&run))?,
            shared,
            lookups: Offload::default(),
            run,
            past: Mutex::default(),
            watcher: Mutex::new(MasterWatcher::new(own)),
            pace,
            kept: ByteBudget::new(passing::KEPT_BYTES),
            tally,
        })
    }

    /// The queue in front of the master.
    pub fn relay(&self) -> &Arc<Relay> {
        &self.shared.relay
    }

    /// Why sign-ins are left to the master, if they are.
    pub fn reason_to_pass(&self) -> Option<String> {
        let run = self.run();
        run.live_auth().is_none().then(|| match (run.mode, &run.obstacle) {
            (Mode::Answer, Some(obstacle)) => obstacle.clone(),
            (Mode::Answer, None) => "the engine has gone".into(),
            (mode, _) => format!("the mode is {}", mode.name()),
        })
    }

    pub fn metrics(&self) -> &FrontMetrics {
        &self.shared.metrics
    }

    /// The mirror of the database that the master shares with others, if one is running.
    pub fn mirror(&self) -> Option<Arc<Mirror>> {
        self.shared.mirroring.as_ref()?.mirror()
    }

    /// Makes this master's admission policy that of all that share its database. It blocks.
    pub fn adopt_policy(&self, actor: &Actor) -> anyhow::Result<()> {
        self.run().preview.adopt_policy(actor)
    }

    /// What the minions have said of their pins, after asking them all if it is to `begin`. It blocks.
    pub fn rekey_survey(&self, begin: bool) -> anyhow::Result<SurveyReport> {
        if let Some(reason) = self.reason_to_pass() {
            anyhow::bail!(
                "rekey needs saltgate to answer sign-ins, and it passes them on: {reason}"
            );
        }
        self.shared.pin_jobs.report(self.keys().filter(|_| begin).as_ref().map(|keys| keys.store()))
    }

    /// Whether the master's engine is running.
    pub fn is_live(&self) -> bool {
        self.run().is_live()
    }

    /// Puts new settings in force, or after an error none. It blocks.
    pub fn reload(&self, own: FrontSettings) -> anyhow::Result<()> {
        let (mut watcher, pace) = (self.watcher.lock(), pace(&own));
        self.enter(watcher.reload(&self.shared, &self.run(), own.clone())?);
        *self.tally.lock() = shadow::Tally::begin(&self.shared, &own);
        self.pace.store(pace);
        own.log_unused(&self.shared);
        Ok(())
    }

    fn enter(&self, run: MasterRun) {
        let run = Arc::new(run);
        let last = self.run.swap(Arc::clone(&run));
        run.log_unread(&last.settings.unread);
        if (run.mode, &run.obstacle) != (last.mode, &last.obstacle) || run.auth.is_some() {
            watcher::announce(&self.shared, &run, Some(&last));
        }
        self.past.lock().push(last);
    }

    fn run(&self) -> Arc<MasterRun> {
        self.run.load_full()
    }
}

impl KeyHolder for Front {
    fn telemetry(&self) -> &Arc<Telemetry> {
        &self.shared.telemetry
    }

    fn sign_in<'a>(
        &'a self,
        request: &SignIn<'_>,
        body: &[u8],
        mut entry: SignInRecord<'a>,
    ) -> Received<'a> {
        let run = self.run();
        // A minion with `transport: detect` keeps a transport that answers, also to get jobs.
        if entry.peer.transport != run.settings.transport {
            entry.describe(request, None);
            let reason = format!("the master's transport is {}", run.settings.transport.name());
            entry.close(Outcome::Refused, Some(&reason));
            return Received::Reply(BAD_LOAD.into());
        }
        match run.live_auth().cloned() {
            Some(auth) => self.answer(run, auth, (request, body), entry),
            None => self.pass(&run, request, body, entry),
        }
    }

    fn keyring(self: Arc<Self>) -> Arc<dyn Keyring> {
        self.run()
    }

    fn local_command(&self, body: &[u8], peer: Peer) -> Option<Vec<u8>> {
        local_client::command(&self.run().settings, peer.address, body)
    }

    fn resume_returns(self: Arc<Self>, relay: &Relay, state: &Disk) -> anyhow::Result<()> {
        // A return that fails the check is queued too: only the master refuses it.
        let sort = |body: &[u8]| pollster::block_on(Classified::of(&*self.run(), body)).ok();
        let resume = |body: &[u8]| Resumed::Queued(sort(body), body.into());
        relay.open_spool(state, SPOOL, Box::new(|body| Some(body.clone())), resume)
    }

    fn faults(&self) -> Vec<Fault> {
        let run = self.run();
        let mut faults = match run.live_auth() {
            Some(auth) => auth.faults(),
            None => run.preview.faults(),
        };
        if run.preview.keeps_new_keys_back() {
            faults.extend(run.preview.foreign_lines().into_iter().map(|line| {
                Cause::Rules.because(format_args!(
                    "{line}, and the master is not asked, since it would not apply saltgate's \
                     hook or max_accepted_keys; simplify the line"
                ))
            }));
        }
        // In the other modes only the master's own rules apply.
        faults.retain(|fault| {
            run.mode == Mode::Answer || matches!(fault.cause, Cause::Disk | Cause::Policy)
        });
        faults.extend(self.shared.mirroring.iter().flat_map(Mirroring::faults));
        if let Some(reason) = self.reason_to_pass().filter(|_| run.is_live())
            && Record::in_folder(run.records.state())
                .is_ok_and(|it| it.is_some_and(|it| !it.is_finished))
        {
            let what = "the master's key is being changed, and saltgate does not answer sign-ins";
            faults.push(Cause::Rekey.because(format_args!("{what}: {reason}")));
        }
        let cache = Disk::open_shared(&run.settings.cachedir).ok();
        let sessions = cache.map(|cache| cache.check_folder_writable("sessions"));
        let folders =
            [self.shared.telemetry.audit.disk().check_writable()].into_iter().chain(sessions);
        faults.extend(folders.filter_map(Result::err).map(unwritable));
        faults
    }

    fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        let run = self.run();
        let own = run.preview.forecast(id, address)?;
        let is_stored = matches!(own.decided_by, DecidedBy::AcceptedKey | DecidedBy::RejectedKey);
        let Some(reason) = self.reason_to_pass().filter(|_| !is_stored) else { return Ok(own) };
        if run.mode == Mode::Answer && run.preview.holds_back(id, address, &own) {
            let note =
                format!("The master answers sign-ins, and this one is kept from it: {reason}.");
            let action = ForecastAction::Hold;
            return Ok(Forecast { action, asks_hook: false, note: Some(note), ..own });
        }
        let keys = run.files.as_ref().map(|(keys, _)| keys.store());
        let state_dir = self.shared.telemetry.audit.disk().path();
        let masters = run.settings.own_rules(&run.rules);
        Ok(Forecast::of_rules(masters, keys, state_dir, id, address)?.by_master(&reason))
    }

    fn tick(&self) {
        let mut watcher = self.watcher.lock();
        watcher.tick(&self.shared, &self.run()).into_iter().for_each(|run| self.enter(run));
        self.past.lock().retain(|run| {
            Arc::strong_count(run) > 1
                || run.auth.as_ref().is_some_and(|auth| Arc::strong_count(auth) > 1)
        });
    }

    fn stop(&self) {
        self.watcher.lock().stop(&self.shared, &self.run());
        self.shared.mirroring.iter().for_each(Mirroring::stop);
    }

    fn lapse_closes_port(&self) -> bool {
        let run = self.run();
        let engine = run.engine.as_deref().filter(|engine| engine.is_live());
        run.mode == Mode::Answer && Conflict::find(&run.rules, &run.settings, engine).is_some()
    }

    fn queue_depth(&self) -> usize {
        self.run().auth.as_ref().map_or(0, |auth| auth.queue_depth())
    }

    fn sign_in_wait(&self) -> Duration {
        self.run().rules.sign_in_wait
    }

    fn keys(&self) -> Option<Arc<dyn NodeStore>> {
        self.run().files.as_ref().map(|(keys, _)| Arc::clone(keys))
    }

    fn obstacle(&self) -> Option<&'static str> {
        (self.shared.relay.is_unreachable() && !self.run().is_live())
            .then_some("the master cannot be reached")
    }
}

fn pace(own: &FrontSettings) -> Arc<Rate> {
    let per_second = own.rules.sign_ins_per_second;
    Arc::new(Rate::new(per_second, per_second))
}
