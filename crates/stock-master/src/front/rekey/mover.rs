//! The thread that follows a change, and has the pins swapped once every master runs on the key.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use saltgate_core::os::thread::OwnedThread;
use saltgate_core::rekey::{MINIONS_PER_JOB, PinJob, Record, Side};
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;

use super::SentJob;
use super::master_link::{MasterLink, new_jid};
use crate::front::Shared;
use crate::front::master_run::MasterRun;

const ROUND: Duration = Duration::from_millis(200);
const BETWEEN_JOBS: Duration = Duration::from_secs(2);
/// A minion that has not moved gets the job again after the first time, and then after twice as
/// long each time, up to the second. Its next sign-in starts that afresh.
const RETRY: (Duration, Duration) = (Duration::from_secs(4), Duration::from_secs(600));
/// A survey that no change has followed is forgotten after this long.
const SURVEY_LIFE: Duration = Duration::from_secs(3600);

struct Mover {
    shared: Arc<Shared>,
    link: MasterLink,
    change: Option<Arc<Record>>,
    /// What the master has said of its key, and the run and the key file that this holds for.
    asked: Option<(MasterVersion, Side)>,
    last_job: Option<Instant>,
    /// When each minion's next job is due, and how long it has waited for that.
    retries: HashMap<MinionId, (Instant, Duration)>,
}

/// When the master's engine started, and when its key file was written.
type MasterVersion = [(i64, i64); 2];

pub(in crate::front) fn start(
    shared: Arc<Shared>,
    run: Arc<ArcSwap<MasterRun>>,
) -> std::io::Result<OwnedThread> {
    let (alive, running) = tokio::sync::watch::channel(());
    let link = MasterLink::new(Arc::clone(&shared.relay), running)?;
    let (change, asked, last_job, retries) = Default::default();
    let mut mover = Mover { shared, link, change, asked, last_job, retries };
    let work = move || {
        loop {
            let round = catch_unwind(AssertUnwindSafe(|| mover.round(&run.load_full())));
            if let Ok(Err(error)) = round {
                mover.shared.telemetry.trouble("the change of the master key is held up", &error);
            }
            if !mover.link.rest(ROUND) {
                return;
            }
        }
    };
    OwnedThread::start("rekey", move || drop(alive), work)
}

impl Mover {
    fn round(&mut self, run: &MasterRun) -> anyhow::Result<()> {
        let Some((keys, _)) = &run.files else { return Ok(()) };
        let jobs = Arc::clone(&self.shared.pin_jobs);
        let database = self.shared.mirroring.as_ref().map_or(&**keys, |it| it.rows());
        jobs.rekeying.follow_database(&run.records, database);
        let change = Record::in_folder(run.records.state())?.filter(|it| !it.is_finished);
        jobs.rekeying.pins.follow(change.as_ref());
        jobs.rekeying.keep_up(change.as_ref(), &run.records, database, keys.store());
        if change.as_ref() != self.change.as_deref() {
            self.begin_step(change.map(Arc::new));
        }
        let Some(record) = self.change.clone() else { return self.survey(run) };
        if !self.runs_on_wanted_key(run, &record)? || !self.is_job_due() {
            return Ok(());
        }
        self.last_job = Some(Instant::now());
        if let Some(table) = &run.records.table {
            table.report_ready(record.serial)?;
            if !table.masters_behind(record.serial)?.is_empty() {
                return Ok(());
            }
        }
        self.swap(run, &record, keys.store())
    }

    /// The return of an earlier step's job proves nothing now.
    fn begin_step(&mut self, change: Option<Arc<Record>>) {
        let jobs = &self.shared.pin_jobs;
        jobs.sent.lock().clear();
        *jobs.masters_side.lock() = None;
        if let (Some(record), Some(survey)) = (&change, jobs.survey.lock().take()) {
            for (id, finding) in survey.findings() {
                jobs.rekeying.pins.update(record, id, |pin| finding.apply(record, pin));
            }
        }
        (self.change, self.asked, self.retries) = (change, None, HashMap::new());
    }

    fn is_job_due(&self) -> bool {
        self.last_job.is_none_or(|at| at.elapsed() >= BETWEEN_JOBS)
    }

