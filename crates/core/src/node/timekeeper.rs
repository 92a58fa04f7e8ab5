//! The thread that does what falls due between requests.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use saltgate_proto::fault::Cause;

use super::Node;
use crate::os::thread::OwnedThread;
use crate::requests::Opener;

/// How often a rotation is looked for.
const TICK: Duration = Duration::from_millis(250);
const TICKS_PER_CHECK: u64 = 20;
const TICKS_PER_SWEEP: u64 = 40;

/// Dropping it stops the thread, and waits for it.
pub struct Timekeeper {
    _thread: OwnedThread,
}

impl Timekeeper {
    /// Calls the tick of the node's key holder a few times a second.
    ///
    /// It also keeps the faults in the metrics, unless the node has a relay. Finding them can be
    /// slow, and must not delay the tick that notices a restart of the master.
    pub fn start(node: &Node, opener: Option<Arc<Opener>>) -> std::io::Result<Self> {
        let (holder, shows_faults) = (Arc::clone(&node.holder), node.relay().is_none());
        let (stop, stopped) = sync_channel::<()>(0);
        let keep_time = move || {
            let metrics = &holder.telemetry().metrics;
            for tick in 1.. {
                let work = || {
                    holder.tick();
                    if shows_faults && tick % TICKS_PER_CHECK == 1 {
                        metrics.show_faults(&Cause::OF_AUTH, &holder.faults());
                    }
                };
                if catch_unwind(AssertUnwindSafe(work)).is_err() {
                    metrics.listener_restarts.inc();
                }
                opener.iter().filter(|_| tick % TICKS_PER_SWEEP == 0).for_each(|it| it.sweep());
                if stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        Ok(Self { _thread: OwnedThread::start("timekeeper", move || drop(stop), keep_time)? })
    }
}
