//! The steps of a change, on one host: in its state folder, its key files and any database.
//!
//! A step is in the database first. Each host then takes it over, and a killed one does so again.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use saltgate_proto::crypto::{PrivateKey, pub_key_text};

use super::record::{MAX_BYTES, PrivateHalves, PublicHalf, Record, Side};
use crate::audit::{Actor, Audit, AuditEvent};
use crate::os::files::FileLock;
use crate::secrets::key_files::{KeyFiles, KeyHome};
use crate::secrets::master_files::{MasterKeySettings, OwnKeyHome};
use crate::state::{Disk, REKEY_RECORD, STAGING};
use crate::store::{RekeyTable, Store};

#[derive(Clone)]
pub struct ChangeRecords {
    pub home: Arc<dyn KeyHome>,
    /// Its folder is this host's state folder.
    pub audit: Arc<Audit>,
    /// There if hosts share a database.
    pub table: Option<Arc<dyn RekeyTable>>,
}

/// A key that is to be the master's.
pub struct NewKey {
    /// With no passphrase.
    pub pem: zeroize::Zeroizing<Vec<u8>>,
    /// Its `pub_sig`, if that was made on another host.
    pub signature: Option<Vec<u8>>,
}

impl Record {
    /// The one in a state folder. It may be behind a database's.
    pub fn in_folder(state: &Disk) -> anyhow::Result<Option<Self>> {
        let file = state.read(REKEY_RECORD, MAX_BYTES)?;
        file.map(|file| Self::parse(&file.bytes)).transpose().with_context(|| unusable(state))
    }

    /// The later of the database's and the state folder's. Nothing is changed.
    pub fn latest_in(state: &Store) -> anyhow::Result<Option<Self>> {
        let shared = state.rekey_table().as_deref().map(Self::in_table).transpose()?;
        // A command on a database needs no state folder.
        let own =
            state.disk().path().exists().then(|| Self::in_folder(state.disk())).transpose()?;
        Ok([own, shared].into_iter().flatten().flatten().max_by_key(|record| record.serial))
    }

    fn in_table(table: &dyn RekeyTable) -> anyhow::Result<Option<Self>> {
        let record = table.record()?.map(|text| Self::parse(text.as_bytes()));
        record.transpose().context(OF_DATABASE)
    }
}

const OF_DATABASE: &str = "cannot use the database's record of a change of the master key";

pub(super) fn unusable(state: &Disk) -> String {
    let path = state.path().join(REKEY_RECORD);
    format!("cannot use {}, which holds a change of the master key", path.display())
}

impl ChangeRecords {
    pub fn state(&self) -> &Disk {
        self.audit.disk()
    }

    /// The latest step, which is in force on this host when this returns.
    pub fn latest(&self) -> anyhow::Result<Option<Record>> {
        let _lock = self.lock()?;
        self.catch_up()
    }

    /// For saltgate's own keys.
    pub fn of_own_key(store: &Store, settings: &MasterKeySettings) -> anyhow::Result<Self> {
        let home = Arc::new(OwnKeyHome { disk: store.shared_disk(), settings: settings.clone() });
        Self::new(home, store)
    }

    /// `state` is the place of the audit log.
    pub fn new(home: Arc<dyn KeyHome>, state: &Store) -> anyhow::Result<Self> {
        let audit = state.audit().cloned().context("there is no audit log")?;
        Ok(Self { home, audit, table: state.rekey_table() })
    }

    /// Makes the public files fit the private one, after a step that was cut short.
    pub fn mend(&self) -> anyhow::Result<()> {
        if Record::in_folder(self.state())?.is_none_or(|record| record.is_finished) {
            return Ok(());
        }
        let (_lock, files) = (self.lock()?, self.home.key_files()?);
        let Some(record) = self.unfinished()? else { return Ok(()) };
        let (key, _) = files.private_key()?;
        record.open(&key).with_context(|| unusable(self.state()))?;
        let half = record.side_of(key.public()).map(|side| record.half(side));
        half.map_or(Ok(()), |half| files.write_public(&half.pub_key, half.signature.as_deref()))
    }

    pub fn start(&self, new: NewKey, actor: &Actor) -> anyhow::Result<Record> {
        let (_lock, files) = (self.lock()?, self.home.key_files()?);
        let last = self.catch_up()?;
        ensure!(last.as_ref().is_none_or(|it| it.is_finished), "another change has just begun");
        let (current, (_, old_pem)) = (files.load()?, files.private_key()?);
        let key = PrivateKey::from_pem(&new.pem, None, files.backend)?.fit_for_master()?;
        ensure!(key.public() != current.key.public(), "that is the master's key already");
        let pub_key = pub_key_text(key.public().to_pem()?.as_bytes()).context("no public key")?;
        let (old_signature, signature) =
            files.saved_signatures(&current, &pub_key, new.signature.as_deref())?.unzip();
        let old = PublicHalf { pub_key: current.pub_key, signature: old_signature };
        let serial = last.map_or(0, |last| last.serial) + 1;
        let keys = PrivateHalves([old_pem, new.pem]);
        let record = Record::first(serial, [old, PublicHalf { pub_key, signature }], &keys)?;
        self.commit(record, "start", actor)
    }

