//! The client of the control socket. Every command that talks to the daemon uses it.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, bail};
use saltgate_core::mirror::MissingChoice;
use saltgate_core::sign_in::Forecast;
use saltgate_core::state::Disk;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::front::SurveyReport;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::protocol::{CaughtUp, VERSION};
use super::{DEADLINE, SOCKET};
use crate::daemon::admin::status::Status;

const MAX_REPLY_BYTES: u64 = 1 << 20;
const WRITE_PATIENCE: Duration = Duration::from_secs(10);

/// The status of the daemon that serves the state folder, or `None` if none does.
pub fn ask_status(state: &Disk) -> anyhow::Result<Option<Status>> {
    let status = call(state, json!({ "command": "status" }), DEADLINE);
    status.with_context(|| format!("the daemon of {} gave no status", state.path().display()))
}

/// What the daemon would do with a minion, or `None` if no daemon serves the state folder.
pub fn test_policy(
    state: &Disk,
    id: &MinionId,
    address: IpAddr,
) -> anyhow::Result<Option<Forecast>> {
    let request = json!({ "command": "test_policy", "id": id, "address": address });
    call(state, request, DEADLINE).context("the daemon gave no answer")
}

/// Has the daemon make its admission policy the fleet's, and says whether there is a daemon.
pub fn adopt_policy(state: &Disk) -> anyhow::Result<bool> {
    Ok(call::<Value>(state, json!({ "command": "adopt_policy" }), WRITE_PATIENCE)?.is_some())
}

/// Has the daemon bring its master's key folders up to date, or gives `None` if there is no daemon.
pub fn catch_up_mirror(
    state: &Disk,
    missing: Option<MissingChoice>,
) -> anyhow::Result<Option<CaughtUp>> {
    call(state, json!({ "command": "catch_up_mirror", "missing": missing }), 2 * WRITE_PATIENCE)
}

/// What the minions say of their pins, or `None` if there is no daemon.
pub fn rekey_survey(state: &Disk, begin: bool) -> anyhow::Result<Option<SurveyReport>> {
    call(state, json!({ "command": "rekey_survey", "begin": begin }), WRITE_PATIENCE)
}

/// Waits for the daemon of a state folder to write its history. A stopped one has done so.
pub fn flush_history(state: &Disk) -> anyhow::Result<()> {
    call::<Value>(state, json!({ "command": "flush_history" }), WRITE_PATIENCE).map(drop)
}

/// The daemon's events as lines, from `subscribed` on, or `None` if no daemon serves the folder.
pub fn subscribe(state: &Disk) -> anyhow::Result<Option<impl BufRead + use<>>> {
    let reply = ask(state, json!({ "command": "events" }), None)
        .context("the daemon took no subscriber")?;
    Ok(reply.map(|(first, rest)| io::Cursor::new(first).chain(rest)))
}

/// The reply to one request, or `None` if no daemon serves the state folder.
fn call<T: DeserializeOwned>(
    state: &Disk,
    request: Value,
    patience: Duration,
) -> anyhow::Result<Option<T>> {
    let reply = ask(state, request, Some(patience))?;
    Ok(reply.map(|(line, _)| serde_json::from_str(&line)).transpose()?)
}

/// Gives the reply's first line, unless that is an error, and the connection after it.
fn ask(
    state: &Disk,
    mut request: Value,
    patience: Option<Duration>,
) -> anyhow::Result<Option<(String, BufReader<UnixStream>)>> {
    let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::ConnectionRefused);
    let mut socket = match UnixStream::connect(state.short_path(SOCKET)) {
        Err(error) if is_absent(error.kind()) => return Ok(None),
        socket => socket?,
    };
    socket.set_read_timeout(patience)?;
    request["version"] = VERSION.into();
    // An error is ignored, because `main` takes a broken pipe for a success: it thinks that the
    // reader of the output has left. If the daemon has closed, the read below fails instead.
    let _ = socket.write_all(format!("{request}\n").as_bytes());
    let (mut rest, mut line) = (BufReader::new(socket), String::new());
    match (rest.by_ref().take(MAX_REPLY_BYTES).read_line(&mut line), patience) {
        (Ok(1..), _) => {}
        (Err(error), Some(patience)) if error.kind() == ErrorKind::WouldBlock => {
            bail!("no reply in {patience:?}")
        }
        (Err(error), _) if error.kind() != ErrorKind::ConnectionReset => return Err(error.into()),
        _ => bail!("it closed the connection"),
    }
    let reply: Value = serde_json::from_str(&line)?;
    if let Some(problem) = reply["error"].as_str() {
        bail!("{}", Escaped(problem.as_bytes()));
    }
    Ok(Some((line, rest)))
}
