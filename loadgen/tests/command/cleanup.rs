//! However a run ends, its server and its folder go with it.

use std::fs;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::{Ran, command, eventually};

/// A run that would take a minute, caught once its server has stored a key.
struct SlowRun {
    loadgen: Child,
    server: Pid,
    temporary: TempDir,
}

impl SlowRun {
    fn start() -> Self {
        let temporary = TempDir::new().unwrap();
        let mut command = command("--json --minions 3 --scenario steady --duration 90");
        command.env("TMPDIR", temporary.path()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let loadgen = command.spawn().unwrap();
        eventually("the first key", || holds_first_key(temporary.path()).then_some(()));
        let server = eventually("the server", || {
            let processes = fs::read_dir("/proc").unwrap().flatten();
            let mut all =
                processes.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
            all.find(|&pid| parent_while_alive(pid) == Some(loadgen.id()))
        });
        Self { loadgen, server, temporary }
    }

    /// Sends a signal, and sees that nothing is left.
    fn end(self, victim: Pid, signal: Signal) -> Ran {
        kill_process(victim, signal).unwrap();
        let ran = self.loadgen.wait_with_output().unwrap().into();
        eventually("the server to end", || parent_while_alive(self.server).is_none().then_some(()));
        assert_eq!(fs::read_dir(&self.temporary).unwrap().count(), 0);
        ran
    }

    fn signal(self, signal: Signal) -> Ran {
        let loadgen = Pid::from_child(&self.loadgen);
        self.end(loadgen, signal)
    }
}

fn holds_first_key(folder: &std::path::Path) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|entry| {
        entry.file_name().to_string_lossy().ends_with("-000000") || holds_first_key(&entry.path())
    })
}

#[test]
fn a_finished_run_leaves_nothing() {
    let temporary = TempDir::new().unwrap();
    let output = command("--minions 1").env("TMPDIR", temporary.path()).output().unwrap();
    assert!(output.status.success());
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}

#[test]
fn an_interrupted_run_still_reports() {
    for signal in [Signal::INT, Signal::TERM] {
        assert_eq!(SlowRun::start().signal(signal).json(130)["ended"], "interrupted");
    }
}

#[test]
fn the_server_cleans_up_after_a_killed_loadgen() {
    assert_eq!(SlowRun::start().signal(Signal::KILL).status, None);
}

#[test]
fn the_death_of_the_server_ends_the_run() {
    let run = SlowRun::start();
    let server = run.server;
    let ran = run.end(server, Signal::KILL);
    assert_eq!(ran.status, Some(2));
    assert!(ran.stderr.contains("the throwaway server ended"), "{}", ran.stderr);
}

/// From `stat`, since only root may follow the links of a process that cannot dump core.
fn parent_while_alive(pid: Pid) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let mut fields = stat.rsplit(") ").next()?.split(' ');
    fields.next().filter(|&state| state != "Z")?;
    fields.next()?.parse().ok()
}
