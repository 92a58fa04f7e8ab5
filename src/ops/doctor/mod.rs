//! Checks this host for what would trouble a fleet. It changes nothing, and the only other host
//! that it connects to is the database.

mod database;
mod keys;
mod limits;
mod master;
mod permissions;
mod ports;
mod sign_ins;

use std::fmt::Display;
use std::path::Path;

use anyhow::Context;
use saltgate_core::sign_in::unwritable;
use saltgate_core::state::{Disk, FORMAT_FILE, Layout, MASTER_RECORD};
use saltgate_core::store::Store;
use saltgate_postgres::InDatabase;
use saltgate_proto::fault::{Cause, Fault, PassCause, PassReason};
use saltgate_proto::text::Escaped;
use saltgate_stock_master::settings::MasterSettings;
use serde::Serialize;

pub use permissions::examine_untrusted;

use crate::config::Config;
use crate::daemon::admin::control::ask_status;
use crate::daemon::admin::status::Status;
use crate::deployment::Deployment;

/// One check names this many things at most.
const MAX_FINDINGS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It may be intended, or may matter only under load.
    Warning,
    /// Minions are kept out, or someone can get in who should not.
    Problem,
}

/// What one check found. Its texts are safe to print.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub what: String,
    pub remedy: Option<String>,
}

/// Runs every check that applies. `config_file` is where the settings came from.
pub fn examine(deployment: &Deployment, config_file: Option<&Path>) -> Vec<Finding> {
    let (config, mut report) = (&deployment.config, Report::default());
    let disk = report.check("state", |notes| open_state(notes, config)).flatten();
    let status = disk.as_ref().and_then(|disk| report.check("daemon", |notes| daemon(notes, disk)));
    let status = status.flatten();
    let state = match config.store {
        Some(_) => report
            .check("database", |notes| open_database(notes, deployment, status.is_some()))
            .flatten(),
        None => disk.map(Store::in_files),
    };
    let relayed = status.as_ref().and_then(|it| Some(it.master.as_ref()?.address.to_string()));
    let stock = config.salt_config.as_ref().and_then(|etc| {
        report.check("engine", |notes| {
            let settings = deployment.master()?.cloned().context("there is no master")?;
            master::engine(notes, etc, &deployment.state_dir(), &settings);
            Ok((settings, etc))
        })
    });
    let settings = stock.as_ref().map(|(settings, _)| settings);

    if status.is_none() {
        report.check("disk", |notes| disks(notes, state.as_ref(), settings));
    }
    report.check("files", |notes| permissions::check(notes, config, config_file, settings));
    let fleet = report.check("keys", |notes| keys::check(notes, config, state.as_ref(), settings));
    let fleet = fleet.unwrap_or_default();
    if let Some(status) = &status {
        if let Some(found) = &status.locked_out {
            report.check("locked_out", |notes| sign_ins::locked_out(notes, found));
        }
        if let Some(shadow) = &status.shadow {
            report.check("shadow", |notes| sign_ins::shadow(notes, shadow, status));
        }
    }
    report.check("descriptors", |notes| limits::descriptors(notes, config, status.as_ref(), fleet));
    report.check("backlog", |notes| limits::backlog(notes, fleet));
    if let Some((_, etc)) = &stock {
        report.check("front_port", |notes| ports::front(notes, config, etc, status.as_ref()));
        report.check("back_port", |notes| ports::back(notes, etc));
    } else if let Some(address) = relayed.or(config.upstream.clone()) {
        report.check("back_port", |notes| ports::upstream(notes, &address));
    }
    report.0
}

fn open_state(notes: &mut Notes, config: &Config) -> anyhow::Result<Option<Disk>> {
    let path = &config.state_dir();
    if config.store.is_some() && !path.join(FORMAT_FILE).exists() {
        let what = format_args!("{} is not set up, so this host is no node", Escaped::path(path));
        notes.warn(what, "if it is to be one, check --state-dir, or run `saltgate serve`");
        return Ok(None);
    }
    let is_unused = [FORMAT_FILE, MASTER_RECORD]
        .iter()
        .all(|name| matches!(path.join(name).try_exists(), Ok(false)));
    if is_unused && ports::awaits_set_up(notes, config) {
        return Ok(None);
    }
    let folder = Disk::open_as_it_is(path, Layout::Hashed)?;
    anyhow::ensure!(
        folder.stat(FORMAT_FILE)?.or(folder.stat(MASTER_RECORD)?).is_some(),
        "{} is not set up; check --state-dir, or run `saltgate serve` once",
        path.display()
    );
    let disk = Disk::open_state(path)?;
    if config.store.is_none() {
        disk.ensure_not_joined()?;
    }
    notes.ok(Escaped::path(path));
    Ok(Some(disk))
}

