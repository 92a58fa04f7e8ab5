//! Daemons that share a database.

use std::thread;

use serde_json::Value;

use super::operator::key;
use super::{Daemon, Database, Key, Link, Monitor, State};

impl State {
    /// A node's folder, with the shared master key, and with `store` before these settings.
    pub fn node(url: &str, settings: &str) -> Self {
        let state = Self::new(&format!("store = '{url}'\n{settings}"));
        state.write("state/master.pub", &Key::master().public_pem);
        state
    }

    /// Names the database in the settings, and leaves the state folder as it is.
    pub fn name_store(&self, database: &Database) {
        let settings = std::fs::read_to_string(self.config_file()).unwrap();
        self.configure(&format!("store = '{}'\n{settings}", database.url()));
    }

    /// Like [`State::keys`], wherever they are.
    #[track_caller]
    pub fn listed_keys(&self) -> Vec<String> {
        let listing: Value = key(self, "-L --out=json").ok().out.parse().unwrap();
        let states = [
            ("accepted", ""),
            ("denied", "_denied"),
            ("pending", "_pre"),
            ("rejected", "_rejected"),
        ];
        let named = states.into_iter().flat_map(|(state, ending)| {
            let ids = listing[format!("minions{ending}")].as_array().unwrap().iter();
            ids.map(move |id| format!("{state}/{}", id.as_str().unwrap()))
        });
        named.collect()
    }
}

/// A daemon that serves metrics, and reaches the database through a link of its own.
pub struct Node {
    pub daemon: Daemon,
    /// Commands on this folder go through the link too.
    pub state: State,
    pub link: Link,
}

impl Node {
    #[track_caller]
    pub fn start(database: &Database, settings: &str) -> Self {
        let link = database.link();
        let settings = format!("{}\n{settings}", Monitor::SETTING);
        let state = State::node(&database.url_at(link.address), &settings);
        Self { daemon: Daemon::start(&state), state, link }
    }

    /// Starts them all at once.
    pub fn several<const N: usize>(database: &Database, settings: &str) -> [Self; N] {
        thread::scope(|scope| {
            let starting = [(); N].map(|()| scope.spawn(|| Self::start(database, settings)));
            starting.map(|node| node.join().unwrap())
        })
    }

    pub fn is_ready(&self) -> bool {
        self.daemon.monitor().ask("GET /readyz").0 == 200
    }
}
