//! `saltgate events`.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail};
use clap::Args;

use super::Location;
use crate::admin::control::{SOCKET, VERSION};
use crate::store::Disk;

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    location: Location,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let state_dir = arguments.location.load()?.state_dir();
    let disk = Disk::open_state(&state_dir)?;
    let mut socket = UnixStream::connect(disk.short_path(SOCKET)).with_context(|| {
        format!("no saltgate is serving the state folder {}", state_dir.display())
    })?;
    let request = serde_json::json!({ "version": VERSION, "command": "events" });
    // If the daemon has closed already, the missing answer below says so.
    let _ = socket.write_all(format!("{request}\n").as_bytes());

    let mut lines = BufReader::new(socket);
    let mut line = String::new();
    if lines.read_line(&mut line).unwrap_or_default() == 0 {
        bail!("the daemon took no further subscriber");
    }
    if let Some(problem) = serde_json::from_str::<serde_json::Value>(&line)?.get("error") {
        bail!("the daemon refused: {problem}");
    }
    // A daemon that stops may cut the last line short.
    while line.ends_with('\n') {
        io::stdout().write_all(line.as_bytes())?;
        line.clear();
        lines.read_line(&mut line)?;
    }
    bail!("the daemon stopped")
}
