//! Preparing a stock master for saltgate, and taking that back.

mod boot_unit;
mod change;
mod drop_in;
mod forwarder;
mod install;
mod port_closer;
mod ports;
mod record;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use saltgate_core::os::files;
use saltgate_core::state::{MASTER_RECORD, recorded_master};
use saltgate_proto::text;
use saltgate_stock_master::settings::MasterSettings;
use saltgate_stock_master::settings::paths::{self, RECORD_FILE};
use saltgate_stock_master::settings::sources::Sources;

pub use boot_unit::{BootUnit, systemctl};
use change::Change;
use drop_in::DropIn;
pub use forwarder::Forwarder;
pub use install::{Firewall, Installation, KeyListing};
use port_closer::FirewallStep;
pub use port_closer::PortCloser;
pub use ports::{Ports, USUAL_PORT, has_bus, is_loopback, running_port};
use record::Record;

/// saltgate's own state, under the master's `root_dir`.
pub const STATE_FOLDER: &str = "var/lib/saltgate";

const OWN_FOLDER: &str = "saltgate";
const ENGINE_FOLDER: &str = "saltgate/engines";
const ENGINE_FILE: &str = "saltgate/engines/saltgate.py";
const DRIVER_FOLDER: &str = "saltgate/cache";
const DRIVER_FILE: &str = "saltgate/cache/localfs_key.py";
/// `saltgate.socket` looks for this file.
const PORT_NOTE_FILE: &str = "saltgate/master-has-4506";

/// Changes that have been worked out and not yet made. It displays one a line.
pub struct SetupPlan {
    etc: PathBuf,
    changes: Vec<Change>,
    /// What must be in effect afterwards.
    drop_in: Option<DropIn>,
    firewall: Option<FirewallStep>,
}

/// What the user must be told once a plan is applied.
pub struct Applied<'a> {
    /// The folders that stay because they are not empty.
    pub kept: Vec<&'a Path>,
    /// Why the firewall is not as planned. The files were changed anyway.
    pub firewall_fault: Option<anyhow::Error>,
}

impl SetupPlan {
    /// Takes back what `SetupPlan::install` did, even if the master's settings are broken.
    pub fn undo(etc: &Path, state_dir: Option<&Path>) -> anyhow::Result<Self> {
        let etc = paths::absolute(etc)?;
        etc.read_dir().with_context(|| format!("cannot read {}", etc.display()))?;
        let mut changes = Vec::new();
        let record = Record::read(&etc)?;
        let usual = MasterSettings::load(&etc).ok().map(|it| it.root_dir.join(STATE_FOLDER));
        let mut state_dirs =
            BTreeSet::from_iter(state_dir.map(PathBuf::from).into_iter().chain(usual));
        state_dirs.extend(record.iter().flat_map(|record| record.folders.iter().cloned()));
        let places = record.iter().flat_map(|it| it.folders.iter().chain([&it.drop_in]));
        changes.extend(sweep(&etc, places.map(PathBuf::as_path), &state_dirs));
        let own_folder = etc.join(OWN_FOLDER);
        if record.is_none() && changes.iter().any(|change| change.path().starts_with(&own_folder)) {
            // The run that made it was killed before it could record that.
            changes.push(Change::RemoveIfEmpty(own_folder));
        }
        for folder in state_dirs {
            let recorded = recorded_master(&folder).ok().flatten();
            if recorded.is_some_and(|it| it.canonicalize().ok() == etc.canonicalize().ok()) {
                changes.push(Change::Remove(folder.join(MASTER_RECORD)));
            }
        }
        if let Some(record) = record {
            changes.extend(our_drop_ins(&record.drop_in)?.into_iter().map(Change::Remove));
            let note = etc.join(PORT_NOTE_FILE);
            changes.extend(note.exists().then_some(Change::Remove(note)));
            changes.extend(remove_module(&etc.join(ENGINE_FILE))?);
            if etc.join(DRIVER_FOLDER).exists() {
                changes.extend(remove_module(&etc.join(DRIVER_FILE))?);
            }
            // The record is removed as late as possible, so that a failed run can be repeated.
            let record_file = etc.join(RECORD_FILE);
            let (around, apart): (Vec<_>, Vec<_>) =
                record.folders.into_iter().rev().partition(|path| record_file.starts_with(path));
            changes.extend(apart.into_iter().map(Change::RemoveIfEmpty));
            changes.push(Change::Remove(record_file));
            changes.extend(around.into_iter().map(Change::RemoveIfEmpty));
        }
        Ok(Self { etc, changes, drop_in: None, firewall: None })
    }

