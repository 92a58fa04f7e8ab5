//! Runs futures that read files or check signatures away from the I/O threads, so that a slow disk
//! or a large message holds up no other connection.
//!
//! It borrows a few of the runtime's blocking threads. A future takes one only while it is polled,
//! and a thread goes from one future to the next without sleeping.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// A thread for each core, within these bounds. Each may have a file open.
const THREADS: (usize, usize) = (2, 16);

/// A queue of futures, in order of arrival. It holds about as many as there are callers waiting.
pub struct Offload(Arc<Mutex<Queue>>);

struct Queue {
    woken: VecDeque<Arc<Task>>,
    spare_threads: usize,
    /// The length at which tasks that nobody waits for are cleared out.
    sweep_at: usize,
}

struct Task {
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    is_queued: AtomicBool,
    is_cancelled: AtomicBool,
    queue: Weak<Mutex<Queue>>,
    runtime: Handle,
}

impl Default for Offload {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spare_threads = cores.clamp(THREADS.0, THREADS.1);
        Self(Arc::new(Mutex::new(Queue { woken: VecDeque::new(), spare_threads, sweep_at: 0 })))
    }
}

impl Offload {
    /// Like awaiting `future`: dropping this drops it, and its panic comes out here.
    pub fn run<F>(&self, future: F) -> impl Future<Output = F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (sender, output) = oneshot::channel();
        let future = AssertUnwindSafe(future).catch_unwind().map(|it| drop(sender.send(it)));
        let task = Arc::new(Task {
            future: Mutex::new(Some(future.boxed())),
            is_queued: false.into(),
            is_cancelled: false.into(),
            queue: Arc::downgrade(&self.0),
            runtime: Handle::current(),
        });
        task.wake_by_ref();
        let mut caller = Caller(Some(task));
        async move {
            let output = output.await.expect("only its caller drops the future");
            caller.0.take();
            output.unwrap_or_else(|panic| resume_unwind(panic))
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Some(shared) = self.queue.upgrade() else { return };
        if self.is_queued.swap(true, Ordering::AcqRel) {
            return;
        }
        let mut queue = shared.lock();
        // While the disk hangs, callers come and go, and no thread takes their tasks out.
        if queue.woken.len() >= queue.sweep_at {
            queue.woken.retain(|task| task.future.try_lock().is_none_or(|it| it.is_some()));
            queue.sweep_at = 2 * queue.woken.len() + 64;
        }
        queue.woken.push_back(Arc::clone(self));
        if queue.spare_threads > 0 {
            queue.spare_threads -= 1;
            drop(queue);
            let thread = BorrowedThread(Some(shared));
            self.runtime.spawn_blocking(|| thread.work());
        }
    }
}

impl Task {
    fn poll(self: Arc<Self>) {
        let _timers = self.runtime.enter();
        let mut future = self.future.lock();
        self.is_queued.swap(false, Ordering::AcqRel);
        let waker = Waker::from(Arc::clone(&self));
        future.take_if(|future| {
            self.is_cancelled.load(Ordering::Acquire)
                || future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready()
        });
    }
}

/// Drops an unfinished future: at once, unless a thread is in the middle of it.
struct Caller(Option<Arc<Task>>);

impl Drop for Caller {
    fn drop(&mut self) {
        let Some(task) = &self.0 else { return };
        task.is_cancelled.store(true, Ordering::Release);
        match task.future.try_lock().map(|mut future| future.take()) {
            Some(future) => drop(future),
            None => task.wake_by_ref(),
        }
    }
}

/// One of a queue's threads. It is given back even if its runtime never runs it.
struct BorrowedThread(Option<Arc<Mutex<Queue>>>);

impl BorrowedThread {
    fn work(mut self) {
        while let Some(shared) = self.0.clone() {
            let mut queue = shared.lock();
            let Some(task) = queue.woken.pop_front() else {
                // Under the same lock, so that the next task finds a thread.
                (queue.spare_threads, self.0) = (queue.spare_threads + 1, None);
                queue.woken.shrink_to(64);
                return;
            };
            drop(queue);
            task.poll();
        }
    }
}

impl Drop for BorrowedThread {
    fn drop(&mut self) {
        self.0.iter().for_each(|queue| queue.lock().spare_threads += 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_future_runs_on_another_thread_and_its_panic_comes_back() {
        let (offload, caller) = (Offload::default(), std::thread::current().id());
        let thread = offload.run(async {
            tokio::time::sleep(Duration::from_millis(1)).await;
            std::thread::current().id()
        });
        assert_ne!(thread.await, caller);
        let doomed = offload.run(async { resume_unwind(Box::new("injected fault")) });
        assert!(AssertUnwindSafe(doomed).catch_unwind().await.is_err());
        assert_eq!(offload.run(async { 7 }).await, 7);
    }

    #[tokio::test]
    async fn callers_that_leave_while_all_threads_hang_leave_nothing_behind() {
        let (offload, held) = (Offload::default(), Arc::new(()));
        let hang = |_| {
            let (release, released) = mpsc::sync_channel::<()>(0);
            (release, offload.run(async move { released.recv().is_err() }))
        };
        let threads = offload.0.lock().spare_threads;
        let (releases, hanging): (Vec<_>, Vec<_>) = (0..threads).map(hang).unzip();
        for _ in 0..10_000 {
            let held = Arc::clone(&held);
            drop(offload.run(async move { drop(held) }));
        }
        assert_eq!(Arc::strong_count(&held), 1);
        assert!(offload.0.lock().woken.len() < 200);
        drop(releases);
        assert_eq!(futures_util::future::join_all(hanging).await, vec![true; threads]);
    }
}
