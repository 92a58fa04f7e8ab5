//! Takes over a Salt master's keys.
//!
//! Minion keys go first and the master key last, under a marker that keeps the daemon from
//! starting. So no crash leaves a folder that serves as the old master with ids open to claim.

mod ledger;
mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, ensure};
use saltgate_core::audit::Actor;
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{
    KeyPair, MASTER, MAX_FILE_BYTES, MasterKeySettings, SIGNATURE_FILE, SIGNING,
};
use saltgate_core::secrets::saved::SavedPair;
use saltgate_core::state::{AUTOSIGN_STUBS, Disk, Folder, Placeholder, UNFINISHED_IMPORT};
use saltgate_core::store::{Action, Change, ChangeError, Store};
use saltgate_postgres::{InDatabase, check_master};
use saltgate_proto::crypto::{PublicKey, pub_key_text};
use saltgate_proto::id::MinionId;

use ledger::{Ledger, Role};
pub use ledger::{MAX_BYTES as MAX_LEDGER_BYTES, note_shared_master_key, sign_of_other_masters};
use source::{MasterKeys, Wanted};

use crate::config::Config;

/// How many ids share a sync.
const GROUP: usize = 2048;

/// Hears how an import goes.
pub trait Observer {
    /// Something that the operator should look at.
    fn warn(&self, warning: String);
    /// So many of so many ids are dealt with.
    fn progress(&self, done: usize, total: usize);
}

#[derive(Debug, Default)]
pub struct Summary {
    /// Files written to each folder, placeholders among them.
    pub added: BTreeMap<&'static str, usize>,
    /// Placeholders written.
    pub reserved: usize,
    /// Ids that the store held already, with the same key and state.
    pub unchanged: usize,
    /// Ids that the store holds otherwise, or that were deleted since an earlier import.
    pub differing: Vec<MinionId>,
    /// Files written to `minions_autosign`.
    pub stubs: usize,
    /// The master's files that were written.
    pub carried: Vec<&'static str>,
    /// Private keys that were not opened, for want of their passphrase.
    pub locked: Vec<KeyPair>,
}

/// Copies the key folder `pki` into the state folder and its database. The folder is made
/// first if it is missing.
pub fn import(pki: &Path, config: &Config, observer: &dyn Observer) -> anyhow::Result<Summary> {
    let (state_dir, settings) = (&config.state_dir(), &config.master_key());
    let keys = MasterKeys::read(pki, settings, observer)?;
    ensure_apart(pki, state_dir)?;
    let mut ids = BTreeSet::new();
    for folder in Folder::ALL {
        ids.append(&mut source::ids_in(&pki.join(folder.salt_name()), observer)?);
    }
    if ids.is_empty() {
        observer.warn(format!(
            "{} holds no minion key files; keys in another keys.cache_driver are not imported",
            pki.display()
        ));
    }
    held_master_key(state_dir, &keys.master, settings)?;

    let state = Disk::create_state(state_dir, None)?;
    let store = config.key_location().store_of(state.into())?.rotating(false);
    if let Some(database) = store.database() {
        database.check_joinable(&store)?;
        check_master(database, &keys.master.key)?;
    }
    let disk = store.disk();
    // A daemon that is just starting would make a master key of its own.
    let _claim = disk.stat(MASTER.private)?.is_none().then(|| disk.claim()).transpose()?;
    let held = held_master_key(state_dir, &keys.master, settings)?;
    if held.is_some_and(|held| pub_key_text(&held.public) != pub_key_text(&keys.master.public)) {
        observer.warn(format!(
            "the state folder's {} is the same key in other text, and minions compare text; \
             remove it and import again",
            MASTER.public
        ));
    }
    let ledger = Ledger::load(&store)?;
    let (store, keys, summary) = (&store, &keys, Summary::default());
    let mut run = Import { store, keys, observer, ledger, is_marked: false, summary };
    let mut copy = || {
        run.copy_minion_keys(pki, &Vec::from_iter(ids.iter().cloned()))?;
        run.copy_stubs(&pki.join(AUTOSIGN_STUBS))?;
        run.copy_master_files(settings)?;
        run.finish()
    };
    copy().context("the import is unfinished; run it again")?;
    Ok(run.summary)
}

