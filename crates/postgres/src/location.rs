//! The database as the place of a state folder's keys.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltgate_core::secrets::master_files::{self, MASTER, MasterKeySettings};
use saltgate_core::sign_in::{AuthSettings, KeyLocation, Parts};
use saltgate_core::state::{Disk, FORMAT_FILE, JOINED, Joined};
use saltgate_core::store::Store;
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::MasterKey;
use saltgate_proto::text::Escaped;

use crate::connection::{Database, DatabaseSettings};
use crate::keys::{FollowedKeys, KeyTable};
use crate::secrets::DerivedSecrets;

/// For the commands that do more with a database than a store's methods allow.
pub trait InDatabase {
    /// The database that this is kept in, unless it is in files.
    fn database(&self) -> Option<&Arc<Database>>;
}

impl InDatabase for Store {
    fn database(&self) -> Option<&Arc<Database>> {
        (self.backend() as &dyn Any).downcast_ref().map(|table: &KeyTable| &table.database)
    }
}

impl KeyLocation for DatabaseSettings {
    fn store_of(&self, disk: Arc<Disk>) -> anyhow::Result<Store> {
        let Some(Joined { identity, url }) = disk.joined()? else {
            return Ok(KeyTable::store(Database::open(self)?, disk));
        };
        let database = Database::open_existing(self)?;
        ensure!(
            identity == database.identity(),
            "{} is not the database that this state folder joined ({}), or has been made anew; \
             restore that one, or delete {} to join this one",
            database.url(),
            Escaped(url.as_bytes()),
            disk.path().join(JOINED).display()
        );
        Ok(KeyTable::store(database, disk))
    }

    /// A command needs no state folder on its host.
    fn open(&self, state_dir: &Path) -> anyhow::Result<Store> {
        let is_set_up = state_dir.join(FORMAT_FILE).exists();
        let disk = if is_set_up { Disk::open_state(state_dir)? } else { Disk::absent(state_dir) };
        self.store_of(disk.into())
    }

    fn parts(
        &self,
        store: Store,
        settings: &AuthSettings,
        telemetry: &Arc<Telemetry>,
    ) -> anyhow::Result<Parts> {
        let database = store.database().context("there is no database")?.clone();
        let master = join(&store, &database, &settings.master_key)?;
        let (public, capacity) = (master.key.public(), settings.cached_keys);
        let keys =
            FollowedKeys::start(store, database.clone(), public, capacity, telemetry.clone())?;
        let follower = Arc::clone(&keys.follower);
        let secrets =
            Arc::new(DerivedSecrets::new(&master.key, database, follower, telemetry.clone())?);
        Ok(Parts { keys: Arc::new(keys), master, secrets, announce: None, revoker: None })
    }
}

/// Opens the master key, and joins `database` with it. Only the first node may make one.
fn join(
    store: &Store,
    database: &Database,
    settings: &MasterKeySettings,
) -> anyhow::Result<MasterKey> {
    let is_pinned = database.check_joinable(store)?;
    ensure!(
        !is_pinned || store.disk().stat(MASTER.private)?.is_some(),
        "the nodes of {} have a master key, and {} has none; copy master.pem and master.pub there \
         from one of them",
        database.url(),
        store.disk().path().display()
    );
    let master = master_files::load(store.disk(), settings)?;
    database.check_filled()?;
    database.join(store, master.key.public())?;
    Ok(master)
}