    /// Takes minions to the key `wanted` from now on.
    pub fn turn(&self, last: &Record, wanted: Side, actor: &Actor) -> anyhow::Result<Record> {
        let _lock = self.lock()?;
        let step = if wanted == Side::New { "start" } else { "abort" };
        self.commit(last.next(wanted, false, &self.keys_after(last)?)?, step, actor)
    }

    pub fn finish(&self, last: &Record, actor: &Actor) -> anyhow::Result<Record> {
        let _lock = self.lock()?;
        self.commit(last.next(last.wanted, true, &self.keys_after(last)?)?, "finish", actor)
    }

    /// Writes the wanted key to the master's own files. Says whether they held the other.
    pub fn install(&self, record: &Record) -> anyhow::Result<bool> {
        let (_lock, files) = (self.lock()?, self.home.key_files()?);
        install(&files, record, &self.keys_after(record)?)
    }

    /// Fails if another step has been taken since `last`.
    fn keys_after(&self, last: &Record) -> anyhow::Result<PrivateHalves> {
        ensure!(self.catch_up()?.as_ref() == Some(last), ANOTHER_STEP);
        let keys = last.open(&self.home.key_files()?.private_key()?.0);
        keys.with_context(|| unusable(self.state()))?.context("that change is finished")
    }

    fn commit(&self, record: Record, step: &str, actor: &Actor) -> anyhow::Result<Record> {
        let [old, new] = Side::ALL.map(|side| record.half(side).fingerprint());
        let event = AuditEvent::MasterKey { step: step.into(), old, new };
        match &self.table {
            Some(table) => ensure!(put(&**table, &record, Some((actor, event)))?, ANOTHER_STEP),
            None => self.audit.record(actor, event)?,
        }
        self.take_over(&record).map(|()| record)
    }

    fn catch_up(&self) -> anyhow::Result<Option<Record>> {
        let own = Record::in_folder(self.state())?;
        let Some(table) = &self.table else { return Ok(own) };
        match (own, Record::in_table(&**table)?) {
            (own, shared) if own == shared => Ok(own),
            // After a move into the database, or if that has gone back in time.
            (Some(own), shared) if shared.as_ref().is_none_or(|it| it.serial < own.serial) => {
                let is_ours = own.open(&self.home.key_files()?.private_key()?.0).is_ok();
                // Minions may pin the new key of another change that began from the same key.
                let old_key = |record: &Record| record.half(Side::Old).key();
                let has_rival = shared.is_some_and(|it| {
                    !it.is_finished && it.name() != own.name() && old_key(&it) == old_key(&own)
                });
                let is_shared = is_ours && !has_rival && put(&**table, &own, None)?;
                ensure!(
                    is_shared || own.is_finished,
                    "{}: the database has another",
                    unusable(self.state())
                );
                Ok(Some(own))
            }
            (_, shared) => {
                shared.iter().try_for_each(|it| self.take_over(it)).context(OF_DATABASE)?;
                Ok(shared)
            }
        }
    }

    fn take_over(&self, record: &Record) -> anyhow::Result<()> {
        let files = self.home.key_files()?;
        let (key, _) = files.private_key()?;
        let mut last = self.unfinished()?;
        // Minions may pin its key, which is nowhere else.
        let other = last.take_if(|last| last.name() != record.name());
        ensure!(
            other.is_none_or(|other| other.serial < record.serial),
            "two changes were started at once; to drop this host's, and lock out the minions that \
             pin its key, remove {REKEY_RECORD} from the state folder"
        );
        record.open(&key)?;
        if record.is_finished {
            // The last record is the only place of the wanted key until that is installed.
            match last.map(|last| last.open(&key)).transpose()?.flatten() {
                Some(keys) => install(&files, record, &keys).and_then(|_| self.home.rotate())?,
                None if record.side_of(key.public()) == Some(record.wanted) => {}
                None => bail!(
                    "the other hosts have a new master key; copy master.pem and master.pub from \
                     one of them"
                ),
            }
        }
        self.state().replace_file(REKEY_RECORD, &serde_json::to_vec_pretty(record)?)?;
        if record.is_finished {
            files.remove_drafts(self.state());
        }
        Ok(())
    }

    fn unfinished(&self) -> anyhow::Result<Option<Record>> {
        Ok(Record::in_folder(self.state())?.filter(|record| !record.is_finished))
    }

    fn lock(&self) -> anyhow::Result<FileLock> {
        let state = self.state();
        state.make_staging()?;
        Ok(FileLock(state.lock(state.open_folder(STAGING)?, STAGING, File::try_lock)?))
    }
}

const ANOTHER_STEP: &str = "another command has just taken a step; see `saltgate rekey status`";

fn install(files: &KeyFiles, record: &Record, keys: &PrivateHalves) -> anyhow::Result<bool> {
    let half = record.half(record.wanted);
    let is_other = record.side_of(files.private_key()?.0.public()) != Some(record.wanted);
    if is_other {
        files.write_private(keys.pem(record.wanted))?;
    }
    files.write_public(&half.pub_key, half.signature.as_deref()).map(|()| is_other)
}

fn put(
    table: &dyn RekeyTable,
    record: &Record,
    line: Option<(&Actor, AuditEvent)>,
) -> anyhow::Result<bool> {
    let key = |side| record.half(side).key().context("a public key of the change is damaged");
    let (keys, text) =
        ([key(record.wanted.other())?, key(record.wanted)?], serde_json::to_string(record)?);
    Ok(table.put(record.serial, record.is_finished, &text, keys, line)?)
}
