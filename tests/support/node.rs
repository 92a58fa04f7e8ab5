//! Daemons that share a database.

use std::thread;

use super::{Daemon, Database, Key, Link, Monitor, State};

impl State {
    /// A node's folder, with the shared master key, and with `store` before these settings.
    pub fn node(url: &str, settings: &str) -> Self {
        let state = Self::new(&format!("store = '{url}'\n{settings}"));
        state.write("state/master.pub", &Key::master().public_pem);
        state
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
