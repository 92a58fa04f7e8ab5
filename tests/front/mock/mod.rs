//! A stock master's folders, request port and engine, with saltgate in front of them.

mod engine;
mod master;
mod publisher;
mod sealed;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value as Json, json};

pub use engine::Engine;
pub use master::{Master, Taken};
pub use publisher::Publisher;
pub use sealed::{Load, clear, encrypt, new_key, token};

use crate::support::operator::{Ran, pem};
use crate::support::{Client, Daemon, Key, Monitor, State, Wire, saltgate, wait_until};

/// The session key of every minion that [`Site::enrol`] sets up.
pub const SESSION: &str =
    "QSBzZXNzaW9uIGtleSB0aGF0IGlzIHB1YmxpYywgYW5kIHNvIG9ubHkgZ29vZCBmb3IgdGVzdHM=";
pub const MASTER_ID: &str = "salt_master";

/// A master that is set up, and not running.
pub struct Site {
    pub state: State,
    pub master: Master,
    pub wire: Wire,
    /// The URL of a database that it shares with other masters.
    pub store: Option<String>,
    /// What a master started now would be running with.
    settings: Json,
}

/// A site with its master running and saltgate in front of it.
pub struct Rig {
    pub daemon: Daemon,
    pub engine: Option<Engine>,
    pub site: Site,
}

impl Site {
    /// With these settings of the master's, and `web1` enrolled.
    pub fn new(wire: Wire, settings: Json) -> Self {
        let (state, master) = (State::in_memory(""), Master::reserve(wire));
        fs::remove_dir_all(state.dir()).unwrap();
        for folder in ["minions", "minions_pre", "minions_rejected", "minions_denied"] {
            fs::create_dir_all(state.path("pki").join(folder)).unwrap();
        }
        fs::create_dir(state.path("sock")).unwrap();
        // Under the names of 3007, and of 3008.
        for name in ["master", "salt"] {
            state.write(format!("pki/{name}.pem"), &Key::master().private_pem);
            state.write(format!("pki/{name}.pub"), &Key::master().public_pem);
        }
        let mut site = Self { state, master, wire, store: None, settings: Json::Null };
        site.set(settings);
        site.configure("");
        site.enrol("web1");
        site
    }

    /// Rewrites the master's file. JSON is YAML too.
    pub fn set(&mut self, changes: Json) {
        let transport = match self.wire {
            Wire::ZeroMq => "zeromq",
            Wire::Tcp => "tcp",
            Wire::WebSocket => "ws",
        };
        let user = uzers::get_effective_username().map(|name| name.into_string().unwrap());
        let mut settings = json!({
            "user": user.unwrap_or_else(|| rustix::process::geteuid().as_raw().to_string()),
            "pki_dir": self.path("pki"), "cachedir": self.path("cache"),
            "sock_dir": self.path("sock"), "interface": "127.0.0.1",
            "ret_port": self.master.address.port(), "publish_port": 4505, "transport": transport,
            "worker_threads": 3, "minimum_auth_version": 3, "publish_session": 86_400,
            "open_mode": false, "auto_accept": false, "permissive_pki_access": false,
            "rotate_aes_key": true, "auth_events": true, "preserve_minion_cache": false,
            "master_sign_pubkey": false, "master_sign_key_name": "master_sign",
            "master_use_pubkey_signature": false,
        });
        settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let lines = settings.as_object().unwrap().iter().map(|(k, v)| format!("{k}: {v}\n"));
        self.state.write("etc/master", lines.collect::<String>());
        (settings["key_pass"], settings["signing_key_pass"]) = (false.into(), false.into());
        self.settings = settings;
    }

