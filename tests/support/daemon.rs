//! The `saltgate` binary, as a process.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{State, wait_for};

/// `saltgate SUBCOMMAND`, on this state folder and settings file.
pub fn saltgate(subcommand: &str, state: &State) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_saltgate"));
    command.arg(subcommand).arg("--state-dir").arg(state.dir());
    command.arg("--config").arg(state.config_file()).stdin(Stdio::null());
    command
}

/// `saltgate serve` on a free loopback port. It is killed when dropped.
pub struct Daemon {
    pub address: SocketAddr,
    child: Child,
    log: PathBuf,
}

impl Daemon {
    #[track_caller]
    pub fn start(state: &State) -> Self {
        Self::try_start(state, |_| {}).unwrap_or_else(|log| panic!("no daemon:\n{log}"))
    }

    /// One for which `setup`, a shell command, has run in new user and mount namespaces.
    #[track_caller]
    pub fn confined(state: &State, setup: &str) -> Self {
        let (serve, mut command) = (saltgate("serve", state), Command::new("unshare"));
        command.args(["-Urm", "sh", "-c", &format!("{setup} && exec \"$@\""), "sh"]);
        command.arg(serve.get_program()).args(serve.get_args()).args(["--listen", "127.0.0.1:0"]);
        Self::try_spawn(state, command)
            .unwrap_or_else(|log| panic!("this test needs user namespaces:\n{log}"))
    }

    /// What a daemon that must not start says.
    #[track_caller]
    pub fn refusal(state: &State) -> String {
        Self::try_start(state, |_| {}).err().expect("the daemon started")
    }

    /// Gives the log if the daemon fails instead of listening.
    pub fn try_start(state: &State, adjust: impl FnOnce(&mut Command)) -> Result<Self, String> {
        let mut command = saltgate("serve", state);
        command.args(["--listen", "127.0.0.1:0"]);
        adjust(&mut command);
        Self::try_spawn(state, command)
    }

    /// The same, for any command that becomes `saltgate serve`.
    pub fn try_spawn(state: &State, mut command: Command) -> Result<Self, String> {
        let log = state.path(format!("{:x}.log", rand::random::<u64>()));
        command.stderr(File::create(&log).unwrap());
        let mut daemon = Self { address: ([0; 4], 0).into(), child: command.spawn().unwrap(), log };
        daemon.address = wait_for("the daemon", || match daemon.child.try_wait().unwrap() {
            Some(status) => Some(Err(status)),
            None => daemon.addresses("listening").first().copied().map(Ok),
        })
        .map_err(|status| {
            assert_eq!(status.code(), Some(1), "{}", daemon.log());
            daemon.log()
        })?;
        Ok(daemon)
    }

    /// The addresses on the log lines that hold `message`, in either format.
    pub fn addresses(&self, message: &str) -> Vec<SocketAddr> {
        let log = self.log();
        let lines =
            log.split_inclusive('\n').filter(|line| line.contains(message) && line.ends_with('\n'));
        lines
            .filter_map(|line| line.split(['=', '"', '\n']).find_map(|word| word.parse().ok()))
            .collect()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for a log line that holds all the parts, and gives it.
    #[track_caller]
    pub fn logged(&self, parts: &[&str]) -> String {
        wait_for(&format!("a log line with {parts:?}"), || {
            self.log()
                .lines()
                .find(|line| parts.iter().all(|part| line.contains(part)))
                .map(Into::into)
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// How many descriptors and threads it has.
    pub fn usage(&self) -> [usize; 2] {
        ["fd", "task"].map(|list| {
            let path = format!("/proc/{}/{list}", self.pid());
            // Only root may list the descriptors of a process that cannot dump core.
            let size = |_| fs::metadata(&path).unwrap().len().try_into().unwrap();
            let count = fs::read_dir(&path).map_or_else(size, Iterator::count);
            assert!(count > 0, "counting descriptors takes root, or Linux 6.2");
            count
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the daemon to stop", || self.child.try_wait().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
