//! Threads for the minions' private-key work.
//!
//! A fleet does more RSA than its server, and real minions do it on their own machines. So the
//! checks give way to the sockets, and to a server that shares the cores.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::fleet::{Fleet, Opened, Sealed};

/// Below a throwaway's RSA threads, which run at 10.
const NICENESS: i32 = 17;
const QUEUED_JOBS: usize = 256;
/// So many minions fill the vectors, however many ciphertexts each has.
const MINIONS_AT_ONCE: usize = 8;

/// Decrypts for the minions of the sample, several at once and at a low priority.
pub type Decrypter = Pool<Sealed, Opened>;
/// Makes requests for pillar. A minion waits for that, so a low priority would slow the load down.
pub type Signer = Pool<Box<dyn FnOnce() -> Signed + Send>, Signed>;
type Signed = Result<Option<Vec<u8>>>;

/// The threads end when it is dropped.
pub struct Pool<Job, Output>(mpsc::Sender<(Job, oneshot::Sender<Output>)>);

impl Decrypter {
    pub fn start(threads: usize, fleet: Arc<Fleet>) -> Result<Self> {
        // Jobs that get no output fail in `run`.
        let work = move |jobs: Vec<_>| fleet.decrypt_all(&jobs).unwrap_or_default();
        Self::spawn(threads, NICENESS, MINIONS_AT_ONCE, work)
    }
}

impl Signer {
    pub fn start(threads: usize) -> Result<Self> {
        Self::spawn(threads, 0, 1, |jobs| jobs.into_iter().map(|job| job()).collect())
    }
}

impl<Job: Send + 'static, Output: Send + 'static> Pool<Job, Output> {
    /// Each thread hands `work` the jobs that wait already, up to `most`.
    fn spawn(
        threads: usize,
        niceness: i32,
        most: usize,
        work: impl Fn(Vec<Job>) -> Vec<Output> + Clone + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<(Job, oneshot::Sender<Output>)>(QUEUED_JOBS);
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let (receiver, work) = (receiver.clone(), work.clone());
            let serve = move || {
                // On Linux this holds for the one thread. Results are right without it.
                let _ = rustix::process::nice(niceness);
                let mut batch = Vec::new();
                while receiver.lock().blocking_recv_many(&mut batch, most) > 0 {
                    let (jobs, senders): (_, Vec<_>) = batch.drain(..).unzip();
                    senders.into_iter().zip(work(jobs)).for_each(|(to, it)| drop(to.send(it)));
                }
            };
            let thread = std::thread::Builder::new().name("verifier".into());
            thread.spawn(serve).context("cannot start a thread")?;
        }
        Ok(Self(sender))
    }

    pub async fn run(&self, job: Job) -> Result<Output> {
        let (sender, output) = oneshot::channel();
        // A job that cannot be queued drops its sender, which is the error below.
        let _ = self.0.send((job, sender)).await;
        output.await.context("a verifier thread has failed")
    }
}
