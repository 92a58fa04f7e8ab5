//! The control socket: one JSON line in, JSON lines out. Only the state folder's owner and root
//! can connect.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::events::{Event, Stamped};
use crate::files;
use crate::gate::{Journal, Service};
use crate::store::Disk;

/// The socket's name in the state folder.
pub const SOCKET: &str = "control.sock";
/// The version of the protocol.
pub const VERSION: u32 = 1;
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: u64 = 4096;
const REQUEST_DEADLINE: Duration = Duration::from_secs(5);
/// Events that one subscriber has not taken yet. Past this it misses events.
const MAX_UNSENT_BYTES: usize = 256 * 1024;

/// What a client sends.
#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    /// Must be [`VERSION`].
    pub version: u32,
    /// What is asked.
    pub command: Command,
}

/// What a client can ask for.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// The stream of events.
    Events,
}

/// Listens in the state folder. The caller has claimed it, so a socket there is a dead one.
pub fn bind(disk: &Disk) -> io::Result<UnixListener> {
    let path = disk.short_path(SOCKET);
    disk.as_owner(|| {
        files::optional(std::fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    })
}

/// Answers clients until this future is dropped.
pub async fn serve(listener: Arc<UnixListener>, service: Arc<dyn Service>, owner: u32) {
    let serve = |(stream, _)| {
        let service = Arc::clone(&service);
        // A client that leaves is no news.
        async move { drop(connection(stream, service.journal(), owner).await) }
    };
    super::serve_bounded(MAX_CLIENTS, || listener.accept(), serve).await;
}

async fn connection(mut stream: UnixStream, journal: &Journal, owner: u32) -> io::Result<()> {
    // The socket's mode is set only after it is bound, so the mode alone would leave a gap.
    let trusted = [0, owner, rustix::process::geteuid().as_raw()];
    if !trusted.contains(&stream.peer_cred()?.uid()) {
        return Ok(());
    }
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES));
    tokio::time::timeout(REQUEST_DEADLINE, reader.read_until(b'\n', &mut line)).await??;
    drop(reader);
    let problem = match serde_json::from_slice(&line) {
        Ok(Request { version: VERSION, command: Command::Events }) => {
            return stream_events(stream, journal).await;
        }
        Ok(_) => format!("this daemon speaks version {VERSION}"),
        Err(error) => error.to_string(),
    };
    stream.write_all(format!("{}\n", serde_json::json!({ "error": problem })).as_bytes()).await
}

/// Keeps taking events whether or not the client reads, so that a stalled one holds only
/// its own bounded buffer.
async fn stream_events(mut stream: UnixStream, journal: &Journal) -> io::Result<()> {
    let mut events = journal.events.subscribe();
    let (mut reader, mut writer) = stream.split();
    let (mut unsent, mut missed) = (Vec::new(), 0);
    append(&Event::Subscribed.into(), &mut unsent)?;
    loop {
        if missed > 0 && unsent.is_empty() {
            append(&Event::Missed { count: std::mem::take(&mut missed) }.into(), &mut unsent)?;
        }
        tokio::select! {
            biased;
            sent = writer.write(&unsent), if !unsent.is_empty() => drop(unsent.drain(..sent?)),
            event = events.next() => {
                let Some(event) = event else { return Ok(()) };
                let lost = match event.event {
                    Event::Missed { count } => count,
                    _ if missed > 0 || unsent.len() >= MAX_UNSENT_BYTES => 1,
                    _ => append(&event, &mut unsent).map(|()| 0)?,
                };
                missed += lost;
                journal.metrics.dropped_events.inc_by(lost);
            }
            // The client has nothing more to say, so this is it leaving.
            _ = reader.read_u8() => return Ok(()),
        }
    }
}

fn append(event: &Stamped, lines: &mut Vec<u8>) -> io::Result<()> {
    let line = serde_json::to_string(event)?;
    lines.extend(crate::text::inert_json(&line).bytes().chain([b'\n']));
    Ok(())
}
