//! saltgate on a stock master's request port: it answers sign-ins, and relays the rest.

mod keyring;
mod leaving;
mod master_run;
mod passing;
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
use saltgate_core::limits::{ByteBudget, Rate};
use saltgate_core::node::KeyHolder;
use saltgate_core::relay::{Relay, RelayLimits, Resumed, Sorted};
use saltgate_core::requests::Keyring;
use saltgate_core::sign_in::{Forecast, GateSettings, Rules, unwritable};
use saltgate_core::state::{Disk, SPOOL, StoreError};
use saltgate_core::store::NodeStore;
use saltgate_core::telemetry::metrics::FrontMetrics;
use saltgate_core::telemetry::{Entry, Journal};
use saltgate_core::tls::SharedTls;
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::request::SignIn;

use master_run::Era;
pub use shadow::Shadow;
use watcher::Keeper;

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
    /// Who answers sign-ins.
    pub mode: Mode,
    /// Threads and sizes.
    pub gate: GateSettings,
    /// The limits that only saltgate has.
    pub rules: Rules,
    /// A window of 0 follows the master's number of workers.
    pub relay: RelayLimits,
    /// The certificate and key to show the master, if not its own.
    pub relay_identity: Option<(PathBuf, PathBuf)>,
    /// Where saltgate listens, which is where it must never relay to.
    pub addresses: Vec<SocketAddr>,
}

/// What lasts through every era.
struct Shared {
    journal: Arc<Journal>,
    metrics: FrontMetrics,
    relay: Arc<Relay>,
    tls: SharedTls,
    trial: trial::Trial,
}

/// The service before a master.
pub struct Front {
    shared: Shared,
    era: ArcSwap<Era>,
    /// Past eras that are still in use. Ending one joins threads, which no I/O thread may do.
    past: Mutex<Vec<Arc<Era>>>,
    keeper: Mutex<Keeper>,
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
        journal: Arc<Journal>,
        metrics: FrontMetrics,
        tls: SharedTls,
    ) -> anyhow::Result<Self> {
        let settings = MasterSettings::load(&own.etc)?;
        let engine = watcher::connect(&settings);
        let target;
        (*tls.write(), target) = watcher::endpoints(&own, &settings, engine.as_deref().ok())?;
        let workers = settings.worker_threads.max(settings.pool_workers);
        let relay = Arc::new(Relay::new(
            target,
            own.relay,
            workers,
            metrics.relay.clone(),
            Arc::clone(&journal),
        ));
        let shared = Shared { journal, metrics, relay, tls, trial: Default::default() };
        let tally = shadow::Tally::begin(&shared, &own).into();
        let era = Era::new(&shared, &own, settings, engine);
        era.log_unread(&[]);
        watcher::announce(&shared, &era, None);
        let (era, pace) = (ArcSwap::from_pointee(era), ArcSwap::new(pace(&own)));
        Ok(Self {
            shared,
            era,
            past: Mutex::default(),
            keeper: Mutex::new(Keeper::new(own)),
            pace,
            kept: ByteBudget::new(passing::KEPT_BYTES),
            tally,
        })
    }

    /// The queue before the master.
    pub fn relay(&self) -> &Arc<Relay> {
        &self.shared.relay
    }

    /// Why sign-ins are left to the master, if they are.
    pub fn reason_to_pass(&self) -> Option<String> {
        let era = self.era();
        era.live_gate().is_none().then(|| match (era.mode, &era.obstacle) {
            (Mode::Answer, Some(obstacle)) => obstacle.clone(),
            (Mode::Answer, None) => "the engine has gone".into(),
            (mode, _) => format!("the mode is {}", mode.name()),
        })
    }

    /// How many events wait for the master's bus.
    pub fn event_backlog(&self) -> i64 {
        self.shared.metrics.bus_backlog.get()
    }

    /// The metrics of this mode.
    pub fn metrics(&self) -> &FrontMetrics {
        &self.shared.metrics
    }

    /// Whether the master's engine is running.
    pub fn is_live(&self) -> bool {
        self.era().is_live()
    }

    /// Puts new settings in force, or after an error none. It blocks.
    pub fn reload(&self, own: FrontSettings) -> anyhow::Result<()> {
        let (mut keeper, pace) = (self.keeper.lock(), pace(&own));
        self.enter(keeper.reload(&self.shared, &self.era(), own.clone())?);
        *self.tally.lock() = shadow::Tally::begin(&self.shared, &own);
        self.pace.store(pace);
        Ok(())
    }

    fn enter(&self, era: Era) {
        let era = Arc::new(era);
        let last = self.era.swap(Arc::clone(&era));
        era.log_unread(&last.settings.unread);
        if (era.mode, &era.obstacle) != (last.mode, &last.obstacle) || era.gate.is_some() {
            watcher::announce(&self.shared, &era, Some(&last));
        }
        self.past.lock().push(last);
    }

    fn era(&self) -> Arc<Era> {
        self.era.load_full()
    }
}

