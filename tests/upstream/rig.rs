//! A daemon with a mock upstream, and a client for its control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::front::mock::{Master, clear};
use crate::support::operator::pem;
use crate::support::{Client, Daemon, Minion, Monitor, PATIENCE, State, Wire};

pub struct Control(pub BufReader<UnixStream>);

impl Control {
    pub fn connect(state: &State) -> Self {
        let socket = UnixStream::connect(state.dir().join("control.sock")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(socket))
    }

    /// A stream of these kinds of event.
    pub fn subscribe(state: &State, only: &[&str]) -> Self {
        let mut control = Self::connect(state);
        assert_eq!(control.ask("events", json!({"only": only}))["event"], "subscribed");
        control
    }

    /// A daemon that has closed may not take all of it.
    pub fn say(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        let _ = self.0.get_mut().write_all(text.as_ref());
        self
    }

    /// The next line without its time, or null if the daemon has closed.
    #[track_caller]
    pub fn next(&mut self) -> Value {
        let mut line = String::new();
        if let Err(error) = self.0.read_line(&mut line) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        let Some(line) = line.strip_suffix('\n') else { return Value::Null };
        assert!(line.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line:?}");
        let mut value: Value = line.parse().unwrap();
        value.as_object_mut().unwrap().shift_remove("time");
        value
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str, mut fields: Value) -> Value {
        (fields["version"], fields["command"]) = (1.into(), command.into());
        self.say(format!("{fields}\n")).next()
    }

    /// The `key` that a command gives.
    #[track_caller]
    pub fn key(&mut self, command: &str, fields: Value) -> String {
        let reply = self.ask(command, fields);
        reply["key"].as_str().unwrap_or_else(|| panic!("{reply}")).into()
    }
}

pub struct Rig {
    pub daemon: Daemon,
    pub master: Master,
    pub state: State,
}

impl Rig {
    /// With a running ZeroMQ master, and `web1` accepted.
    pub fn new(settings: &str) -> Self {
        let mut master = Master::reserve(Wire::ZeroMq);
        master.start();
        Self::before(master, settings)
    }

    pub fn before(master: Master, settings: &str) -> Self {
        let state = State::new(&Self::settings(&master, settings));
        state.put_key("accepted", "web1", pem(0));
        Self { daemon: Daemon::start(&state), master, state }
    }

    pub fn settings(master: &Master, more: &str) -> String {
        format!("upstream = '{}'\n{}\n{more}", master.address, Monitor::SETTING)
    }

    pub fn control(&self) -> Control {
        Control::connect(&self.state)
    }

    /// Signs `web1` in, and gives the publish key and its session key.
    pub fn sign_in(&self) -> [String; 2] {
        let grant = Minion::new("web1").sign_in(self.daemon.address).grant();
        [grant.aes, grant.session].map(|key| String::from_utf8(key).unwrap())
    }

    pub fn send(&self, wire: Wire, body: &[u8]) -> Client {
        let mut client = Client::connect(self.daemon.address, wire);
        client.send(body).unwrap();
        client
    }

    /// Checks that `body` is the next thing that the master gets, and that its reply comes back.
    #[track_caller]
    pub fn assert_relayed(&self, wire: Wire, body: &[u8]) {
        let (mut client, reply) = (self.send(wire, body), rand::random::<u64>());
        self.master.next().expect(body).answer(reply);
        assert_eq!(client.receive().unwrap(), reply.into());
    }

    #[track_caller]
    pub fn assert_refused(&self, body: &[u8]) {
        assert_eq!(self.send(Wire::Tcp, body).receive().unwrap(), "bad load".into());
    }

    #[track_caller]
    pub fn assert_master_got_nothing(&self) {
        self.assert_relayed(Wire::ZeroMq, &clear("ping"));
    }

    /// A sample, named without `saltgate_`.
    pub fn metric(&self, name: &str) -> f64 {
        self.daemon.monitor().scrape()[&format!("saltgate_{name}")]
    }

    pub fn stop_daemon(&mut self) {
        self.daemon.signal(Signal::TERM);
        assert!(self.daemon.wait().success(), "{}", self.daemon.log());
    }
}
