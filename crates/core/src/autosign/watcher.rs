//! The thread that reads rule files, so that no sign-in waits for a large one.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(250);

/// Dropping it ends the thread without waiting for it, since a sign-in may be the last holder.
pub(super) struct Watcher {
    _alive: SyncSender<()>,
}

impl Watcher {
    pub(super) fn start(look: impl Fn() + Send + 'static) -> io::Result<Self> {
        let (alive, ended) = sync_channel(0);
        std::thread::Builder::new().name("rule-files".into()).spawn(move || {
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                look();
            }
        })?;
        Ok(Self { _alive: alive })
    }
}