impl KeyHolder for Front {
    fn journal(&self) -> &Arc<Journal> {
        &self.shared.journal
    }

    fn sign_in<'a>(
        &'a self,
        request: &SignIn<'_>,
        body: &[u8],
        mut entry: Entry<'a>,
    ) -> Received<'a> {
        let era = self.era();
        // A minion with `transport: detect` keeps what is answered, for the publish port too.
        if entry.peer.transport != era.settings.transport {
            entry.describe(request, None);
            let reason = format!("the master's transport is {}", era.settings.transport.name());
            entry.close(Outcome::Refused, Some(&reason));
            return Received::Reply(BAD_LOAD.into());
        }
        match era.live_gate().cloned() {
            Some(gate) => self.answer(era, gate, (request, body), entry),
            None => self.pass(&era, request, body, entry),
        }
    }

    fn keyring(self: Arc<Self>) -> Arc<dyn Keyring> {
        self.era()
    }

    fn local_command(&self, body: &[u8], peer: Peer) -> Option<Vec<u8>> {
        local_client::command(&self.era().settings, peer.address, body)
    }

    fn resume_returns(self: Arc<Self>, relay: &Relay, state: &Disk) -> anyhow::Result<()> {
        // A refusal is the master's.
        let sort = |body: &[u8]| pollster::block_on(Sorted::of(&*self.era(), body)).ok();
        let resume = |body: &[u8]| Resumed::Queued(sort(body), body.into());
        relay.open_spool(state, SPOOL, Box::new(|body| Some(body.clone())), resume)
    }

    fn faults(&self) -> Vec<Fault> {
        let era = self.era();
        let mut faults = match era.live_gate() {
            Some(gate) => gate.faults(),
            None => era.preview.faults(),
        };
        if era.preview.keeps_new_keys_back() {
            faults.extend(era.preview.foreign_lines().into_iter().map(|line| {
                Cause::Rules.because(format_args!(
                    "{line}, and the master is not asked, since it would not apply saltgate's \
                     hook or max_accepted_keys; simplify the line"
                ))
            }));
        }
        // The master's own rules apply then.
        faults.retain(|fault| era.mode == Mode::Answer || fault.cause == Cause::Disk);
        let cache = Disk::open_shared(&era.settings.cachedir).ok();
        let sessions = cache.map(|cache| cache.check_folder_writable("sessions"));
        let folders =
            [self.shared.journal.audit.disk().check_writable()].into_iter().chain(sessions);
        faults.extend(folders.filter_map(Result::err).map(unwritable));
        faults
    }

    fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        let era = self.era();
        let own = era.preview.forecast(id, address)?;
        let reason = self.reason_to_pass();
        let Some(reason) = reason.filter(|_| !own.decided_by.ends_with("ed_key")) else {
            return Ok(own);
        };
        let is_stopped = own.rule.is_some() && own.action != "accept";
        if era.mode == Mode::Answer && (is_stopped || era.preview.keeps_new_keys_back()) {
            let note =
                format!("The master answers sign-ins, and this one is kept from it: {reason}.");
            return Ok(Forecast {
                action: "hold".into(),
                asks_hook: false,
                note: Some(note),
                ..own
            });
        }
        let keys = era.files.as_ref().map(|(keys, _)| keys.store());
        let state_dir = self.shared.journal.audit.disk().path();
        let masters = era.settings.own_rules(&era.rules);
        Ok(Forecast::of_rules(masters, keys, state_dir, id, address)?.by_master(&reason))
    }

    fn tick(&self) {
        let mut keeper = self.keeper.lock();
        keeper.tick(&self.shared, &self.era()).into_iter().for_each(|era| self.enter(era));
        self.past.lock().retain(|era| {
            Arc::strong_count(era) > 1
                || era.gate.as_ref().is_some_and(|gate| Arc::strong_count(gate) > 1)
        });
    }

    fn stop(&self) {
        self.keeper.lock().stop(&self.shared, &self.era());
    }

    fn lapse_closes_port(&self) -> bool {
        let era = self.era();
        let engine = era.engine.as_deref().filter(|engine| engine.is_live());
        era.mode == Mode::Answer && Conflict::find(&era.rules, &era.settings, engine).is_some()
    }

    fn queue_depth(&self) -> usize {
        self.era().gate.as_ref().map_or(0, |gate| gate.queue_depth())
    }

    fn sign_in_wait(&self) -> Duration {
        self.era().rules.sign_in_wait
    }

    fn keys(&self) -> Option<Arc<dyn NodeStore>> {
        self.era().files.as_ref().map(|(keys, _)| Arc::clone(keys))
    }

    fn obstacle(&self) -> Option<&'static str> {
        (self.shared.relay.is_unreachable() && !self.era().is_live())
            .then_some("the master cannot be reached")
    }
}

fn pace(own: &FrontSettings) -> Arc<Rate> {
    let per_second = own.rules.sign_ins_per_second;
    Arc::new(Rate::new(per_second, per_second))
}
