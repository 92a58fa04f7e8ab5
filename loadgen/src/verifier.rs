//! Threads for the minions' private-key work.
//!
//! A fleet does more RSA than its server, and real minions do it on their own machines. So the
//! checks give way to the sockets, and to a server that shares the cores.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

/// Below a throwaway's RSA threads, which run at 10.
pub const NICENESS: i32 = 17;
const QUEUED_JOBS: usize = 256;

type Job = Box<dyn FnOnce() + Send>;

/// The threads end when it is dropped.
pub struct Pool(mpsc::Sender<Job>);

impl Pool {
    pub fn start(threads: usize, niceness: i32) -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<Job>(QUEUED_JOBS);
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let receiver = receiver.clone();
            let next = move || receiver.lock().blocking_recv();
            let work = move || {
                // On Linux this holds for the one thread. Results are right without it.
                let _ = rustix::process::nice(niceness);
                std::iter::from_fn(next).for_each(|job| job());
            };
            let thread = std::thread::Builder::new().name("verifier".into());
            thread.spawn(work).context("cannot start a thread")?;
        }
        Ok(Self(sender))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        // A job that cannot be queued drops its sender, which is the error below.
        let _ = self.0.send(Box::new(move || drop(sender.send(job())))).await;
        result.await.context("a verifier thread has stopped")
    }
}
