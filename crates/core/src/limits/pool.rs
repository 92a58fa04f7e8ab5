//! Supervised threads for CPU-bound jobs. Nothing here knows of Salt.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::process::{getpid, getpriority_process, setpriority_process};

/// How much nicer than the process the threads are. They never rest in a storm, and a starved I/O
/// thread would not see in time which jobs nobody waits for any more.
const GIVE_WAY: i32 = 10;

/// Where a pool's jobs come from.
pub trait JobSource: Send + Sync + 'static {
    /// Blocks until there is a job, or gives `None` once closed.
    fn next(self: Arc<Self>) -> Option<Box<dyn FnOnce() + Send>>;
    /// Makes every present and future call of `next` give `None`.
    fn close(&self);
    fn panicked(&self);
}

struct Shared {
    source: Arc<dyn JobSource>,
    niceness: i32,
    /// The newest thread in each place. A thread joins the one that it replaces.
    threads: Mutex<Vec<Option<JoinHandle<()>>>>,
}

/// A fixed number of threads. Dropping it closes the source and waits for them.
pub struct Pool(Arc<Shared>);

impl Pool {
    pub fn start(size: usize, source: Arc<impl JobSource>) -> io::Result<Self> {
        let threads = Mutex::new((0..size).map(|_| None).collect());
        let niceness = getpriority_process(Some(getpid()))? + GIVE_WAY;
        let pool = Self(Arc::new(Shared { source, niceness, threads }));
        (0..size).try_for_each(|place| spawn(&pool.0, place))?;
        Ok(pool)
    }
}

fn spawn(shared: &Arc<Shared>, place: usize) -> io::Result<()> {
    let mut threads = shared.threads.lock();
    let (hand_over, predecessor) = std::sync::mpsc::sync_channel::<JoinHandle<()>>(1);
    let shared = Arc::clone(shared);
    let thread = std::thread::Builder::new().name(format!("rsa-{place}")).spawn(move || {
        let _ = predecessor.recv().map(JoinHandle::join);
        // On Linux this concerns the calling thread alone.
        let _ = setpriority_process(None, shared.niceness);
        work(&shared, place);
    })?;
    let _ = threads[place].replace(thread).map(|old| hand_over.send(old));
    Ok(())
}

fn work(shared: &Arc<Shared>, place: usize) {
    while let Some(job) = Arc::clone(&shared.source).next() {
        if catch_unwind(AssertUnwindSafe(job)).is_err() {
            shared.source.panicked();
            // A panic may have left this thread's own state half-changed, so a new one takes
            // over. If none can be had, this one is better than none.
            if spawn(shared, place).is_ok() {
                return;
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.source.close();
        let take = || self.0.threads.lock().iter_mut().find_map(Option::take);
        while let Some(thread) = take() {
            let _ = thread.join();
        }
    }
}

/// The panics within one job that serves several parties. Each costs only the party that caused it.
#[derive(Default)]
pub struct Panics(Vec<Box<dyn Any + Send>>);

impl Panics {
    /// Gives `None` if `work` panics.
    pub fn catch<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        catch_unwind(AssertUnwindSafe(work)).map_err(|panic| self.0.push(panic)).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// One output for each item. If `work` panics on all together, it gets each alone.
    pub fn catch_each<I, T>(
        &mut self,
        items: &[I],
        work: impl Fn(&[I]) -> Vec<T>,
    ) -> Vec<Option<T>> {
        match self.catch(|| work(items)) {
            Some(outputs) => outputs.into_iter().map(Some).collect(),
            None => {
                items.chunks(1).map(|item| Self::default().catch(|| work(item))?.pop()).collect()
            }
        }
    }

    /// Hands one panic on to the pool, which replaces the thread. `count` hears of each other one.
    pub fn resume(mut self, count: impl Fn()) {
        if let Some(panic) = self.0.pop() {
            self.0.iter().for_each(|_| count());
            resume_unwind(panic);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_shared_work_costs_only_its_cause_and_still_reaches_the_pool() {
        let (mut panics, counted) = (Panics::default(), std::cell::Cell::new(0));
        let divide = |items: &[u8]| items.iter().map(|item| 6 / item).collect();
        assert_eq!(panics.catch_each(&[1, 2], divide), [Some(6), Some(3)]);
        assert_eq!(panics.catch_each(&[1, 0, 2], divide), [Some(6), None, Some(3)]);
        assert_eq!(panics.catch(|| divide(&[0])), None);
        let resume = || panics.resume(|| counted.set(counted.get() + 1));
        assert!(catch_unwind(AssertUnwindSafe(resume)).is_err());
        assert_eq!(counted.get(), 1);
    }
}
