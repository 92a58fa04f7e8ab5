//! A change of the master key, as commands see it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::ensure;
use saltgate_core::rekey::{ChangeRecords, Pin, Pins, Progress, Record, Side};
use saltgate_core::state::Folder;
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use saltgate_stock_master::MasterKeyHome;

use crate::deployment::Deployment;

/// The records of this host's master key. `state` is the place of its audit log.
pub fn records(deployment: &Deployment, state: &Store) -> anyhow::Result<ChangeRecords> {
    let settings = deployment.config.master_key();
    let Some(master) = deployment.master()? else {
        return ChangeRecords::of_own_key(state, &settings);
    };
    ensure!(
        master.cluster.is_none(),
        "rekey does not work for a master cluster, whose members share cluster.pem"
    );
    ChangeRecords::new(Arc::new(MasterKeyHome::find(master, settings.backend)), state)
}

/// The latest change, and what is known of each minion's pin. Reading it changes nothing.
pub struct KnownPins {
    pub record: Record,
    /// Whether only a job's return counts a minion as moved.
    pub needs_proof: bool,
    pins: HashMap<MinionId, Pin>,
}

impl KnownPins {
    pub fn read(state: &Store, needs_proof: bool) -> anyhow::Result<Option<Self>> {
        let Some(record) = Record::latest_in(state)? else { return Ok(None) };
        let pins = Pins::read(&record, state.disk(), state.rekey_table().as_deref())?;
        Ok(Some(Self { record, needs_proof, pins }))
    }

    /// The key that a minion counts for, and what is known of it.
    pub fn of(&self, id: &MinionId) -> (Option<Side>, Pin) {
        let pin = self.pins.get(id).cloned().unwrap_or_default();
        (pin.counts_for(&self.record, self.needs_proof), pin)
    }

    pub fn progress(&self, keys: &Store) -> anyhow::Result<Progress> {
        let (accepted, pin_of) =
            (keys.list(Folder::Accepted)?, |id: &_| self.pins.get(id).cloned());
        Ok(Progress::of(&self.record, &accepted, pin_of, self.needs_proof))
    }
}

pub fn pin_name(side: Option<Side>) -> &'static str {
    side.map_or("unknown", Side::name)
}
