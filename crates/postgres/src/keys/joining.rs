//! What a state folder must be like to serve, or import into, a database.

use anyhow::ensure;
use saltgate_core::state::{Disk, Folder, Joined, UNFINISHED_IMPORT};
use saltgate_core::store::{KeyCount, Store};
use saltgate_proto::crypto::PublicKey;

use crate::connection::Database;
use crate::tables::fleet::{Fleet, pin_master, pinned_master};

/// The document that is there from when a move into the database begins until it stands.
pub const UNFINISHED_MOVE_IN: &str = "unfinished-move-in";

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
        self.run(async |client| {
            let transaction = client.transaction().await?;
            pin_master(&transaction, master).await?;
            Ok(transaction.commit().await?)
        })?;
        if store.disk().joined()?.is_none() {
            self.mark_in(store.disk())?;
        }
        Ok(())
    }

    /// Notes, durably, that the keys of a state folder are in this database from now on.
    pub fn mark_in(&self, state: &Disk) -> anyhow::Result<()> {
        state.mark_joined(&Joined { identity: self.identity().into(), url: self.url().to_string() })
    }
}
