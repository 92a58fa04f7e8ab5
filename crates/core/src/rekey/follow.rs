//! What a running node does about changes of the master key, apart from answering sign-ins.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

use super::{ChangeRecords, Pins, Progress, Record, Side};
use crate::audit::{Actor, AuditEvent, By};
use crate::state::{Folder, LAST_MASTER_KEY, StoreError};
use crate::store::{NodeStore, Store};
use crate::telemetry::Telemetry;

/// How long a listing of the accepted keys is used.
const LISTING_LIFE: Duration = Duration::from_secs(5);
const BETWEEN_COUNTS: Duration = Duration::from_secs(1);

pub struct Rekeying {
    pub pins: Pins,
    /// Whether a master runs jobs, so that only a job's return shows a pin for sure.
    needs_proof: bool,
    pub(super) telemetry: Arc<Telemetry>,
    accepted: Mutex<Option<(Instant, Arc<BTreeSet<MinionId>>)>>,
    rounds: Mutex<Rounds>,
}

#[derive(Default)]
struct Rounds {
    /// The database's step that this host has taken over.
    followed: Option<u64>,
    counted: Option<Instant>,
}

#[derive(Serialize, Deserialize)]
struct LastKey {
    format: u32,
    fingerprint: Fingerprint,
}

impl Rekeying {
    pub fn new(telemetry: Arc<Telemetry>, needs_proof: bool) -> Arc<Self> {
        let (pins, (accepted, rounds)) = (Pins::new(Arc::clone(&telemetry)), Default::default());
        Arc::new(Self { pins, needs_proof, telemetry, accepted, rounds })
    }

    /// Takes over a step that another host has taken. Call it a few times a second. It blocks.
    pub fn follow_database(&self, records: &ChangeRecords, keys: &dyn NodeStore) {
        let mut rounds = self.rounds.lock();
        let Some(serial) = keys.rekey_serial().filter(|&it| Some(it) != rounds.followed) else {
            return;
        };
        match records.latest() {
            Ok(_) => rounds.followed = Some(serial),
            Err(error) => self.telemetry.trouble("cannot follow the master key", &error),
        }
    }

    /// Shares the pins, and keeps their metrics. Call it a few times a second. It blocks.
    /// The ids are those of `store`, which may be a mirror of the `database`.
    pub fn keep_up(
        &self,
        change: Option<&Record>,
        records: &ChangeRecords,
        database: &dyn NodeStore,
        store: &Store,
    ) {
        let is_cut_off = records.table.is_some() && database.rekey_serial().is_none();
        if !is_cut_off && let Err(error) = self.pins.keep_up(records.table.as_deref()) {
            self.telemetry.trouble("cannot share which master key the minions pin", &error);
        }
        let (mut rounds, metrics) = (self.rounds.lock(), &self.telemetry.metrics);
        metrics.is_rekeying.set(change.is_some().into());
        if (is_cut_off && store.is_shared())
            || rounds.counted.is_some_and(|at| at.elapsed() < BETWEEN_COUNTS)
        {
            return;
        }
        rounds.counted = change.map(|_| Instant::now());
        let progress = match change {
            Some(record) => self.progress(record, store),
            None => Ok(Progress::default()),
        };
        self.accepted.lock().take_if(|_| change.is_none());
        let counts = progress.iter().flat_map(|it| [it.on_old, it.on_new, it.unknown]);
        for (gauge, count) in metrics.pins.iter().zip(counts) {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    /// The accepted ids, as of a few seconds ago. It blocks.
    pub fn accepted(&self, store: &Store) -> Result<Arc<BTreeSet<MinionId>>, StoreError> {
        let mut accepted = self.accepted.lock();
        if let Some((_, ids)) = accepted.as_ref().filter(|(at, _)| at.elapsed() < LISTING_LIFE) {
            return Ok(Arc::clone(ids));
        }
        let ids = Arc::new(store.list(Folder::Accepted)?);
        *accepted = Some((Instant::now(), Arc::clone(&ids)));
        Ok(ids)
    }

    pub fn progress(&self, record: &Record, store: &Store) -> Result<Progress, StoreError> {
        Ok(Progress::of(record, &*self.accepted(store)?, |id| self.pins.of(id), self.needs_proof))
    }

    /// Reports a master key that is not the one of the last run, unless `saltgate rekey` put it there.
    pub fn note_master_key(&self, pub_key: &str) {
        let Some(fingerprint) = Fingerprint::of_file(pub_key.as_bytes()) else { return };
        let (audit, state) = (&self.telemetry.audit, self.telemetry.audit.disk());
        let file = state.read(LAST_MASTER_KEY, 1024).ok().flatten();
        let last = file.and_then(|file| serde_json::from_slice::<LastKey>(&file.bytes).ok());
        let last = last.map(|last| last.fingerprint);
        if last == Some(fingerprint) {
            return;
        }
        let is_planned = Record::in_folder(state).ok().flatten().is_some_and(|record| {
            let is_served = |&side: &Side| side == record.wanted || !record.is_finished;
            let mut sides = Side::ALL.into_iter().filter(is_served);
            sides.any(|side| record.half(side).fingerprint() == Some(fingerprint))
        });
        let note = || {
            if let Some(old) = last.filter(|_| !is_planned) {
                tracing::warn!(
                    %old,
                    new = %fingerprint,
                    "the master key has changed, so minions that pin the old one are locked out; \
                     put the old key back, and change it with `saltgate rekey`"
                );
                let (step, new) = ("found".into(), Some(fingerprint));
                audit.record(
                    &Actor::new(By::Outside),
                    AuditEvent::MasterKey { step, old: last, new },
                )?;
            }
            let text = serde_json::to_vec(&LastKey { format: 1, fingerprint })?;
            anyhow::Ok(state.replace_file(LAST_MASTER_KEY, &text)?)
        };
        note()
            .unwrap_or_else(|error| self.telemetry.trouble("cannot record the master key", &error));
    }
}