fn ensure_apart(pki: &Path, state_dir: &Path) -> anyhow::Result<()> {
    let pki = pki.canonicalize()?;
    let nearest = std::path::absolute(state_dir)?.ancestors().find_map(|up| up.canonicalize().ok());
    ensure!(
        nearest.is_none_or(|nearest| !nearest.starts_with(&pki)),
        "the state folder must be outside {}, which is left as it is",
        pki.display()
    );
    Ok(())
}

/// The state folder's master key. It is an error if it has, or is being given, another one.
fn held_master_key(
    state_dir: &Path,
    master: &SavedPair,
    settings: &MasterKeySettings,
) -> anyhow::Result<Option<SavedPair>> {
    let folder = state_dir.display();
    let held = SavedPair::in_folder(MASTER, state_dir, settings)
        .with_context(|| format!("cannot tell which master key {folder} holds"))?;
    ensure!(
        held.as_ref().is_none_or(|held| held.key == master.key),
        "the state folder {folder} holds another master key; import into a new --state-dir, \
         before its first `saltgate serve`"
    );
    let marker = files::optional(files::read(&state_dir.join(UNFINISHED_IMPORT), MAX_FILE_BYTES));
    let marker = marker.with_context(|| format!("cannot read {UNFINISHED_IMPORT} in {folder}"))?;
    ensure!(
        marker.is_none_or(|marker| PublicKey::from_pem(&marker.bytes).as_ref() == Ok(&master.key)),
        "the state folder {folder} holds an unfinished import with another master key; finish \
         that one, or use a new --state-dir"
    );
    Ok(held)
}

struct Import<'a> {
    store: &'a Store,
    keys: &'a MasterKeys,
    observer: &'a dyn Observer,
    ledger: Ledger,
    is_marked: bool,
    summary: Summary,
}