    /// Adds what the firewall needs, for the ports as they are `after` the plan.
    pub fn with_firewall(mut self, after: Option<&Ports>) -> anyhow::Result<Self> {
        self.firewall = FirewallStep::plan(&self.etc, after)?;
        let unit = self.firewall.as_ref().and_then(|it| it.unit.as_ref()).map(BootUnit::path);
        let swept = unit.iter().flat_map(|unit| change::leftovers(files::parent(unit)));
        self.changes.splice(..0, swept);
        Ok(self)
    }

    /// Whether all is as it should be already.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.firewall.is_none()
    }

    pub fn apply(&self) -> anyhow::Result<Applied<'_>> {
        for change in &self.changes {
            change.apply().with_context(|| format!("cannot change {}", change.path().display()))?;
        }
        if let Some(drop_in) = &self.drop_in {
            let checked = Sources::read(&self.etc, None).and_then(|now| drop_in.check(&now));
            checked.context("the change was made and has no effect (--undo takes it back)")?;
        }
        let removals = self.changes.iter().filter(|one| matches!(one, Change::RemoveIfEmpty(_)));
        let mut kept: Vec<&Path> = Vec::new();
        for folder in removals.map(Change::path).filter(|folder| folder.exists()) {
            if !kept.iter().any(|inner| inner.starts_with(folder)) {
                kept.push(folder);
            }
        }
        let firewall_fault = self.firewall.as_ref().and_then(|step| step.apply().err());
        Ok(Applied { kept, firewall_fault })
    }
}

impl fmt::Display for SetupPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = BTreeSet::new();
        for change in &self.changes {
            if let Change::RemoveIfEmpty(folder) = change
                && !folder.read_dir().is_ok_and(|entries| {
                    entries.flatten().all(|entry| shown.contains(entry.path().as_path()))
                })
            {
                continue;
            }
            shown.insert(change.path());
            writeln!(f, "  {change}")?;
        }
        self.firewall.iter().try_for_each(|step| write!(f, "{step}"))
    }
}

/// The removal of what killed runs left beside the `places` that are made, and in `state_dirs`.
fn sweep<'a>(
    etc: &Path,
    places: impl Iterator<Item = &'a Path>,
    state_dirs: impl IntoIterator<Item = &'a PathBuf>,
) -> Vec<Change> {
    let mut folders =
        BTreeSet::from([OWN_FOLDER, ENGINE_FOLDER, DRIVER_FOLDER].map(|it| etc.join(it)));
    folders.insert(etc.into());
    folders.extend(places.map(|place| files::parent(place).into()));
    folders.extend(state_dirs.into_iter().cloned());
    folders.iter().flat_map(|folder: &PathBuf| change::leftovers(folder)).collect()
}

fn read(path: &Path) -> anyhow::Result<Option<files::Contents>> {
    files::optional(files::read(path, 64 << 20))
        .with_context(|| format!("cannot read {}", path.display()))
}

/// `None` if there is no such file.
fn is_our_drop_in(path: &Path) -> anyhow::Result<Option<bool>> {
    Ok(read(path)?.map(|file| text::decode(&file.bytes).starts_with(drop_in::MARK)))
}

/// The drop-ins of ours that are at the `recorded` path, or under its other name.
fn our_drop_ins(recorded: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let if_ours = |path: PathBuf| Ok((is_our_drop_in(&path)? == Some(true)).then_some(path));
    drop_in::namesakes(recorded).into_iter().map(if_ours).filter_map(Result::transpose).collect()
}

/// The removal of one of saltgate's Python files, and of what Python compiled from it.
fn remove_module(file: &Path) -> anyhow::Result<Vec<Change>> {
    let cache = files::parent(file).join("__pycache__");
    let stem = format!("{}.", file.file_stem().unwrap_or_default().display());
    let mut changes = vec![Change::Remove(file.into())];
    let unlisted = || format!("cannot list {}", cache.display());
    let Some(entries) = files::optional(cache.read_dir()).with_context(unlisted)? else {
        return Ok(changes);
    };
    for entry in entries {
        let path = entry.with_context(unlisted)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(&stem) && name.ends_with(".pyc") {
            changes.push(Change::Remove(path));
        }
    }
    changes.push(Change::RemoveIfEmpty(cache));
    Ok(changes)
}
