//! Which key each accepted minion pins, during a change. A line is added to a file for each news.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::OFlags;
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

use super::{Record, Side};
use crate::os::clock::{self, Time};
use crate::os::files;
use crate::state::{Disk, REKEY_PINS, StoreError};
use crate::store::RekeyTable;
use crate::telemetry::Telemetry;

const FORMAT: u32 = 1;
/// Pins of further minions stay unknown.
const MAX_MINIONS: usize = 1 << 21;
const MAX_FILE_BYTES: u64 = 2 << 30;
/// The file is written anew when it has so many lines more than twice what it needs.
const SPARE_LINES: usize = 4096;

/// Why a job cannot swap a minion's pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hindrance {
    MasterFinger,
    SyndicFinger,
    SignPubMessages,
    /// Its file holds neither key.
    OtherKey,
    JobFailed,
}

impl Hindrance {
    pub const SETTINGS: [Self; 3] = [Self::MasterFinger, Self::SyndicFinger, Self::SignPubMessages];

    pub fn name(self) -> &'static str {
        match self {
            Self::MasterFinger => "master_finger",
            Self::SyndicFinger => "syndic_finger",
            Self::SignPubMessages => "sign_pub_messages",
            Self::OtherKey => "other_key",
            Self::JobFailed => "job_failed",
        }
    }

    pub fn remedy(self) -> String {
        match self {
            Self::MasterFinger | Self::SignPubMessages => {
                format!("remove {} from the minion's settings, and restart it", self.name())
            }
            Self::SyndicFinger => "remove syndic_finger from the minion's settings, and restart \
                the minion and the syndic"
                .into(),
            Self::OtherKey => "it pins neither key; if it has no other master, delete its \
                minion_master.pub and restart it"
                .into(),
            Self::JobFailed => "see the minion's log; the job needs the modules slsutil and file, \
                and a pki_dir that it can write to"
                .into(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pin {
    /// As its last sign-in or job showed.
    pub key: Option<Side>,
    /// The step of the change during which a job's return showed that. Anyone can forge a sign-in.
    pub proven_at: Option<u64>,
    /// When a sign-in contradicted such a proof, if no job has settled that since.
    pub doubted_at: Option<Time>,
    pub hindrances: Vec<Hindrance>,
    /// It has had a pillar with only an error in it, and must fetch the real one.
    pub lacks_pillar: bool,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Heading {
    format: u32,
    change: String,
}

#[derive(Default)]
struct Known {
    /// The name of the change, while there is one.
    change: Option<String>,
    pins: HashMap<MinionId, Pin>,
    /// Those that the database lacks, and those that have signed in since they were last asked for.
    unshared: HashSet<MinionId>,
    arrived: HashSet<MinionId>,
    /// The number of the last row that was read from the database.
    shared_up_to: i64,
    /// `None` until it is written anew.
    file: Option<File>,
    lines: usize,
    is_synced: bool,
}

pub struct Pins {
    known: Mutex<Known>,
    telemetry: Arc<Telemetry>,
}

impl Pins {
    pub(super) fn new(telemetry: Arc<Telemetry>) -> Self {
        Self { known: Mutex::default(), telemetry }
    }

    /// What the nodes have written down for a change, in a database or else in a state folder.
    pub fn read(
        record: &Record,
        state: &Disk,
        table: Option<&dyn RekeyTable>,
    ) -> Result<HashMap<MinionId, Pin>, StoreError> {
        match table {
            Some(table) => Ok(parsed(table.pins_after(&record.name(), 0)?.0).collect()),
            None => read_file(state, &record.name()),
        }
    }

    pub fn of(&self, id: &MinionId) -> Option<Pin> {
        self.known.lock().pins.get(id).cloned()
    }

    /// Changes what is known of a minion, unless the change of `record` is over.
    pub fn update(&self, record: &Record, id: &MinionId, change: impl FnOnce(&mut Pin)) {
        let (name, mut known) = (record.name(), self.known.lock());
        if known.change != Some(name) {
            return;
        }
        let mut pin = known.pins.get(id).cloned().unwrap_or_default();
        change(&mut pin);
        if known.set(id, pin) {
            known.unshared.insert(id.clone());
        }
    }

    pub(super) fn signed_in(&self, record: &Record, id: &MinionId, side: Side) {
        self.update(record, id, |pin| {
            if pin.key.replace(side) != Some(side) && pin.proven_at.take() == Some(record.serial) {
                pin.doubted_at = Some(clock::now());
            }
        });
        let mut known = self.known.lock();
        if known.pins.contains_key(id) {
            known.arrived.insert(id.clone());
        }
    }

    /// The minions that have signed in since the last call.
    pub fn take_arrivals(&self) -> HashSet<MinionId> {
        std::mem::take(&mut self.known.lock().arrived)
    }

    /// Takes up the pins of the change that is under way, or forgets all.
    pub fn follow(&self, record: Option<&Record>) {
        let (change, mut known) = (record.map(Record::name), self.known.lock());
        if known.change == change {
            return;
        }
        *known = Known::default();
        let state = self.telemetry.audit.disk();
        let Some(name) = &change else { return drop(state.remove(REKEY_PINS)) };
        // What is lost is learned again, and no minion counts as moved meanwhile.
        known.pins = read_file(state, name).unwrap_or_default();
        known.change = change;
        known.save(state).unwrap_or_else(|error| self.cannot_save(&error));
    }

    /// Makes the file durable, and exchanges news with the other hosts. It blocks.
    pub(super) fn keep_up(&self, table: Option<&dyn RekeyTable>) -> Result<(), StoreError> {
        let (mut known, state) = (self.known.lock(), self.telemetry.audit.disk());
        let Some(change) = known.change.clone() else { return Ok(()) };
        if known.file.is_none() || known.lines > 2 * known.pins.len() + SPARE_LINES {
            known.save(state).unwrap_or_else(|error| self.cannot_save(&error));
        }
        let was_synced = std::mem::replace(&mut known.is_synced, true);
        let (ids, after) = (std::mem::take(&mut known.unshared), known.shared_up_to);
        let row =
            |id: &MinionId| Some((id.clone(), serde_json::to_string(known.pins.get(id)?).ok()?));
        let news = Vec::from_iter(ids.iter().filter(|_| table.is_some()).filter_map(row));
        drop(known);
        if !was_synced {
            state.sync(REKEY_PINS).unwrap_or_else(|error| self.cannot_save(&error));
        }
        let Some(table) = table else { return Ok(()) };
        let exchanged =
            table.add_pins(&change, &news).and_then(|()| table.pins_after(&change, after));
        let mut known = self.known.lock();
        if known.change != Some(change) {
            return Ok(());
        }
        let (rows, last) = exchanged.inspect_err(|_| {
            known.unshared.extend(ids);
            // The database that comes back may be a standby, with other numbers.
            known.shared_up_to = 0;
        })?;
        known.shared_up_to = last;
        for (id, pin) in parsed(rows) {
            if !known.unshared.contains(&id) {
                known.set(&id, pin);
            }
        }
        Ok(())
    }

    fn cannot_save(&self, error: &dyn std::fmt::Display) {
        self.telemetry.trouble("cannot write down which master key the minions pin", error);
    }
}

impl Known {
    /// Says whether that is news.
    fn set(&mut self, id: &MinionId, pin: Pin) -> bool {
        let is_news = self.pins.get(id).map_or(self.pins.len() < MAX_MINIONS, |last| *last != pin);
        if is_news {
            self.file.take_if(|file| file.write_all(&line(&(id, &pin))).is_err());
            (self.lines, self.is_synced) = (self.lines + 1, false);
            self.pins.insert(id.clone(), pin);
        }
        is_news
    }

    fn save(&mut self, state: &Disk) -> Result<(), StoreError> {
        self.file = None;
        let mut text =
            line(&Heading { format: FORMAT, change: self.change.clone().unwrap_or_default() });
        self.pins.iter().for_each(|entry| text.extend(line(&entry)));
        state.replace_file(REKEY_PINS, &text)?;
        let file = state.open_at(REKEY_PINS, OFlags::WRONLY | OFlags::APPEND);
        self.file = Some(file.map_err(|cause| state.error(REKEY_PINS, cause))?);
        (self.lines, self.is_synced) = (self.pins.len(), true);
        Ok(())
    }
}

fn line(content: &impl Serialize) -> Vec<u8> {
    [&serde_json::to_vec(content).unwrap_or_default()[..], b"\n"].concat()
}

fn parsed(rows: Vec<(MinionId, String)>) -> impl Iterator<Item = (MinionId, Pin)> {
    rows.into_iter().map(|(id, pin)| (id, serde_json::from_str(&pin).unwrap_or_default()))
}

/// A later line replaces an earlier one. A crash may have cut the last one short.
fn read_file(state: &Disk, change: &str) -> Result<HashMap<MinionId, Pin>, StoreError> {
    let read = || {
        let mut pins = HashMap::new();
        let Some(file) = files::optional(state.open_at(REKEY_PINS, OFlags::RDONLY))? else {
            return Ok(pins);
        };
        let mut lines = BufReader::new(file.take(MAX_FILE_BYTES)).split(b'\n');
        let heading = lines.next().transpose()?.and_then(|it| serde_json::from_slice(&it).ok());
        if heading == Some(Heading { format: FORMAT, change: change.into() }) {
            for line in lines {
                pins.extend(serde_json::from_slice::<(MinionId, Pin)>(&line?).ok());
            }
        }
        std::io::Result::Ok(pins)
    };
    read().map_err(|cause| state.error(REKEY_PINS, cause))
}
