//! The control socket: JSON lines in, JSON lines out. Only the state folder's owner and root can
//! connect. `docs/control.md` is its contract.

mod client;
mod commands;
mod protocol;

use std::fs::Permissions;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use saltgate_core::audit::Actor;
use saltgate_core::mirror::{MissingChoice, Until};
use saltgate_core::os::files;
use saltgate_core::state::Disk;
use saltgate_core::telemetry::Telemetry;
use saltgate_core::telemetry::events::{Event, Stamped};
use saltgate_proto::id::MinionId;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

pub use client::{
    adopt_policy, ask_status, catch_up_mirror, flush_history, rekey_survey, subscribe, test_policy,
};
pub use protocol::CaughtUp;
use protocol::{Code, Command, EventKind, Failure, Request, done};

use crate::daemon::health::Health;

/// The socket's name in the state folder.
pub const SOCKET: &str = "control.sock";
const MAX_CLIENTS: usize = 64;
/// Fewer than the clients, so that subscribers cannot shut a master out.
const MAX_SUBSCRIBERS: usize = 32;
/// Room for the longest key text, with its line ends escaped.
const MAX_REQUEST_BYTES: u64 = 32 * 1024;
/// The time allowed for the first request, for the rest of a later one, and to take a reply.
const DEADLINE: Duration = Duration::from_secs(5);

/// Listens in the state folder. The caller has claimed it, so no daemon uses a socket there.
pub fn bind(disk: &Disk) -> io::Result<UnixListener> {
    let path = disk.short_path(SOCKET);
    disk.as_owner(|| {
        files::optional(std::fs::remove_file(&path))?;
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    })
}

/// What all clients share.
pub struct Control {
    health: Arc<Health>,
    owner: u32,
    subscribers: Semaphore,
}

impl Control {
    /// Serves the user `owner`.
    pub fn new(health: Arc<Health>, owner: u32) -> Arc<Self> {
        Arc::new(Self { health, owner, subscribers: Semaphore::new(MAX_SUBSCRIBERS) })
    }

    /// Answers clients until this future is dropped.
    pub async fn serve(self: Arc<Self>, listener: Arc<UnixListener>) {
        let serve = |(stream, _)| {
            let control = Arc::clone(&self);
            // An error only means that the client has left.
            async move { drop(control.connection(stream).await) }
        };
        super::serve_bounded(MAX_CLIENTS, || listener.accept(), serve).await;
    }

    async fn connection(&self, stream: UnixStream) -> io::Result<()> {
        // The socket's mode is set only after it is bound, so the mode alone would leave a gap.
        let trusted = [0, self.owner, rustix::process::geteuid().as_raw()];
        let uid = stream.peer_cred()?.uid();
        if !trusted.contains(&uid) {
            return Ok(());
        }
        let mut stream = BufReader::new(stream);
        let last = loop {
            let Some(request) = timeout(DEADLINE, read_request(&mut stream)).await?? else {
                return Ok(());
            };
            let reply = match request {
                Ok(Request::Command(command)) => self.run(command, uid).await,
                Ok(Request::CatchUpMirror { missing }) => self.catch_up_mirror(missing).await,
                Ok(Request::FlushHistory {}) => self.flush_history().await,
                Ok(Request::TestPolicy { id, address }) => self.test_policy(id, address).await,
                Ok(Request::RekeySurvey { begin }) => self.rekey_survey(begin).await,
                Ok(Request::Status {}) => self.status().await,
                Ok(Request::Events { only }) => match self.subscribers.try_acquire() {
                    Ok(_seat) => {
                        let telemetry = self.health.assembly.node.telemetry();
                        return send_events(stream.into_inner(), telemetry, only).await;
                    }
                    Err(_) => break Code::Busy.because("it takes no further subscriber"),
                },
                Err(failure) => break failure,
            };
            send(&mut stream, &reply.unwrap_or_else(Value::from)).await?;
            // No deadline here, because a master keeps idle connections open.
            stream.fill_buf().await?;
        };
        send(&mut stream, &last.into()).await
    }

    async fn run(&self, command: Command, uid: u32) -> Result<Value, Failure> {
        if let (Some(front), Command::AdoptPolicy {}) =
            (self.health.assembly.front.clone(), &command)
        {
            let adopted =
                off_thread(move || front.adopt_policy(&Actor::user(uid, "control socket")));
            return adopted.await?.map(|()| done()).map_err(|error| Code::Failed.because(error));
        }
        let auth = self.health.assembly.auth.clone().ok_or_else(|| {
            Code::Unsupported.because(
                "a stock master holds its own keys, so only status and events are served here; \
                 use salt-key or `saltgate key`",
            )
        })?;
        off_thread(move || commands::run(&auth, command, uid)).await?
    }

