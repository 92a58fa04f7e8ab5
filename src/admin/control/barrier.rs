//! How a command makes sure that the history holds every sign-in answered so far.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::{Value, json};

use super::protocol::{Code, Failure, done};
use super::{MAX_REQUEST_BYTES, SOCKET, VERSION};
use crate::gate::Journal;
use crate::store::Disk;

const PATIENCE: Duration = Duration::from_secs(10);

/// The daemon's side.
pub(super) async fn answer(journal: &Journal) -> Result<Value, Failure> {
    let off = || Code::Unsupported.because("it runs with history = false");
    let written = journal.sightings.get().ok_or_else(off)?.barrier().await;
    written.map(|()| done()).map_err(|error| Code::Failed.because(error))
}

/// Waits for the daemon of a state folder to write its history. A stopped one has done so.
pub fn flush_history(state: &Disk) -> anyhow::Result<()> {
    let mut socket = match UnixStream::connect(state.short_path(SOCKET)) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            return Ok(());
        }
        socket => socket?,
    };
    socket.set_read_timeout(Some(PATIENCE))?;
    let request = json!({ "version": VERSION, "command": "flush_history" });
    socket.write_all(format!("{request}\n").as_bytes())?;
    let mut line = String::new();
    BufReader::new(socket.take(MAX_REQUEST_BYTES))
        .read_line(&mut line)
        .context("it does not answer")?;
    match serde_json::from_str::<Value>(&line).context("it does not answer")?.get("error") {
        Some(problem) => bail!("{problem}"),
        None => Ok(()),
    }
}
