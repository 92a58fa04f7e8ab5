//! The database as the place of a state folder's keys, and what a folder must be like to join it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltgate_core::rekey::{ChangeRecords, MasterKeys, Rekeying};
use saltgate_core::secrets::master_files::{self, MASTER, MasterKeySettings};
use saltgate_core::sign_in::{AuthSettings, KeyLocation, Parts};
use saltgate_core::state::{Disk, FORMAT_FILE, Folder, JOINED, Joined, UNFINISHED_IMPORT};
use saltgate_core::store::{KeyCount, KeyLru, Store};
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{MasterKey, PublicKey};
use saltgate_proto::text::Escaped;

use crate::connection::{Database, DatabaseSettings, in_transaction};
use crate::keys::{FollowedKeys, Following, KeyTable};
use crate::secrets::DerivedSecrets;
use crate::tables::fleet::{Fleet, pin_master, pinned_master};

/// The document that is there from when a move into the database begins until it stands.
pub const UNFINISHED_MOVE_IN: &str = "unfinished-move-in";

/// For the commands that do more with a database than a store's methods allow.
pub trait InDatabase {
    /// The database that this is kept in, unless it is in files.
    fn database(&self) -> Option<&Arc<Database>>;
}

impl InDatabase for Store {
    fn database(&self) -> Option<&Arc<Database>> {
        KeyTable::database_of(self)
    }
}

impl KeyLocation for DatabaseSettings {
    fn store_of(&self, disk: Arc<Disk>) -> anyhow::Result<Store> {
        let Some(Joined { identity, url }) = disk.joined()? else {
            return Ok(KeyTable::store(Database::open(self)?, disk));
        };
        let database = Database::open_existing(self)?;
        ensure!(
            identity == database.identity,
            "{} is not the database that this state folder joined ({}), or has been made anew; \
             restore that one, or delete {} to join this one",
            database.url(),
            Escaped(url.as_bytes()),
            disk.path().join(JOINED).display()
        );
        if let Some(member) = disk.member()? {
            database.member.get_or_init(|| member);
        }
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
        let records = ChangeRecords::of_own_key(&store, &settings.master_key)?;
        let own = join(&store, &database, &settings.master_key, &records)?;
        let master = MasterKeys::new(own, records, Rekeying::new(telemetry.clone(), false))?;
        let following = Following {
            master: Some(Arc::clone(&master)),
            entries: KeyLru::new(settings.cached_keys),
            subscriber: telemetry.revocations.clone(),
            when_lost: "the database is lost; minions are told to retry",
        };
        let keys = FollowedKeys::start(store, database.clone(), following, telemetry.clone())?;
        let follower = Arc::clone(&keys.follower);
        let secrets =
            Arc::new(DerivedSecrets::new(master.clone(), database, follower, telemetry.clone())?);
        Ok(Parts { keys: Arc::new(keys), master, secrets, announce: None, revoker: None })
    }
}

/// Opens the master key, and joins `database` with it. Only the first node may make one.
fn join(
    store: &Store,
    database: &Database,
    settings: &MasterKeySettings,
    records: &ChangeRecords,
) -> anyhow::Result<MasterKey> {
    let is_pinned = database.check_joinable(store)?;
    ensure!(
        !is_pinned || store.disk().stat(MASTER.private)?.is_some(),
        "the nodes of {} have a master key, and {} has none; copy master.pem and master.pub there \
         from one of them",
        database.url(),
        store.disk().path().display()
    );
    records.mend()?;
    // This node may have been down when a change of the key was finished.
    if is_pinned {
        records.latest()?;
    }
    let master = master_files::load(store.disk(), settings)?;
    database.check_filled()?;
    database.join(store, master.key.public())?;
    Ok(master)
}

impl Database {
    /// Fails if the database lacks keys that this folder has, or once had. Says whether the
    /// database has a master key.
    pub fn check_joinable(&self, store: &Store) -> anyhow::Result<bool> {
        let (files, folder) = (Store::in_files(store.shared_disk()), store.disk().path().display());
        for state in [Folder::Accepted, Folder::Pending, Folder::Rejected] {
            ensure!(
                KeyCount::new(state).count(&files)? == 0,
                "the state folder {folder} holds minion keys in files, which the database would \
                 hide; run `saltgate store move-in`, or give this node a new folder with just \
                 master.pem and master.pub"
            );
        }
        let is_pinned = pinned_master(self)?.is_some();
        ensure!(
            is_pinned || store.disk().joined()?.is_none(),
            "the move of {folder} into the database is unfinished; run `saltgate store move-in` again"
        );
        Ok(is_pinned)
    }

    /// Fails while another host's import, move or restore may have left ids open to anyone.
    pub fn check_filled(&self) -> anyhow::Result<()> {
        self.run(async |client| Fleet::fetch(client, "").await)?;
        ensure!(
            self.document(UNFINISHED_IMPORT)?.is_none(),
            "an import into {} is unfinished, so some ids may be open to anyone; run `saltgate \
             import` again",
            self.url()
        );
        ensure!(
            self.document(UNFINISHED_MOVE_IN)?.is_none(),
            "a move into {} is unfinished, so its ids are open to anyone; run `saltgate store move-in` \
             again, or drop the schema `saltgate`",
            self.url()
        );
        Ok(())
    }

    /// Ties the database to `master` and this folder to the database, unless they are already.
    pub fn join(&self, store: &Store, master: &PublicKey) -> anyhow::Result<()> {
        self.run(in_transaction(async |transaction| pin_master(transaction, master).await))?;
        if store.disk().joined()?.is_none() {
            self.mark_in(store.disk())?;
        }
        Ok(())
    }

    /// Notes, durably, that the keys of a state folder are in this database from now on.
    pub fn mark_in(&self, state: &Disk) -> anyhow::Result<()> {
        state.mark_joined(&Joined { identity: self.identity.clone(), url: self.url().to_string() })
    }
}
