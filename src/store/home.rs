//! Where a state folder's keys are: in its own files, or in a database that it has joined.
//!
//! A mix-up either way would serve revoked keys, or leave every id free to claim. So a folder
//! that has joined a database says so, and is of no use without that very database.

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};

use super::{Disk, FORMAT_FILE, Layout, Store, StoreError};
use crate::database::{Database, DatabaseSettings};
use crate::text::{self, Escaped};

/// In the state folder of a node, names the database.
pub const JOINED: &str = "database";
const FORMAT: &str = "saltgate database 1";

/// What [`JOINED`] says.
pub struct Joined {
    /// As [`Database::identity`].
    pub identity: String,
    /// Where the database was then, without the password.
    pub url: String,
}

impl Store {
    /// The keys for a command. With a database, this host needs no state folder.
    pub fn open(state_dir: &Path, database: Option<&DatabaseSettings>) -> anyhow::Result<Self> {
        let is_set_up = state_dir.join(FORMAT_FILE).exists();
        let disk = match database {
            Some(_) if !is_set_up => Disk::absent(state_dir),
            _ => Disk::open_state(state_dir)?,
        };
        Self::of_folder(disk, database)
    }

    /// The keys that go with an open state folder. It is an error if they are elsewhere.
    pub fn of_folder(
        disk: impl Into<Arc<Disk>>,
        database: Option<&DatabaseSettings>,
    ) -> anyhow::Result<Self> {
        let disk = disk.into();
        let Some(settings) = database else {
            return disk.ensure_not_joined().map(|()| Self::new(disk));
        };
        let joined = disk.joined()?;
        let database = match joined {
            Some(_) => Database::open_existing(settings)?,
            None => Database::open(settings)?,
        };
        if let Some(Joined { identity, url }) = joined {
            ensure!(
                identity == database.identity(),
                "{} is not the database that this state folder joined ({}), or has been made anew; \
                 restore that one, or delete {} to join this one",
                database.url(),
                Escaped(url.as_bytes()),
                disk.path().join(JOINED).display()
            );
        }
        Ok(Self::in_database(disk, database))
    }

    /// A record that goes with the keys: a file of the state folder, or a row that all nodes see.
    pub fn document(&self, name: &str, limit: usize) -> Result<Option<Vec<u8>>, StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return database.document(name);
        }
        Ok(self.disk.read(name, limit)?.map(|file| file.bytes))
    }

    /// Writes one durably and whole.
    pub fn set_document(&self, name: &str, content: &[u8]) -> Result<(), StoreError> {
        #[cfg(feature = "postgres")]
        if let Some(database) = &self.database {
            return database.set_document(name, Some(content));
        }
        self.disk.replace_file(name, content)
    }
}

impl Disk {
    /// The database that this folder has joined, if any.
    pub fn joined(&self) -> anyhow::Result<Option<Joined>> {
        let Some(file) = self.read(JOINED, 64 * 1024)? else { return Ok(None) };
        match Vec::from_iter(text::decode(&file.bytes).trim().lines().map(str::trim))[..] {
            [FORMAT, identity, url] => {
                Ok(Some(Joined { identity: identity.into(), url: url.into() }))
            }
            _ => {
                bail!("{} is damaged, or from a newer saltgate", self.path().join(JOINED).display())
            }
        }
    }

    /// Notes, durably, that this folder's keys are in `database` from now on.
    pub fn mark_joined(&self, database: &Database) -> anyhow::Result<()> {
        let text = format!("{FORMAT}\n{}\n{}\n", database.identity(), database.url());
        self.replace_file(JOINED, text.as_bytes()).context("cannot join the database")
    }

    /// For a writer that holds a lock: fails if the files have been moved in since it opened them.
    pub fn check_still_home(&self) -> Result<(), StoreError> {
        if self.layout() == Layout::Hashed && self.stat(JOINED)?.is_some() {
            return Err(
                self.error(JOINED, io::Error::other("the keys have moved to this database"))
            );
        }
        Ok(())
    }

    /// Fails if this folder's keys are in a database.
    pub fn ensure_not_joined(&self) -> anyhow::Result<()> {
        let Some(Joined { url, .. }) = self.joined()? else { return Ok(()) };
        bail!(
            "the keys of the state folder {} are in {}; name that with --store or in the settings \
             file, or bring them back with `saltgate store move-out`",
            self.path().display(),
            Escaped(url.as_bytes())
        )
    }
}
