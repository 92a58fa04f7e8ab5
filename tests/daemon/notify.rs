//! Readiness and the watchdog, with the test in systemd's place.

use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;

use crate::support::{Daemon, Minion, PATIENCE, State};

struct Manager(UnixDatagram);

impl Manager {
    fn new(state: &State) -> Self {
        let socket = UnixDatagram::bind(state.path("notify")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    #[track_caller]
    fn expect(&self, start: &str) {
        let mut message = [0; 1024];
        let length = self.0.recv(&mut message).unwrap();
        let message = str::from_utf8(&message[..length]).unwrap();
        assert!(message.starts_with(start), "{message}");
    }

    fn has_heard_nothing_more(&self) -> bool {
        self.0.set_nonblocking(true).unwrap();
        self.0.recv(&mut [0; 1024]).is_err()
    }
}

fn start(state: &State) -> Result<Daemon, String> {
    Daemon::try_start(state, |serve| _ = serve.env("NOTIFY_SOCKET", state.path("notify")))
}

#[test]
fn the_start_each_reload_and_the_stop_are_reported() {
    let state = State::new("");
    let (manager, mut daemon) = (Manager::new(&state), start(&state).unwrap());
    manager.expect("READY=1\nSTATUS=Serving\n");

    for (settings, status) in
        [("nonsense", "Serving on the old"), ("auto_accept = true", "Serving\n")]
    {
        state.configure(settings);
        daemon.signal(Signal::HUP);
        manager.expect("RELOADING=1\nMONOTONIC_USEC=");
        manager.expect(&format!("READY=1\nSTATUS={status}"));
    }
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());

    daemon.signal(Signal::TERM);
    manager.expect("STOPPING=1\n");
    assert!(daemon.wait().success());
    assert!(manager.has_heard_nothing_more());
}

#[test]
fn a_daemon_that_cannot_start_is_never_ready() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let state = State::new(&format!("metrics_listen = '{}'", taken.local_addr().unwrap()));
    let manager = Manager::new(&state);
    assert!(start(&state).err().unwrap().contains("cannot listen"));
    assert!(manager.has_heard_nothing_more());
}

#[test]
fn the_watchdog_is_fed_and_a_manager_that_does_not_read_stops_no_sign_in() {
    let state = State::new("auto_accept = true");
    let manager = Manager::new(&state);
    let daemon = Daemon::try_start(&state, |serve| {
        serve.env("NOTIFY_SOCKET", state.path("notify")).env("WATCHDOG_USEC", "400");
    });
    let daemon = daemon.unwrap();
    manager.expect("READY=1\n");
    for _ in 0..3 {
        manager.expect("WATCHDOG=1\n");
    }

    let filler = UnixDatagram::unbound().unwrap();
    filler.set_nonblocking(true).unwrap();
    assert!((0..100_000).any(|_| filler.send_to(b"", state.path("notify")).is_err()));
    for n in 0..10 {
        assert!(Minion::new(&format!("web{n}")).sign_in(daemon.address).is_accepted());
    }
}

#[test]
fn a_manager_that_is_gone_is_logged_and_minions_are_served() {
    let state = State::new("auto_accept = true");
    let daemon = start(&state).unwrap();
    daemon.logged(&["cannot reach the service manager"]);
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
}
