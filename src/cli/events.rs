//! `saltgate events`.

use std::io::{self, BufRead, Write};

use anyhow::{Context, bail};
use saltgate_core::state::Disk;

use super::Location;
use super::status::not_served;
use crate::daemon::admin::control;

pub(super) fn run(location: &Location) -> anyhow::Result<()> {
    let state_dir = location.resolve()?.state_dir();
    let events = control::subscribe(&Disk::open_state(&state_dir)?)?;
    let (mut events, mut line) = (events.with_context(|| not_served(&state_dir))?, String::new());
    // A daemon that stops may cut the last line short.
    while events.read_line(&mut line)? > 0 && line.ends_with('\n') {
        io::stdout().write_all(line.as_bytes())?;
        line.clear();
    }
    bail!("the daemon stopped")
}
