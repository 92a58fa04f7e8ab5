//! A whole run: keys, server, enrolment, the measured pass, and cleaning up.

use std::io::IsTerminal;
use std::sync::Arc;

use anyhow::{Error, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::Instant;

use crate::backoff::Retry;
use crate::client::dialer::{Dialer, Tls};
use crate::fleet::{self, Fleet};
use crate::machine::{self, Limits, Meter};
use crate::minion::attempt::MasterPub;
use crate::minion::pass::{Pass, Stage};
use crate::options::Options;
use crate::plan::{Plan, Schedule};
use crate::progress::{self, say};
use crate::report::{Ending, Findings, Report};
use crate::throwaway::Throwaway;
use crate::verifier::{Decrypter, Signer};

/// Few enough that a stock salt-master answers each well within its 5 s.
const ENROLMENT_IN_FLIGHT: usize = 64;

/// Gives no report if it is interrupted before there is a server to report on.
pub async fn run(options: &Options) -> Result<Option<Report>> {
    let mut plan = options.plan()?;
    let limits = Limits::raise();
    if let Some(explanation) = limits.explain(plan.in_flight) {
        say(explanation);
    }
    plan.fit(limits.connections());

    if options.target.is_none() && std::io::stderr().is_terminal() {
        say("On two cores, each 10,000 minions take about 15 seconds.");
    }

    // Signals are caught before there is anything to clean up.
    let signals = Signals::catch()?;
    let server = options.target.is_none().then(|| Throwaway::spawn(options)).transpose()?;
    let id_prefix = fleet::id_prefix(plan.seed, &options.prefix);
    let mut run = Run { options, plan, limits, id_prefix, signals, server };
    let findings = run.conduct().await;
    if let Some(server) = run.server {
        server.remove().await.unwrap_or_else(|error| say(format_args!("{error:#}")));
    }
    Ok(findings?.map(|findings| Report::new(options, &plan, run.id_prefix, findings)))
}

struct Run<'a> {
    options: &'a Options,
    plan: Plan,
    limits: Limits,
    id_prefix: String,
    signals: Signals,
    server: Option<Throwaway>,
}

impl Run<'_> {
    async fn conduct(&mut self) -> Result<Option<Findings>> {
        let (options, plan) = (self.options, self.plan);
        let master = options.master_pub.as_deref().map(MasterPub::read).transpose()?.map(Arc::new);
        let (target, tls) = match &mut self.server {
            Some(server) => match self.signals.unless_caught(server.address()).await {
                Some(address) => (address?, server.tls.clone()),
                None => return Ok(None),
            },
            None => (options.target.clone().unwrap_or_default(), options.tls_files()),
        };
        let tls = tls.map(|files| Tls::load(&files, &target)).transpose()?;
        let reaching = Dialer::reach(&target, tls, self.limits);
        let dialer = match self.signals.unless_caught(reaching).await {
            Some(Ok(dialer)) => dialer,
            Some(Err(failure)) => return Ok(Some(Findings::unreachable(target, failure))),
            None => return Ok(None),
        };

        let bar = progress::bar("Making keys", "{percent:>3}%", 0);
        let (prefix, shown) = (options.prefix.clone(), bar.clone());
        let generate = move || Fleet::generate(plan.seed, &prefix, plan.minions, &shown);
        let fleet = self.signals.unless_caught(tokio::task::spawn_blocking(generate)).await;
        bar.finish_and_clear();
        let Some(fleet) = fleet else { return Ok(None) };

        let fleet = Arc::new(fleet??);
        let stage = Stage {
            target,
            dialer,
            decrypter: Decrypter::start(machine::cores(), Arc::clone(&fleet))?,
            signer: Signer::start(machine::cores())?,
            fleet,
            deadline: Instant::now() + options.timeout(&plan),
        };
        self.passes(stage.into(), master).await.map(Some)
    }

    async fn passes(
        &mut self,
        stage: Arc<Stage<Dialer>>,
        mut master: Option<Arc<MasterPub>>,
    ) -> Result<Findings> {
        let (options, plan) = (self.options, self.plan);
        if options.enrols() || (options.enrolled && master.is_none()) {
            // Minions that are enrolled already need only one sign-in, to learn the master key.
            let minions = if options.enrols() { plan.minions } else { 1 };
            let enrolment = Plan {
                minions,
                schedule: Schedule::AllAtOnce,
                in_flight: plan.in_flight.min(ENROLMENT_IN_FLIGHT),
                in_waves: false,
                retry: Retry::Backoff,
                verify: 0.0,
                fetches_pillar: false,
                announces: false,
                ..plan
            };
            let pass = Pass::new(stage.clone(), enrolment, master);
            let findings = self.watch("Enrolling", &pass).await?;
            let (Ending::Complete, Some(offered)) = (findings.ending, pass.offered_master.get())
            else {
                return Ok(findings.of_failed_enrolment());
            };
            master = Some(Arc::clone(offered));
        }
        self.watch("Signing in", &Pass::new(stage, plan, master)).await
    }

    /// Runs a pass under a progress bar, until it ends or something stops it.
    async fn watch(&mut self, label: &'static str, pass: &Arc<Pass<Dialer>>) -> Result<Findings> {
        let (own_pid, server_pid) = (std::process::id(), self.server.as_ref().map(|it| it.pid));
        let (own, server) = (Meter::start(own_pid), server_pid.and_then(Meter::start));
        let minions = pass.plan.minions;
        let interrupted = tokio::select! {
            result = self.signals.unless_caught(pass.clone().run()) => result.transpose()?.is_none(),
            error = death(&mut self.server) => return Err(error),
            never = progress::follow(label, minions, &pass.tally, &pass.pillars, &self.id_prefix) => match never {},
        };
        let tally = pass.tally.lock().clone();
        let pillars = pass.pillars.lock().clone();
        let last_errand = if pass.plan.fetches_pillar { &pillars } else { &tally };
        let ending = if last_errand.successes.len() == minions as usize {
            Ending::Complete
        } else if interrupted {
            Ending::Interrupted
        } else if Instant::now() >= pass.stage.deadline {
            Ending::Timeout
        } else {
            Ending::GaveUp
        };
        Ok(Findings {
            target: pass.stage.target.clone(),
            ending,
            elapsed: Instant::now().min(pass.stage.deadline) - tally.started,
            tally,
            pillars,
            server: server.and_then(Meter::read),
            loadgen: own.and_then(Meter::read),
        })
    }
}

async fn death(server: &mut Option<Throwaway>) -> Error {
    match server {
        Some(server) => server.death().await,
        None => std::future::pending().await,
    }
}

/// The signals that end a run early, caught so that it can still report and clean up.
struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
}

impl Signals {
    fn catch() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// Drops `work` and gives `None` if a signal comes first.
    async fn unless_caught<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            result = work => Some(result),
            _ = self.interrupt.recv() => None,
            _ = self.terminate.recv() => None,
            _ = self.hangup.recv() => None,
        }
    }
}
