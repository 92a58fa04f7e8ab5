//! Asking a running daemon how it is.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail, ensure};

use super::{DEADLINE, SOCKET, VERSION};
use crate::admin::status::Status;
use crate::store::Disk;
use crate::text::Escaped;

const MAX_REPLY_BYTES: u64 = 1 << 20;

/// The status of the daemon that serves the state folder, or `None` if none does.
pub fn ask_status(disk: &Disk) -> anyhow::Result<Option<Status>> {
    let ask = || {
        let is_absent = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
        };
        let mut socket = match UnixStream::connect(disk.short_path(SOCKET)) {
            Err(error) if is_absent(&error) => return Ok(None),
            socket => socket?,
        };
        socket.set_read_timeout(Some(DEADLINE))?;
        let request = serde_json::json!({ "version": VERSION, "command": "status" });
        socket.write_all(format!("{request}\n").as_bytes())?;
        let mut line = String::new();
        match BufReader::new(socket.take(MAX_REPLY_BYTES)).read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("no reply in {DEADLINE:?}")
            }
            read => ensure!(read? > 0, "it closed the connection"),
        }
        let reply: serde_json::Value = serde_json::from_str(&line)?;
        if let Some(problem) = reply["error"].as_str() {
            bail!("{}; if it is an older release, restart it", Escaped(problem.as_bytes()));
        }
        Ok(Some(serde_json::from_value(reply)?))
    };
    ask().with_context(|| format!("the daemon of {} gave no status", disk.path().display()))
}
