//! The bounded, paced queue between connections and the RSA threads.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::fair_queue::{Class, FairQueue, Place};
use super::{Rate, source};

/// A piece of RSA work.
pub type Job = Box<dyn FnOnce() + Send>;

/// How many requests of each class may wait. Separate, so that strangers cannot fill the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueLimits {
    /// Requests with an accepted key.
    pub known: usize,
    /// All others.
    pub other: usize,
}

struct State {
    jobs: FairQueue<Job>,
    pace: Rate,
    closed: bool,
}

/// Jobs that wait for a thread.
pub struct WorkQueue {
    state: Mutex<State>,
    arrival: Condvar,
    limits: QueueLimits,
    hasher: RandomState,
}

/// A waiting job. Dropping this cancels the job, unless a thread has taken it.
pub struct Ticket<'a> {
    queue: &'a WorkQueue,
    place: Place,
}

impl WorkQueue {
    /// An empty queue with no limit on its pace.
    pub fn new(limits: QueueLimits) -> Self {
        let state = State { jobs: FairQueue::new(), pace: Rate::new(0, 0), closed: false };
        Self {
            state: Mutex::new(state),
            arrival: Condvar::new(),
            limits,
            hasher: RandomState::new(),
        }
    }

    /// Hands out at most this many jobs a second; 0 is no limit.
    pub fn set_pace(&self, per_second: u32) {
        // A twentieth of a second in hand makes up for threads that wake late.
        self.state.lock().pace = Rate::new(per_second, per_second / 20 + 1);
        self.arrival.notify_all();
    }

    /// Adds a job, unless its class is full.
    pub fn push(
        &self,
        class: Class,
        from: IpAddr,
        arrived: Instant,
        job: Job,
    ) -> Option<Ticket<'_>> {
        let limit = match class {
            Class::Known => self.limits.known,
            Class::Other => self.limits.other,
        };
        let source = self.hasher.hash_one(source(from));
        let mut state = self.state.lock();
        if state.closed || state.jobs.len(class) >= limit {
            return None;
        }
        let place = state.jobs.push(class, source, arrived, job);
        drop(state);
        self.arrival.notify_one();
        Some(Ticket { queue: self, place })
    }

    /// Blocks until there is a job to run, or gives `None` once the queue is closed.
    pub fn next(&self) -> Option<Job> {
        let mut state = self.state.lock();
        while !state.closed {
            if state.len() == 0 {
                self.arrival.wait(&mut state);
            } else if let Err(wait) = state.pace.take() {
                self.arrival.wait_for(&mut state, wait);
            } else {
                return state.jobs.pop(Instant::now());
            }
        }
        None
    }

    /// How many jobs are waiting.
    pub fn depth(&self) -> usize {
        self.state.lock().len()
    }

    /// Sends every waiting thread home.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.arrival.notify_all();
    }
}

impl State {
    fn len(&self) -> usize {
        self.jobs.len(Class::Known) + self.jobs.len(Class::Other)
    }
}

impl Ticket<'_> {
    /// Takes the job out of the queue, and says whether it was still there.
    pub fn cancel(&self) -> bool {
        let job = self.queue.state.lock().jobs.remove(self.place);
        job.is_some()
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}
