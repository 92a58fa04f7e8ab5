//! The settings of a master that is a member of a cluster.

use std::path::PathBuf;

use super::{MasterSettings, Passphrase};

/// What the members have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// Holds the minion keys, and the key that minions take for the master's.
    pub pki_dir: PathBuf,
    pub key_pass: Option<Passphrase>,
    /// Each member has a folder of its own, and Salt copies keys between them.
    pub is_isolated: bool,
}

impl MasterSettings {
    /// The folder that holds the minion keys, if the keys are in files at all.
    pub fn minion_key_dir(&self) -> &PathBuf {
        self.cluster.as_ref().map_or(&self.pki_dir, |cluster| &cluster.pki_dir)
    }
}