fn open_database(
    notes: &mut Notes,
    deployment: &Deployment,
    is_served: bool,
) -> anyhow::Result<Option<Store>> {
    let remedy = "check the setting `store`, the server, and the network";
    let opened = deployment.open_keys();
    let store = opened.inspect_err(|error| notes.problem(format_args!("{error:#}"), remedy)).ok();
    if let Some(database) = store.as_ref().and_then(InDatabase::database) {
        database::check(notes, database)?;
        database::masters(notes, database, is_served)?;
    }
    Ok(store)
}

fn daemon(notes: &mut Notes, state: &Disk) -> anyhow::Result<Option<Status>> {
    let Some(status) = ask_status(state)? else {
        notes.warn("no saltgate is serving this state folder", "start `saltgate serve`");
        return Ok(None);
    };
    if let Some(obstacle) = &status.obstacle {
        notes.problem(Escaped(obstacle.as_bytes()), "see the other findings, and the daemon's log");
    }
    for Fault { cause, what } in &status.faults {
        if Some(what) != status.obstacle.as_ref() {
            notes.problem(Escaped(what.as_bytes()), cause.remedy());
        }
    }
    // A fault of the engine is left out, since the check of the engine reports it.
    let left =
        status.master.iter().flat_map(|it| &it.left).filter(|it| it.cause != PassCause::Engine);
    for PassReason { cause, what } in left {
        let what = format!("sign-ins are left to the master: {}", Escaped(what.as_bytes()));
        notes.warn(what, cause.remedy());
    }
    notes.ok_if_silent(format_args!("process {} is ready", status.pid));
    Ok(Some(status))
}

/// A running daemon looks at these by itself, as its own user.
fn disks(
    notes: &mut Notes,
    state: Option<&Store>,
    master: Option<&MasterSettings>,
) -> anyhow::Result<()> {
    let keys = master.and_then(|master| Disk::open_shared(master.minion_key_dir()).ok());
    let disks = state.map(Store::disk).into_iter().chain(&keys);
    for error in disks.filter_map(|disk| disk.check_writable().err()) {
        notes.problem(unwritable(error).what, Cause::Disk.remedy());
    }
    Ok(())
}

#[derive(Default)]
struct Report(Vec<Finding>);

/// The findings of the check under way.
struct Notes {
    check: &'static str,
    findings: Vec<Finding>,
    /// How many there was no room for, and the worst of those.
    left_out: (usize, Level),
}

impl Report {
    /// A check that cannot be made is a problem, and stops no other.
    fn check<T>(
        &mut self,
        check: &'static str,
        run: impl FnOnce(&mut Notes) -> anyhow::Result<T>,
    ) -> Option<T> {
        let mut notes = Notes { check, findings: Vec::new(), left_out: (0, Level::Ok) };
        let result = run(&mut notes).inspect_err(|error| {
            notes.problem(format_args!("{error:#}"), "fix that, as root or the folder's owner");
        });
        self.0.append(&mut notes.findings);
        if let (count @ 1.., level) = notes.left_out {
            let remedy = Some("fix those above, and run this again".into());
            self.0.push(Finding { check, level, what: format!("and {count} more"), remedy });
        }
        result.ok()
    }
}

impl Notes {
    fn ok(&mut self, what: impl Display) {
        self.add(Level::Ok, what.to_string(), None);
    }

    fn ok_if_silent(&mut self, what: impl Display) {
        if self.findings.is_empty() {
            self.ok(what);
        }
    }

    fn warn(&mut self, what: impl Display, remedy: impl Display) {
        self.add(Level::Warning, what.to_string(), Some(remedy.to_string()));
    }

    fn problem(&mut self, what: impl Display, remedy: impl Display) {
        self.add(Level::Problem, what.to_string(), Some(remedy.to_string()));
    }

    fn add(&mut self, level: Level, what: String, remedy: Option<String>) {
        if self.findings.len() < MAX_FINDINGS {
            self.findings.push(Finding { check: self.check, level, what, remedy });
        } else {
            self.left_out = (self.left_out.0 + 1, self.left_out.1.max(level));
        }
    }
}
