//! What earlier imports brought in, so that a later one does not bring back a deleted key.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use saltgate_core::secrets::master_files::{SIGNATURE_FILE, SIGNING};
use saltgate_core::state::{IMPORTED, StoreError};
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use sha2::{Digest, Sha256};

/// Room for eight million entries.
pub const MAX_BYTES: usize = 256 * 1024 * 1024;

type Entry = [u8; 32];

/// What a file is to its id. A key is the same entry in every state.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Key = 0,
    DeniedRecord = 1,
    AutosignStub = 2,
}

/// A digest of each file that was carried, stored end to end.
pub(super) struct Ledger {
    entries: BTreeSet<Entry>,
    saved: usize,
}

impl Ledger {
    pub(super) fn load(store: &Store) -> anyhow::Result<Self> {
        let read = || {
            let bytes = store.document(IMPORTED, MAX_BYTES)?.unwrap_or_default();
            let (entries, rest) = bytes.as_chunks();
            ensure!(rest.is_empty(), "{} is torn", store.disk().path().join(IMPORTED).display());
            Ok(Self { entries: entries.iter().copied().collect(), saved: entries.len() })
        };
        read().context(
            "cannot tell what was imported before; if you remove that record, keys deleted since \
             are imported again",
        )
    }

    /// Notes a file, and says whether no import has met it before.
    pub(super) fn is_new(&mut self, role: Role, id: &MinionId, content: &[u8]) -> bool {
        let digest = Sha256::new().chain_update([role as u8]).chain_update(id.as_str());
        self.entries.insert(digest.chain_update([0]).chain_update(content).finalize().into())
    }

    pub(super) fn save(&self, store: &Store) -> Result<(), StoreError> {
        if self.entries.len() == self.saved {
            return Ok(());
        }
        store.set_document(IMPORTED, &self.entries.iter().flatten().copied().collect::<Vec<_>>())
    }
}

/// Notes that a Salt master has this store's master key too. The record of imports says so, even
/// when it is empty.
pub fn note_shared_master_key(store: &Store) -> Result<(), StoreError> {
    match store.document(IMPORTED, MAX_BYTES)? {
        Some(_) => Ok(()),
        None => store.set_document(IMPORTED, b""),
    }
}

/// Why the minions of a store of saltgate's own may have other masters too, if there is a sign of
/// it.
pub fn sign_of_other_masters(store: &Store) -> Result<Option<&'static str>, StoreError> {
    if store.document(IMPORTED, MAX_BYTES)?.is_some() {
        return Ok(Some("the master key was imported from a Salt master, or exported to one"));
    }
    let signs = store.disk().stat(SIGNING.private)?.or(store.disk().stat(SIGNATURE_FILE)?);
    Ok(signs.map(|_| "the master key is signed, as it is for failover between masters"))
}