    fn survey(&mut self, run: &MasterRun) -> anyhow::Result<()> {
        let jobs = Arc::clone(&self.shared.pin_jobs);
        let mut survey = jobs.survey.lock();
        if survey.take_if(|survey| survey.age() > SURVEY_LIFE).is_some() {
            jobs.sent.lock().clear();
        }
        let minions = survey.as_mut().filter(|_| self.is_job_due()).map(|it| it.next_minions());
        drop(survey);
        let sent = self.send(run, &minions.unwrap_or_default(), None, false);
        sent.inspect_err(|error| {
            jobs.survey.lock().iter_mut().for_each(|it| it.failure = Some(format!("{error:#}")));
        })
    }

    /// Whether the master has been restarted on the wanted key. Until then it answers the sign-ins
    /// that reach it with two keys mixed.
    fn runs_on_wanted_key(&mut self, run: &MasterRun, record: &Record) -> anyhow::Result<bool> {
        let (version, jobs) = (run.key_home.version(), Arc::clone(&self.shared.pin_jobs));
        if self.asked.is_none_or(|(known, _)| known != version) || !run.is_live() {
            let in_file = run.key_home.installed_key()?;
            *jobs.masters_side.lock() = in_file.and_then(|key| record.side_of(&key));
            if !run.is_live() {
                return Ok(false);
            }
            let side = self.link.signing_side(run, record)?;
            (self.asked, *jobs.masters_side.lock()) = (Some((version, side)), Some(side));
        }
        let is_restarted = version[0] > version[1];
        Ok(is_restarted && run.auth.is_some() && self.asked == Some((version, record.wanted)))
    }

    fn swap(&mut self, run: &MasterRun, record: &Arc<Record>, store: &Store) -> anyhow::Result<()> {
        let (rekeying, now) = (Arc::clone(&self.shared.pin_jobs.rekeying), Instant::now());
        let accepted = rekeying.accepted(store)?;
        rekeying.pins.take_arrivals().iter().for_each(|id| _ = self.retries.remove(id));
        self.retries.retain(|id, _| accepted.contains(id));
        let due = accepted.iter().filter_map(|id| {
            let (pin, due) = (rekeying.pins.of(id).unwrap_or_default(), self.retries.get(id));
            let has_moved = pin.counts_for(record, true) == Some(record.wanted);
            let is_due = (!has_moved || pin.lacks_pillar) && due.is_none_or(|(at, _)| *at <= now);
            // A minion that fetched pillar in the job that swaps its pin might be rescued again.
            let fetches = pin.lacks_pillar && pin.key == Some(record.wanted);
            is_due.then_some((due.map(|(at, _)| *at), fetches, id))
        });
        // Those that have had no job come first. At random, so that no minion holds up another.
        let mut due = Vec::from_iter(due.map(|it| (rand::random::<u32>(), it)));
        due.sort_unstable_by_key(|&(lot, (at, fetches, _))| (at, !fetches, lot));
        due.truncate(MINIONS_PER_JOB);
        for fetches_pillar in [true, false] {
            let group = due.iter().filter(|(_, (_, fetches, _))| *fetches == fetches_pillar);
            let minions = Vec::from_iter(group.map(|(_, (.., id))| (*id).clone()));
            self.send(run, &minions, Some(record), fetches_pillar)?;
            for id in minions {
                let wait =
                    self.retries.get(&id).map_or(RETRY.0, |(_, last)| RETRY.1.min(2 * *last));
                self.retries.insert(id, (now + wait, wait));
            }
        }
        Ok(())
    }

    fn send(
        &mut self,
        run: &MasterRun,
        minions: &[MinionId],
        change: Option<&Arc<Record>>,
        fetches_pillar: bool,
    ) -> anyhow::Result<()> {
        if minions.is_empty() {
            return Ok(());
        }
        let jid = new_jid();
        let sent = SentJob { jid: jid.clone(), change: change.cloned(), fetches_pillar };
        self.shared.pin_jobs.expect(sent);
        self.last_job = Some(Instant::now());
        let change = change.map(|record| &**record);
        self.link.publish(run, &PinJob { jid: &jid, minions, change, fetches_pillar })
    }
}
