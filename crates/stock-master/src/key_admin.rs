//! What `salt-key` does besides moving files, for `saltgate key` on a stock master's keys.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Context;
use saltgate_core::os::clock::Time;
use saltgate_core::state::Folder;
use saltgate_core::store::{OperatorPlan, Store, Verb};
use saltgate_proto::id::MinionId;

use crate::bus::{BusEvent, BusSocket, SOCKET};
use crate::engine::{Engine, Hello};
use crate::minion_cache::purge;
use crate::rotation;
use crate::sessions::SessionFiles;
use crate::settings::MasterSettings;

const DIAL_DEADLINE: Duration = Duration::from_secs(1);

/// A stock master, as an operator's command sees it.
pub struct KeyAdmin {
    settings: MasterSettings,
    /// `None` while the master is not running, or has no engine.
    hello: Option<Hello>,
    bus: BusSocket,
}

impl KeyAdmin {
    /// Asks the master's engine what it is, if it is running.
    pub fn new(settings: MasterSettings) -> Self {
        let hello = Engine::connect(&settings.sock_dir).ok().map(|engine| engine.hello);
        let release = hello.as_ref().and_then(Hello::release);
        Self { bus: BusSocket::new(&settings.sock_dir).for_release(release), settings, hello }
    }

    /// Leaves what the master has cached of deleted minions.
    pub fn preserve_minions(&mut self) {
        self.settings.preserve_minion_cache = true;
    }

    /// Call it once `plan` has `changed` these ids. What fails for one id goes to `notes`. An
    /// error means that the master could not be asked for the rotation that the plan calls for.
    pub fn after_changes(
        &mut self,
        store: &Store,
        (plan, verb): (&OperatorPlan, Verb),
        changed: &[MinionId],
        notes: &mut Vec<String>,
    ) -> anyhow::Result<()> {
        // With a database, the mirror asks once it has removed the files.
        let must_ask = store.rotates && plan.revokes() && !store.is_shared();
        let asked = if must_ask { self.request_rotation() } else { Ok(()) };
        for id in changed {
            let error = self.changed(store, verb, id).err();
            notes.extend(error.map(|error| format!("Minion {id}: {error:#}")));
        }
        asked.context("cannot ask the master for a new publish key")
    }

    /// Tells the master's reactors of a change, and drops what it has cached of an id now gone.
    fn changed(&mut self, store: &Store, verb: Verb, id: &MinionId) -> anyhow::Result<()> {
        let folder = store.current(id)?.map(|seen| seen.folder);
        let key = folder
            .filter(|_| verb != Verb::Delete)
            .and_then(|folder| store.read(folder, id).ok()?);
        let key = key.map(|(_, text)| saltgate_proto::text::decode(&text).into_owned());
        let is_3008 = self.hello.as_ref().is_some_and(Hello::is_3008);
        let event = BusEvent::key_change(id, verb, key.as_ref().map(String::as_bytes), is_3008);
        // A master that is not running has nobody to tell.
        let _ = self.bus.send(&event);
        if folder.is_some()
            || store.seen(Folder::Denied, id)?.is_some()
            || self.settings.preserve_minion_cache
        {
            return Ok(());
        }
        let cache = &self.settings.cachedir;
        let purged = store.disk().as_owner(|| purge(cache, id));
        purged.with_context(|| format!("cannot clear it from {}", cache.display()))
    }

    /// When an id's session key was last made, which its minion causes even if it bypasses saltgate.
    pub fn session_renewed(&self, id: &MinionId) -> anyhow::Result<Option<Time>> {
        let file = SessionFiles::open(&self.settings.cachedir)?.identity(id)?;
        Ok(file.map(|file| file.modified / 1000))
    }

    /// Asks the master for a new publish key, unless its settings say not to.
    fn request_rotation(&self) -> anyhow::Result<()> {
        if !self.settings.rotate_aes_key {
            return Ok(());
        }
        // A master makes a new publish key each time it starts.
        if self.hello.is_none() && self.settings.id.is_none() && self.is_stopped() {
            return Ok(());
        }
        let id = self.hello.as_ref().map(|hello| &hello.id).or(self.settings.id.as_ref());
        let id = id
            .context("the master's engine does not answer; if the master is running, restart it")?;
        rotation::request(&self.settings.cachedir, id).map(drop)
    }

    /// Only a clear refusal counts, both on its event bus and on its request port.
    fn is_stopped(&self) -> bool {
        let MasterSettings { sock_dir, interface, ret_port, .. } = &self.settings;
        let is_closed = |error: io::Error| {
            matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound)
        };
        let Ok(host) = interface.trim_matches(['[', ']']).parse::<IpAddr>() else { return false };
        UnixStream::connect(sock_dir.join(SOCKET)).is_err_and(is_closed)
            && TcpStream::connect_timeout(&(host, *ret_port).into(), DIAL_DEADLINE)
                .is_err_and(is_closed)
    }
}
