//! Which key each of a stock master's session files was handed to.
//!
//! The session files do not say, and an id's next holder must not get its last holder's key. So a
//! folder beside them has a file for each id, written when its holder changes. It is a line that
//! names the format, and the SHA-256 of the key's exponent, in four bytes, and modulus.

use std::sync::Arc;

use saltgate_core::limits::FixedTable;
use saltgate_core::secrets::SecretError;
use saltgate_core::state::{Folder, StoreError};
use saltgate_core::store::NodeStore;
use saltgate_core::telemetry::Telemetry;
use saltgate_proto::crypto::{KeyString, PublicKey};
use saltgate_proto::id::MinionId;

use crate::sessions::SessionFiles;

const FOLDER: &str = ".saltgate-session-holders";
const FORMAT: &str = "saltgate session holder 1";
const REMEMBERED: usize = 65_536;

type Holder = [u8; 32];

/// The record, for a master whose workers notice a new session file.
pub struct SessionHolders {
    sessions: Arc<SessionFiles>,
    keys: Arc<dyn NodeStore>,
    telemetry: Arc<Telemetry>,
    /// Saves reading the record. An id's slot is also its lock.
    known: FixedTable<Holder>,
    /// The other members of a cluster write the record too, so it is read each time.
    is_shared: bool,
}

impl SessionHolders {
    pub fn new(
        sessions: Arc<SessionFiles>,
        keys: Arc<dyn NodeStore>,
        telemetry: Arc<Telemetry>,
        is_shared: bool,
    ) -> Self {
        Self { sessions, keys, telemetry, known: FixedTable::new(REMEMBERED), is_shared }
    }

    /// Gives what `current` reads, after renewing the session if another key may have had it.
    pub fn hand_to(
        &self,
        id: &MinionId,
        key: &PublicKey,
        current: impl FnOnce() -> Result<KeyString, SecretError>,
    ) -> Result<KeyString, SecretError> {
        let holder = key.digest();
        // Under the lock, so that a sign-in of the last holder cannot read the next one's key.
        self.known.with(id, |known| {
            if known.take() != Some(holder) || self.is_shared {
                self.change_holder(id, &holder)?;
            }
            *known = Some(holder);
            let session = current()?;
            // That lock does not hold back another member, which may have renewed it for the next.
            if self.is_shared && !self.is_accepted(id, key)? {
                return Err(SecretError::Unavailable("the key changed meanwhile".into()));
            }
            Ok(session)
        })
    }

    fn is_accepted(&self, id: &MinionId, key: &PublicKey) -> Result<bool, StoreError> {
        let found = self.keys.lookup(id)?.filter(|found| found.seen.folder == Folder::Accepted);
        Ok(found.is_some_and(|found| matches!(&found.key, Some(Ok(stored)) if stored == key)))
    }

    fn change_holder(&self, id: &MinionId, holder: &Holder) -> Result<(), SecretError> {
        let (disk, path) = (&self.sessions.disk, [FOLDER, id.as_str()].join("/"));
        let record = format!("{FORMAT}\n{}\n", hex::encode(holder));
        let found = disk.read(&path, 1024);
        let may_be_anothers = match &found {
            Ok(Some(file)) if file.bytes == record.as_bytes() => return Ok(()),
            Ok(None) => self.is_older_than_key(id)?,
            Ok(Some(_)) | Err(_) => true,
        };
        if may_be_anothers && self.sessions.renew(id)? {
            tracing::info!(id = id.to_string(), "session key renewed: another key may have had it");
        }
        // Needs no sync: a record that is torn or lost costs a renewal at most.
        let write = || {
            match found {
                Ok(None) => disk.make_folder(FOLDER)?,
                _ => disk.remove(&path)?,
            }
            disk.create(&path, record.as_bytes())
        };
        if let Err(error) = write() {
            self.telemetry.trouble("cannot note who holds a session key", &error);
        }
        Ok(())
    }

    /// With no record, the master handed the session out. It may have gone to another key only if
    /// the key file has changed since.
    fn is_older_than_key(&self, id: &MinionId) -> Result<bool, StoreError> {
        let Some(session) = self.sessions.identity(id)? else { return Ok(false) };
        let key = self.keys.store().seen(Folder::Accepted, id)?;
        Ok(key.is_none_or(|key| key.identity.changed > session.changed))
    }
}

#[cfg(test)]
mod tests {
    use saltgate_core::audit::Audit;
    use saltgate_core::state::Disk;
    use saltgate_core::store::Store;
    use saltgate_core::telemetry::metrics::Metrics;

    use super::*;

    #[test]
    fn a_key_that_another_member_replaces_meanwhile_gets_no_session_key() {
        let folder = tempfile::tempdir().unwrap();
        let (root, file) = (folder.path(), folder.path().join("minions/web1"));
        let fixture = |name| std::fs::read(format!("../../tests/fixtures/{name}")).unwrap();
        let [old, new] = ["history-1/web1.pub", "passphrase-0/clear.pub"].map(fixture);
        std::fs::create_dir(root.join("minions")).unwrap();
        std::fs::write(&file, &old).unwrap();
        let metrics = Metrics::register(&mut Default::default()).into();
        let telemetry = Arc::new(Telemetry::new(metrics, Audit::new(Disk::absent(root))));
        let keys = telemetry.file_cache(Store::in_files(Disk::open_shared(root).unwrap()), 1);
        let sessions = SessionFiles::open(root).unwrap().into();
        let holders = SessionHolders::new(sessions, keys, telemetry, true);
        let (id, key) = (MinionId::offered(b"web1").unwrap(), PublicKey::from_pem(&old).unwrap());
        for (text, is_given) in [(&old, true), (&new, false)] {
            let session = holders.hand_to(&id, &key, || {
                std::fs::write(root.join("next"), text).unwrap();
                std::fs::rename(root.join("next"), &file).unwrap();
                Ok(KeyString::new(&[0; KeyString::RANDOM_BYTES]))
            });
            assert_eq!(session.is_ok(), is_given);
        }
    }
}
