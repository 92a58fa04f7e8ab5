//! Socket activation: listeners that systemd holds open from one run to the next.

use std::net::TcpListener;

use anyhow::{Context, ensure};
use listenfd::ListenFd;
use rustix::net::sockopt;

const MAX_LISTENERS: i64 = 64;

/// The listeners that this process was started with.
///
/// Call it first of all: it changes the environment, and takes descriptors by their numbers.
pub fn inherited_listeners() -> anyhow::Result<Vec<TcpListener>> {
    const REMEDY: &str = "the socket unit must have only ListenStream ports, and Accept=no";
    // The crate makes a list of whatever length the variable names.
    let count = std::env::var("LISTEN_FDS").ok().and_then(|count| count.parse().ok());
    ensure!(count.unwrap_or(0) <= MAX_LISTENERS, "LISTEN_FDS is over {MAX_LISTENERS}");
    let mut passed = ListenFd::from_env();
    let indices = 0..passed.len();
    let take = |index| {
        let listener = passed.take_tcp_listener(index).ok().flatten();
        listener
            .filter(|listener| sockopt::socket_acceptconn(listener) == Ok(true))
            .with_context(|| format!("inherited socket {} is no TCP listener; {REMEDY}", index + 1))
    };
    indices.map(take).collect()
}
