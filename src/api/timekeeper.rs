//! The thread that does what falls due between requests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::fault::Cause;
use crate::gate::{Gate, Opener};

/// How often a rotation is looked for.
const TICK: Duration = Duration::from_millis(250);
const TICKS_PER_CHECK: u64 = 20;
const TICKS_PER_SWEEP: u64 = 40;

/// Dropping it stops the thread, and waits for it.
pub(super) struct Timekeeper(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Timekeeper {
    pub(super) fn start(gate: Arc<Gate>, opener: Arc<Opener>) -> std::io::Result<Self> {
        let (stop, stopped) = sync_channel(0);
        let thread = std::thread::Builder::new().name("timekeeper".into()).spawn(move || {
            for tick in
                (1..).take_while(|_| stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout))
            {
                let work = || {
                    gate.tick();
                    if tick % TICKS_PER_CHECK == 1 {
                        gate.metrics().show_faults(&Cause::OF_GATE, &gate.faults());
                    }
                };
                if catch_unwind(AssertUnwindSafe(work)).is_err() {
                    gate.metrics().listener_restarts.inc();
                }
                if tick % TICKS_PER_SWEEP == 0 {
                    opener.sweep();
                }
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Timekeeper {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
