//! What a service manager is told: ready, reloading, stopping, and still alive.

use std::io;
use std::thread;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::runtime::Handle;

/// So many signs of life are sent in the time that the manager waits for one.
const BEATS_PER_DEADLINE: u32 = 4;

/// Says that the daemon serves, with a line for `systemctl status`.
pub fn ready(status: &str) {
    send(&[NotifyState::Ready, NotifyState::Status(status)]);
}

/// Says that a reload has begun. [`ready`] ends it.
pub fn reloading() {
    // With the time, `Type=notify-reload` works too.
    let now = NotifyState::monotonic_usec_now().ok();
    send(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
}

/// Says that the drain has begun.
pub fn stopping() {
    send(&[NotifyState::Stopping, NotifyState::Status("Stopping")]);
}

/// Feeds the manager's watchdog, if it has one, for as long as the current runtime turns.
///
/// It asks neither the store nor the master, since a restart would not bring those back.
pub fn feed_watchdog() -> io::Result<()> {
    if let Some(deadline) = sd_notify::watchdog_enabled() {
        let (runtime, period) = (Handle::current(), deadline / BEATS_PER_DEADLINE);
        // A busy manager can block the sender, so that is no I/O thread.
        let feed = move || beat(&runtime, period, || send(&[NotifyState::Watchdog]));
        thread::Builder::new().name("watchdog".into()).spawn(feed)?;
    }
    Ok(())
}

/// Calls `alive` each time that the runtime has run a task through a timer, until it shuts down.
fn beat(runtime: &Handle, period: Duration, alive: impl Fn()) {
    let turn = || runtime.spawn(async move { tokio::time::sleep(period).await });
    while runtime.block_on(turn()).is_ok() {
        alive();
    }
}

fn send(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot reach the service manager at NOTIFY_SOCKET");
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[test]
    fn a_stuck_runtime_gives_no_sign_of_life() {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_time().build().unwrap();
        let (stuck, is_stuck) = mpsc::sync_channel(1);
        let (free, freed) = mpsc::sync_channel::<()>(1);
        runtime.spawn(async move {
            stuck.send(()).unwrap();
            freed.recv().unwrap_err();
        });
        is_stuck.recv_timeout(PATIENCE).unwrap();

        let (handle, (alive, beats)) = (runtime.handle().clone(), mpsc::sync_channel(1));
        let period = Duration::from_millis(1);
        let beating = thread::spawn(move || beat(&handle, period, || _ = alive.try_send(())));
        assert!(beats.recv_timeout(period * 200).is_err());
        drop(free);
        for _ in 0..3 {
            beats.recv_timeout(PATIENCE).unwrap();
        }
        drop(runtime);
        beating.join().unwrap();
    }
}