impl Import<'_> {
    /// Is called before each change. A run that changes nothing writes no marker either.
    fn mark_unfinished(&mut self) -> anyhow::Result<()> {
        if std::mem::replace(&mut self.is_marked, true) {
            return Ok(());
        }
        let (disk, master) = (self.store.disk(), &self.keys.master);
        if disk.stat(UNFINISHED_IMPORT)?.is_none() {
            disk.replace_file(UNFINISHED_IMPORT, &master.public)?;
        }
        if let Some(database) = self.store.database() {
            database.set_document(UNFINISHED_IMPORT, Some(&master.public))?;
            database.join(self.store, &master.key)?;
        }
        Ok(())
    }

    fn finish(&self) -> anyhow::Result<()> {
        let disk = self.store.disk();
        self.ledger.save(self.store)?;
        note_shared_master_key(self.store)?;
        if let Some(database) = self.store.database() {
            database.set_document(UNFINISHED_IMPORT, None)?;
        }
        if disk.stat(UNFINISHED_IMPORT)?.is_some() {
            // A run that was killed may have left keys that are visible and not yet synced.
            disk.sync_all()?;
            disk.remove(UNFINISHED_IMPORT)?;
            disk.sync(".")?;
        }
        Ok(())
    }

    fn copy_minion_keys(&mut self, pki: &Path, ids: &[MinionId]) -> anyhow::Result<()> {
        let user = Actor::this_user("saltgate import");
        for (number, group) in ids.chunks(GROUP).enumerate() {
            self.observer.progress(number * GROUP, ids.len());
            let mut changes = Vec::new();
            self.store.each(group, |store, id| {
                let actions = self.actions(store, id, source::wanted(pki, id, self.observer)?)?;
                changes.extend(actions.into_iter().map(|action| Change { id: id.clone(), action }));
                anyhow::Ok(())
            })?;
            if !changes.is_empty() {
                self.mark_unfinished()?;
            }
            let results = self.store.apply_by(&changes, |_| &user);
            for (Change { id, action }, result) in changes.iter().zip(results) {
                match result {
                    Err(ChangeError::Conflict) => self.summary.differing.push(id.clone()),
                    result => self.count(action, result?.map(|left| left.folder)),
                }
            }
        }
        Ok(())
    }

    fn count(&mut self, action: &Action, folder: Option<Folder>) {
        folder.iter().for_each(|it| *self.summary.added.entry(it.name()).or_default() += 1);
        self.summary.reserved += usize::from(action.text().and_then(Placeholder::of).is_some());
    }

    /// What the store lacks of `wanted`. A key that it holds, or once held, is left as the operator
    /// has decided.
    fn actions(
        &mut self,
        store: &Store,
        id: &MinionId,
        wanted: Wanted,
    ) -> anyhow::Result<Vec<Action>> {
        let mut actions = Vec::new();
        if let Some((state, text)) = wanted.own {
            let is_new = self.ledger.is_new(Role::Key, id, &text);
            let current = store.current(id)?;
            let held = match current.filter(|current| current.folder == state.into()) {
                Some(current) => match store.read(current.folder, id) {
                    Err(error) if error.is_odd_file() => None,
                    file => file?,
                },
                None => None,
            };
            match held {
                None if current.is_none() && is_new => actions.push(Action::Create(state, text)),
                Some((_, held)) if same_key(&held, &text) => self.summary.unchanged += 1,
                // The master's file has been fixed since the last import.
                Some((seen, held)) if Placeholder::of(&held) == Some(Placeholder::Import) => {
                    actions.push(Action::Replace(seen, state, text));
                }
                _ => self.summary.differing.push(id.clone()),
            }
        }
        if let Some(text) = wanted.denied
            && self.ledger.is_new(Role::DeniedRecord, id, &text)
            && store.seen(Folder::Denied, id)?.is_none()
        {
            actions.push(Action::Deny(text));
        }
        Ok(actions)
    }

    /// A stub keeps its age, so it runs out when it would have on the master.
    fn copy_stubs(&mut self, folder: &Path) -> anyhow::Result<()> {
        let disk = self.store.disk();
        for id in source::ids_in(folder, self.observer)? {
            let Some(stub) = files::optional(folder.join(id.as_str()).symlink_metadata())? else {
                continue;
            };
            let made = stub.modified()?;
            let stamp = made.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs();
            let path = [AUTOSIGN_STUBS, id.as_str()].join("/");
            if self.ledger.is_new(Role::AutosignStub, &id, &stamp.to_be_bytes())
                && self.store.current(&id)?.is_none_or(|key| key.folder == Folder::Pending)
            {
                self.mark_unfinished()?;
                disk.make_folder(AUTOSIGN_STUBS)?;
                disk.open_marker(&path)?.set_modified(made)?;
                self.summary.stubs += 1;
            }
        }
        Ok(())
    }

    fn copy_master_files(&mut self, settings: &MasterKeySettings) -> anyhow::Result<()> {
        let MasterKeys { master, signing, signature } = self.keys;
        if signing.is_some() || signature.is_some() {
            let held = SavedPair::in_folder(SIGNING, self.store.disk().path(), settings)?;
            if held.zip(signing.as_ref()).is_some_and(|(held, ours)| held.key != ours.key) {
                self.observer
                    .warn("the state folder has another signing key, which it keeps".into());
            } else {
                signing.iter().try_for_each(|pair| self.copy_pair(pair))?;
                signature.iter().try_for_each(|file| self.copy_file(SIGNATURE_FILE, file))?;
            }
        }
        self.copy_pair(master)
    }

    fn copy_pair(&mut self, pair: &SavedPair) -> anyhow::Result<()> {
        self.summary.locked.extend(pair.locked.then_some(pair.names));
        self.copy_file(pair.names.public, &pair.public)?;
        pair.private.iter().try_for_each(|pem| self.copy_file(pair.names.private, pem))
    }

    fn copy_file(&mut self, name: &'static str, bytes: &[u8]) -> anyhow::Result<()> {
        if self.store.disk().stat(name)?.is_none() {
            self.mark_unfinished()?;
            self.store.disk().add_file(name, bytes)?;
            self.summary.carried.push(name);
        }
        Ok(())
    }
}

fn same_key(one: &[u8], other: &[u8]) -> bool {
    one == other || PublicKey::from_pem(one).is_ok_and(|key| Ok(key) == PublicKey::from_pem(other))
}
