//! Counts what the process holds.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use peak_alloc::PeakAlloc;
use saltgate_core::sign_in::TestHooks;
use tokio::runtime::Runtime;

use crate::support::{Embedded, PATIENCE, State};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// How far the live heap may grow in one case, however many rounds it has.
pub const HEAP_SLACK: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Handles {
    descriptors: usize,
    threads: usize,
    tasks: usize,
}

impl Handles {
    fn count(runtime: &Runtime) -> Self {
        let entries = |path| fs::read_dir(path).unwrap().count();
        Self {
            descriptors: entries("/proc/self/fd"),
            threads: entries("/proc/self/task"),
            tasks: runtime.metrics().num_alive_tasks(),
        }
    }
}

/// What the process held while a server was at rest.
pub struct Baseline<'a> {
    runtime: &'a Runtime,
    handles: Handles,
    heap: usize,
}

impl<'a> Baseline<'a> {
    pub fn take(server: &'a Embedded) -> Self {
        Self::on(&server.runtime)
    }

    pub fn on(runtime: &'a Runtime) -> Self {
        // A thread that an earlier case has joined can stay listed for a moment, and an idle one
        // of the runtime's stays for 200 ms.
        let mut handles = Handles::count(runtime);
        loop {
            std::thread::sleep(Duration::from_millis(300));
            if std::mem::replace(&mut handles, Handles::count(runtime)) == handles {
                return Self { runtime, handles, heap: HEAP.current_usage() };
            }
        }
    }

    /// Lets `work` fill caches and buffers. It may keep heap, and nothing else.
    #[track_caller]
    pub fn warm_up(mut self, work: impl FnOnce()) -> Self {
        work();
        self.assert_within(usize::MAX);
        self.heap = HEAP.current_usage();
        self
    }

    #[track_caller]
    pub fn assert_regained(&self) {
        self.assert_within(HEAP_SLACK);
        print!("heap +{} bytes ", self.heap_growth());
    }

    #[track_caller]
    pub fn assert_within(&self, heap_slack: usize) {
        assert_eq!(self.leak(heap_slack, PATIENCE), None);
    }

    pub fn heap_growth(&self) -> usize {
        HEAP.current_usage().saturating_sub(self.heap)
    }

    /// What is still held after the server has had time to let go.
    fn leak(&self, heap_slack: usize, patience: Duration) -> Option<String> {
        let start = Instant::now();
        loop {
            let (handles, growth) = (Handles::count(self.runtime), self.heap_growth());
            if handles == self.handles && growth <= heap_slack {
                return None;
            }
            if start.elapsed() >= patience {
                return Some(format!("{:?} became {handles:?}; heap +{growth}", self.handles));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

pub fn each_kind_of_deliberate_leak_is_caught() {
    let state = State::in_memory("");
    let server = Embedded::start(&state, TestHooks::default());
    let baseline = Baseline::take(&server);
    let caught = |kind: &str, release: Box<dyn FnOnce()>| {
        assert!(baseline.leak(HEAP_SLACK, Duration::from_millis(50)).is_some(), "{kind}");
        release();
        baseline.assert_within(HEAP_SLACK);
    };
    let file = File::open(state.config_file()).unwrap();
    caught("a descriptor", Box::new(|| drop(file)));
    let (release, released) = std::sync::mpsc::sync_channel::<()>(0);
    std::thread::spawn(move || released.recv());
    caught("a thread", Box::new(|| drop(release)));
    let task = server.runtime.spawn(std::future::pending::<()>());
    caught("a task", Box::new(move || task.abort()));
    let memory = std::hint::black_box(vec![1_u8; 2 * HEAP_SLACK]);
    caught("memory", Box::new(|| drop(memory)));
}
