//! What a state folder must be like to serve, or import into, a database.

use anyhow::ensure;

use super::{Fleet, pin_master, pinned_master};
use crate::crypto::PublicKey;
use crate::database::Database;
use crate::store::{Census, Folder, Store, UNFINISHED_IMPORT};

/// The document that is there from when a move into the database begins until it stands.
pub const UNFINISHED_MOVE_IN: &str = "unfinished-move-in";

impl Store {
    /// Fails if the database lacks keys that this folder has, or once had. Says whether the
    /// database has a master key.
    pub fn check_joinable(&self, database: &Database) -> anyhow::Result<bool> {
        let (files, folder) = (Self::new(self.disk.clone()), self.disk.path().display());
        for state in [Folder::Accepted, Folder::Pending, Folder::Rejected] {
            ensure!(
                Census::new(state).count(&files)? == 0,
                "the state folder {folder} holds minion keys in files, which the database would \
                 hide; run `saltgate store move-in`, or give this node a new folder with just \
                 master.pem and master.pub"
            );
        }
        let is_pinned = pinned_master(database)?.is_some();
        ensure!(
            is_pinned || self.disk.joined()?.is_none(),
            "the move of {folder} into the database is unfinished; run `saltgate store move-in` again"
        );
        Ok(is_pinned)
    }

    /// Fails while another host's import, move or restore may have left ids open to anyone.
    pub fn check_filled(&self, database: &Database) -> anyhow::Result<()> {
        database.run(async |client| Fleet::fetch(client, "").await)?;
        ensure!(
            database.document(UNFINISHED_IMPORT)?.is_none(),
            "an import into {} is unfinished, so some ids may be open to anyone; run `saltgate \
             import` again",
            database.url()
        );
        ensure!(
            database.document(UNFINISHED_MOVE_IN)?.is_none(),
            "a move into {} is unfinished, so its ids are open to anyone; run `saltgate store move-in` \
             again, or drop the schema `saltgate`",
            database.url()
        );
        Ok(())
    }

    /// Ties the database to `master` and this folder to the database, unless they are already.
    pub fn join(&self, database: &Database, master: &PublicKey) -> anyhow::Result<()> {
        database.run(async |client| {
            let transaction = client.transaction().await?;
            pin_master(&transaction, master).await?;
            Ok(transaction.commit().await?)
        })?;
        if self.disk.joined()?.is_none() {
            self.disk.mark_joined(database)?;
        }
        Ok(())
    }
}
