//! The master behind saltgate, and its engine.

use std::path::Path;

use saltgate_proto::text::Escaped;
use saltgate_stock_master::settings::MasterSettings;
use saltgate_stock_master::{Engine, Terms};

use super::Notes;
use crate::setup::SetupPlan;

pub(super) fn engine(notes: &mut Notes, etc: &Path, state_dir: &Path, settings: &MasterSettings) {
    let set_up = format!("run `{}`, and restart the master", super::ports::set_up(etc));
    match &Engine::connect(&settings.sock_dir) {
        Err(error) => notes.problem(
            format_args!("it does not answer ({error}), so sign-ins are left to the master"),
            format_args!("start the master; if it is running, {set_up}"),
        ),
        Ok(engine) => running(notes, engine, settings, &set_up),
    }
    for obstacle in &settings.obstacles {
        notes.warn(obstacle, "remove that setting, or sign-ins stay with the master");
    }
    for unread in &settings.unread {
        notes.warn(Escaped(unread.as_bytes()), "fix the file, or move it away");
    }
    match SetupPlan::install(etc, None, None, None, Some(state_dir)) {
        Ok((plan, _)) if plan.is_empty() => {}
        Ok(_) => notes.warn("its files are missing or out of date", set_up),
        // The check of the ports names this cause, and its remedy.
        Err(_) if !settings.other_transports.is_empty() => {}
        Err(error) => notes.warn(format_args!("its files cannot be checked: {error:#}"), set_up),
    }
}

fn running(notes: &mut Notes, engine: &Engine, settings: &MasterSettings, set_up: &str) {
    let hello = &engine.hello;
    let differing = settings.differences(&hello.settings).join(", ");
    if differing.is_empty() {
        notes.ok(format_args!("it answers, in Salt {}", Escaped(hello.salt.as_bytes())));
    } else {
        let what = "the master runs with other settings than its files hold";
        notes.problem(format_args!("{what}: {differing}"), "restart the master");
    }
    if let Some(obstacle) = Terms::of(settings, Some(hello)).obstacle {
        let remedy = "minions work, since the master answers their sign-ins; for saltgate's \
            speed in a storm, change that on the master";
        notes.warn(obstacle, remedy);
    } else if let Some(known) = hello.release().and_then(|release| release.newer_than()) {
        notes.warn(
            format_args!(
                "the master is newer than Salt {known}, so saltgate compares its own answers \
                 with the master's first"
            ),
            "see in `saltgate status` who answers sign-ins, and upgrade saltgate when you can",
        );
    }
    if !hello.can_hurry {
        notes.warn(
            "the master runs an older engine, with which a new publish key after a revocation \
             can wait for loop_interval",
            set_up,
        );
    }
}
