//! What happens when a thread ends: with its handle, or in a panic.

use std::thread::JoinHandle;

type Stop = Box<dyn FnOnce() + Send + Sync>;

/// Dropping it tells the thread to stop, and waits for it.
pub struct OwnedThread(Option<(Stop, JoinHandle<()>)>);

impl OwnedThread {
    /// Runs `work` on a new thread. `stop` is called at the drop, and must make `work` return.
    pub fn start(
        name: &str,
        stop: impl FnOnce() + Send + Sync + 'static,
        work: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<Self> {
        let thread = std::thread::Builder::new().name(name.into()).spawn(work)?;
        Ok(Self(Some((Box::new(stop), thread))))
    }
}

impl Drop for OwnedThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            stop();
            let _ = thread.join();
        }
    }
}

/// Calls its function if it is dropped by a panic.
pub struct OnPanic<F: Fn()>(pub F);

impl<F: Fn()> Drop for OnPanic<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            (self.0)();
        }
    }
}