    async fn catch_up_mirror(&self, choice: Option<MissingChoice>) -> Result<Value, Failure> {
        let mirror = self.health.assembly.front.as_ref().and_then(|front| front.mirror());
        let none =
            || Code::Unsupported.because("it runs no mirror of a database; see `saltgate status`");
        let mirror = mirror.ok_or_else(none)?;
        let catch_up = move || {
            let missing = mirror.missing(choice);
            let lag = mirror.catch_up(Until::Revocations, DEADLINE).err();
            serde_json::json!(CaughtUp::new(missing, lag.map(|error| format!("{error:#}"))))
        };
        off_thread(catch_up).await
    }

    async fn rekey_survey(&self, begin: bool) -> Result<Value, Failure> {
        let none = || Code::Unsupported.because("it is not in front of a stock master");
        let front = self.health.assembly.front.clone().ok_or_else(none)?;
        let report = off_thread(move || front.rekey_survey(begin)).await?;
        report.map(|it| serde_json::json!(it)).map_err(|it| Code::Failed.because(format!("{it:#}")))
    }

    async fn flush_history(&self) -> Result<Value, Failure> {
        let off = || Code::Unsupported.because("it runs with history = false");
        let sightings = self.health.assembly.node.telemetry().sightings.get();
        let written = sightings.ok_or_else(off)?.barrier().await;
        written.map(|()| done()).map_err(|error| Code::Failed.because(error))
    }

    async fn test_policy(&self, id: MinionId, address: IpAddr) -> Result<Value, Failure> {
        let holder = Arc::clone(&self.health.assembly.node.holder);
        Ok(serde_json::json!(off_thread(move || holder.forecast(&id, address)).await??))
    }

    async fn status(&self) -> Result<Value, Failure> {
        let health = Arc::clone(&self.health);
        off_thread(move || serde_json::json!(health.status())).await
    }
}

/// Syncs, scans and RSA stay off the threads that serve minions.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    let ran = tokio::task::spawn_blocking(work).await;
    ran.map_err(|_| Code::Failed.because("the command panicked"))
}

/// The next request, or `None` if the client has closed its end.
async fn read_request(
    stream: &mut BufReader<UnixStream>,
) -> io::Result<Option<Result<Request, Failure>>> {
    let mut line = Vec::new();
    let mut bounded = stream.take(MAX_REQUEST_BYTES);
    bounded.read_until(b'\n', &mut line).await?;
    if bounded.limit() == 0 && !line.ends_with(b"\n") {
        let problem = format_args!("a request is one line of at most {MAX_REQUEST_BYTES} bytes");
        return Ok(Some(Err(Code::BadRequest.because(problem))));
    }
    Ok((!line.is_empty()).then(|| Request::parse(&line)))
}

async fn send(stream: &mut BufReader<UnixStream>, reply: &Value) -> io::Result<()> {
    timeout(DEADLINE, stream.write_all(&protocol::line(reply)?)).await?
}

/// Events that one subscriber has not taken yet. Past this it misses events.
const MAX_UNSENT_BYTES: usize = 256 * 1024;

/// Keeps taking events whether or not the client reads, so that a stalled one holds only
/// its own bounded buffer.
async fn send_events(
    mut stream: UnixStream,
    telemetry: &Telemetry,
    only: Option<Vec<EventKind>>,
) -> io::Result<()> {
    let is_wanted = |event: &Event| {
        only.as_ref().zip(kind(event)).is_none_or(|(wanted, kind)| wanted.contains(&kind))
    };
    let mut events = telemetry.events.subscribe();
    let (mut reader, mut writer) = stream.split();
    let (mut unsent, mut missed) = (protocol::line(&Stamped::from(Event::Subscribed))?, 0);
    loop {
        if missed > 0 && unsent.is_empty() {
            unsent = protocol::line(&Stamped::from(Event::Missed {
                count: std::mem::take(&mut missed),
            }))?;
        }
        tokio::select! {
            biased;
            sent = writer.write(&unsent), if !unsent.is_empty() => drop(unsent.drain(..sent?)),
            event = events.next() => {
                let Some(event) = event else { return Ok(()) };
                let lost = match event.event {
                    Event::Missed { count } => count,
                    _ if !is_wanted(&event.event) => 0,
                    _ if missed > 0 || unsent.len() >= MAX_UNSENT_BYTES => 1,
                    _ => {
                        unsent.extend(protocol::line(&*event)?);
                        0
                    }
                };
                missed += lost;
                telemetry.metrics.dropped_events.inc_by(lost);
            }
            // The client has nothing more to say, so this is it leaving.
            _ = reader.read_u8() => return Ok(()),
        }
    }
}

fn kind(event: &Event) -> Option<EventKind> {
    Some(match event {
        Event::SignIn { .. } => EventKind::SignIn,
        Event::Disagreement { .. } => EventKind::Disagreement,
        Event::Key { .. } => EventKind::Key,
        Event::Revocation { .. } => EventKind::Revocation,
        Event::Rotation { .. } => EventKind::Rotation,
        Event::Reload { .. } => EventKind::Reload,
        Event::Subscribed | Event::Missed { .. } | Event::Unopened { .. } => return None,
    })
}
