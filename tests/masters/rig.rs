//! A mock master with saltgate in front of it, and a link of its own to the database.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde_json::{Value as Json, json};

use crate::front::mock::{self, Publisher, Site};
use crate::support::enrolment::command;
use crate::support::operator::{Ran, pem};
use crate::support::{Daemon, Database, Key, Link, Minion, Reply, State, Wire, wait_until};
use crate::upstream::rig::Control;

/// Each state of a key, and a stock master's folder for it.
pub const FOLDERS: [(&str, &str); 4] = [
    ("accepted", "minions"),
    ("denied", "minions_denied"),
    ("pending", "minions_pre"),
    ("rejected", "minions_rejected"),
];

/// A master whose saltgate has not run yet. It has no keys.
pub struct Idle {
    pub site: Site,
    pub link: Link,
}

pub struct Host {
    pub front: mock::Rig,
    pub link: Link,
    pub bus: Publisher,
}

pub fn key_path(state: &State, folder: &str, id: &str) -> PathBuf {
    let (_, folder) = FOLDERS.into_iter().find(|(name, _)| *name == folder).unwrap();
    state.path("pki").join(folder).join(id)
}

/// The text of each key file, by `state/id`.
pub fn files(state: &State) -> BTreeMap<String, String> {
    let mut files = BTreeMap::new();
    for (name, _) in FOLDERS {
        for file in key_path(state, name, "").read_dir().into_iter().flatten().flatten() {
            let text = fs::read_to_string(file.path()).unwrap_or_default();
            files.insert(format!("{name}/{}", file.file_name().display()), text);
        }
    }
    files
}

/// The same for the database.
pub fn rows(database: &Database) -> BTreeMap<String, String> {
    let rows = database.sql("SELECT state || '/' || id, encode(pem, 'hex') FROM saltgate.keys");
    let row = |(name, text): (&str, &str)| {
        (name.into(), String::from_utf8(hex::decode(text).unwrap()).unwrap())
    };
    rows.lines().filter_map(|line| line.split_once('|')).map(row).collect()
}

/// Waits until the daemon of `state` and its database have each other's changes.
#[track_caller]
pub fn settle(state: &State) {
    wait_until("the mirror to settle", || {
        let mut control = Control::connect(state);
        let lag = control.ask("catch_up_mirror", json!({}))["lag"].take();
        let mirror = control.ask("status", json!({}))["mirror"].take();
        let is_settled = lag.is_null() && mirror["unsent"] == 0 && mirror["behind"] == 0;
        std::thread::sleep(std::time::Duration::from_millis(if is_settled { 0 } else { 50 }));
        is_settled
    });
}

impl Idle {
    pub fn new(database: &Database, name: &str) -> Self {
        Self::with(database, json!({ "id": name }))
    }

    /// With these settings of the master's.
    pub fn with(database: &Database, settings: Json) -> Self {
        let (mut site, link) = (Site::new(Wire::ZeroMq, settings), database.link());
        fs::remove_file(key_path(&site.state, "accepted", "web1")).unwrap();
        site.store = Some(database.url_at(link.address));
        site.configure("");
        Self { site, link }
    }

    pub fn with_keys(self, keys: &[(&str, &str, usize)]) -> Self {
        for (folder, id, key) in keys {
            self.site.state.write(key_path(&self.site.state, folder, id), pem(*key));
        }
        self
    }

    pub fn run(&self, words: &str) -> Ran {
        command(&self.site.state, words)
    }

    pub fn start(self, settings: &str) -> Host {
        let bus = Publisher::start(&self.site.path("sock"));
        Host { front: self.site.run(settings), link: self.link, bus }
    }
}

impl Host {
    /// The masters `one` and `two`. They have each of `accepted`, with the first shared key.
    pub fn pair(accepted: &[&str], settings: &str) -> (Database, [Self; 2]) {
        let (database, keys) =
            (Database::fresh(), Vec::from_iter(accepted.iter().map(|id| ("accepted", *id, 0))));
        let one = Idle::new(&database, "one").with_keys(&keys);
        one.run("store move-in").ok();
        let hosts = [one.start(settings), Idle::new(&database, "two").start(settings)];
        hosts.iter().for_each(Self::settle);
        (database, hosts)
    }

    pub fn state(&self) -> &State {
        &self.front.site.state
    }

    pub fn run(&self, words: &str) -> Ran {
        command(self.state(), words)
    }

    pub fn status(&self) -> Json {
        Control::connect(self.state()).ask("status", json!({}))
    }

    pub fn path(&self, folder: &str, id: &str) -> PathBuf {
        key_path(self.state(), folder, id)
    }

    pub fn put(&self, folder: &str, id: &str, key: usize) {
        self.state().write(self.path(folder, id), pem(key));
    }

    pub fn remove(&self, folder: &str, id: &str) {
        fs::remove_file(self.path(folder, id)).unwrap();
    }

    /// What `salt-key` does for `act`, which is `accept`, `reject` or `delete`.
    pub fn salt_key(&mut self, act: &str, from: &str, id: &str) {
        match act {
            "delete" => self.remove(from, id),
            _ => fs::rename(self.path(from, id), self.path(&format!("{act}ed"), id)).unwrap(),
        }
        self.bus.fire("salt/key", &[("act", act), ("id", id)]);
    }

    /// Each key file, as `state/id`.
    pub fn keys(&self) -> Vec<String> {
        files(self.state()).into_keys().collect()
    }

    #[track_caller]
    pub fn await_keys(&self, keys: &[&str]) {
        wait_until(&format!("the keys {keys:?}"), || self.keys() == keys);
    }

    #[track_caller]
    pub fn settle(&self) {
        settle(self.state());
    }

    pub fn sign_in(&self, id: &str, key: usize) -> Reply {
        Minion::with_key(id, Key::nth(key)).sign_in(self.front.address())
    }

    pub fn is_asked_to_rotate(&self) -> bool {
        self.front.site.path("cache/.dfn").exists()
    }

    /// Waits for a request for a rotation, and takes it as the master does.
    #[track_caller]
    pub fn rotate_when_asked(&self) {
        wait_until("a request for a rotation", || self.is_asked_to_rotate());
        fs::remove_file(self.front.site.path("cache/.dfn")).unwrap();
        self.front.engine().rotate();
    }

    pub fn cut_off(&self) {
        self.link.cut();
        wait_until("the database to be missed", || {
            self.status()["mirror"]["database_fault"].is_string()
        });
    }

    pub fn kill(&mut self) {
        self.front.daemon.signal(rustix::process::Signal::KILL);
        self.front.daemon.wait();
    }

    pub fn restart(&mut self) {
        self.front.daemon = Daemon::start(self.state());
    }
}
