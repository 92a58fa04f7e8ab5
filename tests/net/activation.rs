//! Socket activation, with the test in systemd's place.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use rustix::net::sockopt;
use rustix::process::Signal;

use crate::support::{Client, Daemon, Minion, Monitor, State, Wire, saltgate, wait_until};

/// Starts the daemon with `socket` as descriptor 3, and with the variables that say so.
fn activate(state: &State, socket: impl AsFd) -> Result<Daemon, String> {
    const SCRIPT: &str = r#"export LISTEN_PID=$$ LISTEN_FDS=1; exec "$@" 3<&0 </dev/null"#;
    let (serve, mut command) = (saltgate("serve", state), Command::new("sh"));
    command.args(["-c", SCRIPT, "sh"]).arg(serve.get_program()).args(serve.get_args());
    command.args(["--listen", "127.0.0.1:0"]).stdin(socket.as_fd().try_clone_to_owned().unwrap());
    Daemon::try_spawn(state, command)
}

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

fn stop(mut daemon: Daemon) {
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success());
    assert!(!daemon.log().contains("did not finish"), "{}", daemon.log());
}

/// Ends the minions' loops however the test ends.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn restarts_under_continuous_sign_ins_lose_none() {
    let (state, listener) = (State::in_memory("auto_accept = true"), listener());
    let address = listener.local_addr().unwrap();
    let (done, counts) = (AtomicBool::new(false), Wire::ALL.map(|_| AtomicUsize::new(0)));
    let mut daemon = activate(&state, &listener).unwrap();
    thread::scope(|scope| {
        for (wire, count) in Wire::ALL.into_iter().zip(&counts) {
            let done = &done;
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    let request = Minion::new(&format!("{wire:?}")).request();
                    assert!(request.send_on(&mut Client::connect(address, wire)).is_accepted());
                    count.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        let _done = Done(&done);
        for _ in 0..5 {
            daemon.signal(Signal::TERM);
            assert!(daemon.wait().success());
            daemon = activate(&state, &listener).unwrap();
            for count in &counts {
                let before = count.load(Ordering::Relaxed);
                wait_until("more sign-ins", || count.load(Ordering::Relaxed) > before + 2);
            }
        }
    });
}

#[test]
fn what_was_accepted_is_answered_and_the_rest_waits_for_the_next_run() {
    let state = State::new(&format!("auto_accept = true\n{}", Monitor::SETTING));
    let listener = listener();
    let mut daemon = activate(&state, &listener).unwrap();
    let [first, halved, queued] = ["a", "b", "c"].map(|id| Minion::new(id).request());
    let mut idle = Client::connect(daemon.address, Wire::ZeroMq);
    let mut sending = Client::connect(daemon.address, Wire::ZeroMq);
    for client in [&mut idle, &mut sending] {
        assert!(first.send_on(client).is_accepted());
    }
    let body = halved.bytes();
    sending.stream().write_all(&[&b"\x01\0\x02"[..], &body.len().to_be_bytes()].concat()).unwrap();
    let mut new = Client::connect(daemon.address, Wire::ZeroMq);

    daemon.signal(Signal::TERM);
    assert!(idle.receive().is_err(), "a connection with nothing under way is closed");
    sending.stream().write_all(&body).unwrap();
    new.send(&first.bytes()).unwrap();
    let mut late = Client::connect(daemon.address, Wire::Tcp);
    late.send(&queued.bytes()).unwrap();
    assert!(halved.read(&sending.receive().unwrap()).is_accepted());
    assert!(first.read(&new.receive().unwrap()).is_accepted());
    assert!(daemon.wait().success());
    assert_eq!(state.keys(), ["accepted/a", "accepted/b"]);

    let next = activate(&state, &listener).unwrap();
    assert!(queued.read(&late.receive().unwrap()).is_accepted());
    stop(next);
}

#[test]
fn an_inherited_listener_replaces_the_setting_and_gets_the_usual_options() {
    let (state, listener) = (State::new(""), listener());
    let daemon = activate(&state, &listener).unwrap();
    assert_eq!(daemon.addresses("listening"), [listener.local_addr().unwrap()]);
    assert!(sockopt::tcp_nodelay(&listener).unwrap());
    assert!(sockopt::socket_keepalive(&listener).unwrap());
    assert_eq!(sockopt::tcp_keepidle(&listener).unwrap().as_secs(), 60);
}

#[test]
fn the_relay_is_never_aimed_at_an_inherited_listener() {
    let (state, listener) = (State::empty(), listener());
    let (root, port) = (state.path("root"), listener.local_addr().unwrap().port());
    state.write("etc/master", format!("root_dir: {}\nret_port: {port}\n", root.display()));
    state.configure("salt_config = 'etc'");
    let said = activate(&state, &listener).err().unwrap();
    assert!(said.contains(&format!("{port}, where saltgate listens")), "{said}");
}

#[test]
fn only_tcp_listeners_are_taken_and_only_by_the_process_they_are_for() {
    let (state, listener) = (State::new(""), listener());
    let refusals = [
        activate(&state, TcpStream::connect(listener.local_addr().unwrap()).unwrap()),
        activate(&state, UdpSocket::bind("127.0.0.1:0").unwrap()),
        activate(&state, std::fs::File::open(state.config_file()).unwrap()),
    ];
    for said in refusals.map(|started| started.err().unwrap()) {
        assert!(said.contains("inherited socket 1 is no TCP listener"), "{said}");
    }
    let start = |count| {
        Daemon::try_start(&state, |serve| _ = serve.env("LISTEN_FDS", count).env("LISTEN_PID", "1"))
    };
    assert!(start("65").err().unwrap().contains("LISTEN_FDS is over 64"));
    assert!(!start("1").unwrap().log().contains("inherited"));
}
