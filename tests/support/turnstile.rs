//! Holds a thread of the server still, so that a test decides what waits and for how long.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};
use saltgate_core::sign_in::TestHooks;

use super::wait_until;

#[derive(Default)]
pub struct Turnstile {
    bar: Mutex<()>,
    arrivals: AtomicUsize,
}

impl Turnstile {
    /// Hooks that send each RSA job through this turnstile.
    pub fn before_each_job(self: &Arc<Self>) -> TestHooks {
        let turnstile = Arc::clone(self);
        TestHooks { work: Some(Arc::new(move |_| turnstile.pass())), ..TestHooks::default() }
    }

    pub fn pass(&self) {
        self.arrivals.fetch_add(1, Ordering::SeqCst);
        drop(self.bar.lock());
    }

    /// Holds the thread that `lure` brings here, for as long as the result is kept.
    pub fn catch(&self, lure: impl FnOnce()) -> MutexGuard<'_, ()> {
        let (bar, before) = (self.bar.lock(), self.arrivals.load(Ordering::SeqCst));
        lure();
        wait_until("a thread at the turnstile", || self.arrivals.load(Ordering::SeqCst) > before);
        bar
    }
}
