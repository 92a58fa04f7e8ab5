//! What one master's saltgate has seen, for `prune` on another master of the same minions.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use saltgate_core::history::{History, Watch};
use saltgate_core::os::clock::{self, Time};
use saltgate_core::os::files;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::{self, Escaped};
use serde::{Deserialize, Serialize};

use crate::host;

const FORMAT: &str = "saltgate sightings 1";
const MAX_BYTES: usize = 512 << 20;
/// A minion may have come back since the export, so an older one proves too little.
const MAX_AGE: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize)]
pub struct SightingsExport {
    format: String,
    /// Where it was written, for messages.
    host: String,
    /// The same in all exports of one history.
    source: String,
    written: Time,
    watched: Watch,
    /// Each id's last sign of life. A minion that is denied there is alive too.
    last_seen: BTreeMap<String, Time>,
}

impl SightingsExport {
    /// What `history` holds now.
    pub fn of(history: &dyn History) -> anyhow::Result<Self> {
        // Read first: a later watch would cover sign-ins that were not read.
        let (written, watched) = (clock::now(), history.watch()?);
        let (source, last_seen) = (source(history, &watched), history.last_sightings()?);
        Ok(Self { format: FORMAT.into(), host: host::name(), source, written, watched, last_seen })
    }

    /// Adds a sign of life that is in no history.
    pub fn note(&mut self, id: &MinionId, time: Time) {
        let last = self.last_seen.entry(id.as_str().into()).or_insert(time);
        *last = time.max(*last);
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let bytes = files::read(path, MAX_BYTES)?.bytes;
            let export: Self = serde_json::from_str(&text::decode(&bytes))
                .context("it is cut short, or is not from `saltgate prune --export`")?;
            let format = &export.format;
            ensure!(format == FORMAT, "its format is {format:?}; use a newer saltgate");
            let times = export.watched.0.iter().flat_map(|&(start, end)| [start, end]);
            ensure!(times.is_sorted(), "its watched times are out of order");
            Ok(export)
        };
        read().with_context(|| format!("cannot use {}", Escaped::path(path)))
    }

    /// An id's last sign of life on that master.
    pub fn last_seen(&self, id: &MinionId) -> Option<Time> {
        self.last_seen.get(id.as_str()).copied()
    }

    /// The time that `history` and all `others` have watched. Each must be recent, and be of a
    /// master of its own.
    pub fn common_watch(history: &dyn History, others: &[Self]) -> anyhow::Result<Watch> {
        let mut common = history.watch()?;
        let mut sources = vec![source(history, &common)];
        for other in others {
            let host = Escaped(other.host.as_bytes());
            ensure!(
                !sources.contains(&other.source),
                "the export from {host} is of this master, or is given twice; give one from each \
                 other master"
            );
            ensure!(
                Duration::from_micros(clock::now().abs_diff(other.written)) <= MAX_AGE,
                "the export from {host} is over an hour old, or the clocks differ; make a new one"
            );
            sources.push(other.source.clone());
            common = common.shared_with(&other.watched);
        }
        Ok(common)
    }
}

/// Names a history. A file's name needs both the host and the start: containers may share a host
/// name, and a restored backup has the same start as the original.
fn source(history: &dyn History, watch: &Watch) -> String {
    let start = watch.0.first().map_or(0, |&(start, _)| start);
    history.shared_name().map_or_else(|| format!("{} {start}", host::name()), Into::into)
}