    /// Rewrites saltgate's own file.
    pub fn configure(&self, settings: &str) {
        let fixed = format!("salt_config = 'etc'\nrsa_threads = 1\n{}", Monitor::SETTING);
        let store = self.store.as_ref().map(|url| format!("store = '{url}'\n")).unwrap_or_default();
        self.state.configure(&format!("{store}{fixed}\n{settings}"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.state.path(name)
    }

    /// Accepts the first shared key for `id`, and gives it a session.
    pub fn enrol(&self, id: &str) {
        self.state.write(format!("pki/minions/{id}"), pem(0));
        self.state.write(format!("cache/sessions/{id}"), SESSION);
    }

    pub fn engine(&self, release: &str) -> Engine {
        Engine::start(&self.path("sock"), &self.hello(release))
    }

    pub fn hello(&self, release: &str) -> Json {
        json!({
            "version": 1, "salt": release, "id": MASTER_ID, "settings": self.settings,
            "can_hurry": true,
        })
    }

    /// Starts the master, its engine and saltgate, which has these settings of its own.
    pub fn run(self, settings: &str) -> Rig {
        let engine = self.engine("3007.17");
        self.run_with(Some(engine), settings)
    }

    pub fn run_with(mut self, engine: Option<Engine>, settings: &str) -> Rig {
        self.master.start();
        self.configure(settings);
        Rig { daemon: Daemon::start(&self.state), engine, site: self }
    }

    /// `saltgate key --salt-config`, with flags that are separated by spaces.
    pub fn key(&self, flags: &str) -> Ran {
        let mut command = saltgate("key", &self.state);
        Ran::of(command.arg("--salt-config").arg(self.path("etc")).args(flags.split(' ')))
    }
}

impl Rig {
    /// With the master's defaults, and these settings of saltgate's.
    pub fn new(wire: Wire, settings: &str) -> Self {
        Site::new(wire, json!({})).run(settings)
    }

    pub fn address(&self) -> SocketAddr {
        self.daemon.address
    }

    pub fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address(), self.site.wire)
    }

    /// Sends a request on a new connection.
    pub fn send(&self, body: &[u8]) -> Client {
        let mut client = self.connect();
        client.send(body).unwrap();
        client
    }

    /// The next request that the master gets.
    #[track_caller]
    pub fn next(&self) -> Taken {
        self.site.master.next()
    }

    /// Checks that `body` is the next thing that the master gets, and that its reply comes back.
    #[track_caller]
    pub fn assert_relayed(&self, body: &[u8]) {
        let (mut client, reply) = (self.send(body), rand::random::<u64>());
        self.next().expect(body).answer(reply);
        assert_eq!(client.receive().unwrap(), reply.into());
    }

    /// Checks that the master has been sent nothing more, by sending it the least urgent request.
    #[track_caller]
    pub fn assert_master_got_nothing(&self) {
        self.assert_relayed(&clear("ping"));
    }

    #[track_caller]
    pub fn assert_refused(&self, body: &[u8]) {
        assert_eq!(self.connect().exchange(body), "bad load".into());
    }

    /// A sample, named without `saltgate_`.
    pub fn metric(&self, name: &str) -> f64 {
        self.daemon.monitor().scrape()[&format!("saltgate_{name}")]
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, value: u32) {
        wait_until(&format!("{name} to be {value}"), || self.metric(name) == f64::from(value));
    }

    pub fn reload(&self, settings: &str) {
        let reloads = || self.metric("reloads_total{result=applied}");
        let before = reloads();
        self.site.configure(settings);
        self.daemon.signal(Signal::HUP);
        wait_until("the reload", || reloads() > before);
    }

    pub fn stop_master(&mut self) {
        self.engine = None;
        self.site.master.stop();
    }

    /// Starts the master with the settings that its file now holds.
    pub fn start_master(&mut self) {
        self.site.master.start();
        self.engine = Some(self.site.engine("3007.17"));
    }

    pub fn stop_daemon(&mut self) {
        self.daemon.signal(Signal::TERM);
        assert!(self.daemon.wait().success(), "{}", self.daemon.log());
    }

    /// Waits for so many of the daemon's looks at the master, which are a quarter second apart or
    /// more. Each begins with a query of the engine.
    pub fn await_ticks(&self, ticks: usize) {
        let before = self.engine().queries();
        wait_until("the daemon's ticks", || self.engine().queries() > before + ticks);
    }
}
