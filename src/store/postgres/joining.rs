//! What a state folder must be like to serve, or import into, a database.

use anyhow::ensure;

use super::{pin_master, pinned_master};
use crate::crypto::PublicKey;
use crate::database::Database;
use crate::store::{Census, Folder, Store, UNFINISHED_IMPORT};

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

    /// Fails while another host's import may have left ids open to anyone.
    pub fn check_no_import(&self, database: &Database) -> anyhow::Result<()> {
        ensure!(
            database.document(UNFINISHED_IMPORT)?.is_none(),
            "an import into {} is unfinished, so some ids may be open to anyone; run `saltgate \
             import` again",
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
