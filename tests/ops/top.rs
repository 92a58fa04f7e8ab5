use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Child;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use serde_json::Value;

use super::{UNRULY, UNRULY_SHOWN, run};
use crate::support::operator::{start, state_with};
use crate::support::{Daemon, Minion, State, saltgate, wait_for, wait_until};

/// `saltgate top` on a pseudo-terminal.
struct Terminal {
    child: Child,
    ours: File,
    written: Vec<u8>,
}

impl Terminal {
    fn open(state: &State, columns: u16, rows: u16) -> Self {
        let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC);
        let ours = File::from(ours.unwrap());
        pty::unlockpt(&ours).unwrap();
        rustix::fs::fcntl_setfl(&ours, OFlags::NONBLOCK).unwrap();
        let size = Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
        termios::tcsetwinsize(&ours, size).unwrap();
        let name = pty::ptsname(&ours, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let theirs = || rustix::fs::open(&name, flags, Mode::empty()).unwrap();
        // In a session of its own, it cannot find the terminal that the tests run on.
        let top = saltgate("top", state);
        let mut command = std::process::Command::new("setsid");
        command.arg("--ctty").arg(top.get_program()).args(top.get_args());
        let child = command.stdin(theirs()).stdout(theirs()).spawn().unwrap();
        Self { child, ours, written: Vec::new() }
    }

    #[track_caller]
    fn shows(&mut self, part: &str) {
        wait_until(part, || {
            let _ = self.ours.read_to_end(&mut self.written);
            String::from_utf8_lossy(&self.written).contains(part)
        });
    }

    #[track_caller]
    fn quits_on(mut self, key: &[u8]) {
        self.ours.write_all(key).unwrap();
        self.shows("\x1b[?1049l");
        assert!(wait_for("its end", || self.child.try_wait().unwrap()).success());
        let modes = termios::tcgetattr(&self.ours).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn it_draws_ids_as_text_outlasts_the_daemon_and_gives_the_terminal_back() {
    let state = state_with(&[]);
    let daemon = Daemon::start(&state);
    let [mut wide, mut tiny] = [(140, 30), (3, 2)].map(|(x, y)| Terminal::open(&state, x, y));
    wide.shows("Noisiest");
    tiny.shows("\x1b[?25l");
    Minion::new(UNRULY).sign_in(daemon.address);
    wide.shows(UNRULY_SHOWN);
    assert!(!String::from_utf8_lossy(&wide.written).contains(['\u{9b}', '\u{202e}']));
    drop(daemon);
    wide.shows("Trying");
    wide.quits_on(b"q");
    tiny.quits_on(b"\x03");
}

#[test]
fn without_a_terminal_it_gives_json_lines_until_its_reader_leaves() {
    let state = state_with(&[]);
    let daemon = Daemon::start(&state);
    run("top", &state, &[]).fails_with("needs a terminal; use --json");
    let mut top = start(saltgate("top", &state).arg("--json"));
    let lines = BufReader::new(top.stdout.take().unwrap()).lines().take(2);
    let pids: Vec<_> =
        lines.map(|it| it.unwrap().parse::<Value>().unwrap()["pid"].take()).collect();
    assert_eq!(pids, [daemon.pid(); 2]);
    assert!(top.wait().unwrap().success());
}
