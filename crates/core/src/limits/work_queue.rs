//! The bounded, paced queue between connections and the RSA threads.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::fair_queue::{Class, FairQueue, Place};
use super::{Rate, source};

/// How many requests of each class may wait. Separate, so that strangers cannot fill the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueLimits {
    /// Requests with an accepted key.
    pub known: usize,
    pub other: usize,
}

struct State<Job> {
    jobs: FairQueue<Job>,
    pace: Rate,
    closed: bool,
}

pub struct WorkQueue<Job> {
    state: Mutex<State<Job>>,
    arrival: Condvar,
    limits: QueueLimits,
    hasher: RandomState,
}

/// A waiting job. Dropping this cancels the job, unless a thread has taken it.
pub struct Ticket<'a, Job> {
    queue: &'a WorkQueue<Job>,
    place: Place,
}

impl<Job> WorkQueue<Job> {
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
    ) -> Option<Ticket<'_, Job>> {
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

    /// Blocks until there is a job to run, or gives `None` once the queue is closed. With it come
    /// others, up to `most` in all, if they are waiting already and the pace allows.
    pub fn next(&self, most: usize) -> Option<Vec<Job>> {
        let mut state = self.state.lock();
        while !state.closed {
            if state.len() == 0 {
                self.arrival.wait(&mut state);
            } else if let Err(wait) = state.pace.take() {
                self.arrival.wait_for(&mut state, wait);
            } else {
                let first = Vec::from_iter(state.jobs.pop(Instant::now()));
                return Some(state.fill(first, most));
            }
        }
        None
    }

    /// The same, but it does not wait, and so may give no job.
    pub fn waiting(&self, most: usize) -> Vec<Job> {
        self.state.lock().fill(Vec::new(), most)
    }

    pub fn depth(&self) -> usize {
        self.state.lock().len()
    }

    /// Makes every call of `next` give `None`, also those that wait.
    pub fn close(&self) {
        self.state.lock().closed = true;
        self.arrival.notify_all();
    }
}

impl<Job> State<Job> {
    fn fill(&mut self, mut batch: Vec<Job>, most: usize) -> Vec<Job> {
        let now = Instant::now();
        while batch.len() < most && !self.closed && self.len() > 0 && self.pace.take().is_ok() {
            batch.extend(self.jobs.pop(now));
        }
        batch
    }

    fn len(&self) -> usize {
        self.jobs.len(Class::Known) + self.jobs.len(Class::Other)
    }
}

impl<Job> Ticket<'_, Job> {
    /// Takes the job out of the queue, and says whether it was still there.
    pub fn cancel(&self) -> bool {
        let job = self.queue.state.lock().jobs.remove(self.place);
        job.is_some()
    }
}

impl<Job> Drop for Ticket<'_, Job> {
    fn drop(&mut self) {
        self.cancel();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first `count` batches of up to four, from six jobs of which the second is cancelled.
    fn batches(per_second: u32, count: usize) -> Vec<Vec<u8>> {
        let queue = WorkQueue::new(QueueLimits { known: 9, other: 9 });
        queue.set_pace(per_second);
        // Arrivals lie ahead, so that a slow machine cannot make the newest go first.
        let (from, at) =
            ([127, 0, 0, 1].into(), Instant::now() + std::time::Duration::from_secs(99));
        let tickets = [0, 1, 2, 3, 4, 5].map(|n| queue.push(Class::Known, from, at, n).unwrap());
        assert!(tickets[1].cancel());
        (0..count).map(|_| queue.next(4).unwrap()).collect()
    }

    #[test]
    fn a_batch_is_what_waits_already() {
        assert_eq!(batches(0, 2), [vec![0, 2, 3, 4], vec![5]]);
    }

    #[test]
    fn each_job_of_a_batch_takes_a_turn_of_the_pace() {
        assert_eq!(batches(1, 1), [[0]]);
    }
}
