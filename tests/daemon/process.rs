//! What the daemon does about its own process: a log that nobody reads, and core dumps.

use std::fs;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::operator::{copy_of_saltgate, give_away, state_with, until_prompt};
use crate::support::{Client, Minion, Monitor, State, Wire, saltgate, wait_for};

/// A daemon whose log is a pipe that the test reads, or does not.
struct Piped {
    child: Child,
    log: BufReader<PipeReader>,
    _state: State,
}

impl Piped {
    fn start(state: State, (log, pipe): (PipeReader, PipeWriter)) -> Self {
        let mut command = saltgate("serve", &state);
        command.args(["--listen", "127.0.0.1:0", "--log-level", "debug"]).stderr(pipe);
        Self { child: command.spawn().unwrap(), log: BufReader::new(log), _state: state }
    }

    /// Reads up to a line with `message`, and gives its last value.
    fn logged(&mut self, message: &str) -> String {
        let mut lines = (&mut self.log).lines().map(Result::unwrap);
        let line = lines.find(|line| line.contains(message)).expect(message);
        line.rsplit('=').next().unwrap().into()
    }

    fn address(&mut self, message: &str) -> SocketAddr {
        self.logged(message).parse().unwrap()
    }

    fn exit_code(&mut self) -> Option<i32> {
        wait_for("the daemon to stop", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(b"\n").is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

#[test]
fn a_log_that_nobody_reads_costs_counted_lines_and_stops_neither_sign_in_nor_exit() {
    let state = State::new(&format!("auto_accept = true\n{}", Monitor::SETTING));
    let mut daemon = Piped::start(state, std::io::pipe().unwrap());
    let monitor = Monitor(daemon.address("serving metrics"));
    let address = daemon.address("listening");
    let dropped = || monitor.scrape()["saltgate_log_lines_dropped_total"];
    let mut client = Client::connect(address, Wire::ZeroMq);
    let junk = Minion::new("web1").request().set("id", "\x01".repeat(200) + "\0").bytes();
    let mut overflow = || {
        let before = dropped();
        let is_full = (0..200).any(|_| {
            for _ in 0..200 {
                client.send(&junk).unwrap();
                client.receive().unwrap();
            }
            dropped() > before
        });
        assert!(is_full, "no line was dropped");
        assert!(Minion::new("web1").sign_in(address).is_accepted());
    };
    assert_eq!(dropped(), 0.0);
    overflow();
    let told: f64 = daemon.logged("log lines were dropped").parse().unwrap();
    assert_eq!(told, dropped());
    overflow();
    kill_process(Pid::from_child(&daemon.child), Signal::TERM).unwrap();
    assert_eq!(daemon.exit_code(), Some(0));
}

#[test]
fn a_fatal_error_reaches_a_reader_and_waits_for_no_stalled_one() {
    let broken = || {
        let state = State::new("");
        state.write("state/master.pem", "torn");
        state
    };
    let mut read = Piped::start(broken(), full_pipe());
    assert!(read.logged("master.pem").contains("damaged"));
    assert_eq!(read.exit_code(), Some(1));
    assert_eq!(Piped::start(broken(), full_pipe()).exit_code(), Some(1));
}

#[test]
fn neither_the_daemon_nor_a_command_can_dump_core() {
    let state = state_with(&[("pending", "web1", 0)]);
    // The kernel gives a process's files to root once it is not dumpable, so root cannot tell.
    let user = give_away(&state.path(""));
    let program = copy_of_saltgate(&state.path(""));
    let as_user = |words: &[&str]| {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -c "$(ulimit -Hc)"; exec "$@""#, "sh"]).arg(&program);
        command.args(words).arg("--state-dir").arg(state.dir());
        command.arg("--config").arg(state.config_file());
        command.uid(user).gid(user);
        command
    };
    let assert_undumpable = |pid: u32| {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
        let core = limits.lines().find_map(|line| line.strip_prefix("Max core file size"));
        assert_eq!(Vec::from_iter(core.unwrap().split_whitespace()), ["0", "0", "bytes"]);
        assert_ne!(fs::metadata(format!("/proc/{pid}/mem")).unwrap().uid(), user);
    };
    let mut asking = until_prompt(&mut as_user(&["key", "-a", "web1"]));
    assert_undumpable(asking.id());
    asking.kill().and_then(|()| asking.wait()).unwrap();

    let serve = ["serve", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"];
    let daemon = crate::support::Daemon::try_spawn(&state, as_user(&serve)).unwrap();
    assert_undumpable(daemon.pid());
    assert!(daemon.monitor().scrape()["process_open_fds"] > 3.0, "it still reads /proc/self");
}
