//! The `events` command.

use std::io;

use saltgate_core::telemetry::Telemetry;
use saltgate_core::telemetry::events::{Event, Stamped};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::protocol::{EventKind, line};

/// Events that one subscriber has not taken yet. Past this it misses events.
const MAX_UNSENT_BYTES: usize = 256 * 1024;

/// Keeps taking events whether or not the client reads, so that a stalled one holds only
/// its own bounded buffer.
pub(super) async fn events(
    mut stream: UnixStream,
    telemetry: &Telemetry,
    only: Option<Vec<EventKind>>,
) -> io::Result<()> {
    let is_wanted = |event: &Event| {
        only.as_ref().zip(kind(event)).is_none_or(|(wanted, kind)| wanted.contains(&kind))
    };
    let mut events = telemetry.events.subscribe();
    let (mut reader, mut writer) = stream.split();
    let (mut unsent, mut missed) = (line(&Stamped::from(Event::Subscribed))?, 0);
    loop {
        if missed > 0 && unsent.is_empty() {
            unsent = line(&Stamped::from(Event::Missed { count: std::mem::take(&mut missed) }))?;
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
                        unsent.extend(line(&*event)?);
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
