//! Merging a backup's minion keys into a store. Decisions made since the backup stay in force,
//! and damage is fixed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Context, bail};
use saltgate_core::audit::KeyEvent;
use saltgate_core::state::{Disk, Folder, Placeholder, StoreError};
use saltgate_core::store::{Action, Change, KeyVersion, PRECEDENCE, Selection, Store, Surveyed};
use saltgate_proto::crypto::{Fingerprint, PublicKey};
use saltgate_proto::id::MinionId;
use serde::Serialize;

use super::later_changes::{KeyEntry, LaterChanges};
use super::swap::Step;

/// How the store that is restored into is related to the one that was backed up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FleetMatch {
    /// It is that store, later. A key that is missing from it was revoked.
    Same,
    /// Nothing was decided in it yet.
    New,
    /// It has another master key and nothing in common, as after a start on an empty folder.
    Other,
}

/// The keys of a backup.
#[derive(Default)]
pub(super) struct SavedKeys {
    states: BTreeMap<MinionId, KeyEntry>,
    denied: Vec<MinionId>,
}

impl SavedKeys {
    pub(super) fn read(unpacked: &Store) -> anyhow::Result<Self> {
        let mut saved = Self::default();
        unpacked.survey(&mut |found| {
            match found {
                Surveyed::Flaw(flaw) => bail!("it holds damage: {flaw}"),
                Surveyed::Key(Folder::Denied, id, _) => saved.denied.push(id.clone()),
                Surveyed::Key(folder, id, text) => {
                    saved.states.insert(id.clone(), (folder, Fingerprint::of_file(text)));
                }
            }
            Ok(())
        })?;
        Ok(saved)
    }

    pub(super) fn count(&self, folder: Folder) -> usize {
        match folder {
            Folder::Denied => self.denied.len(),
            _ => self.states.values().filter(|(state, _)| *state == folder).count(),
        }
    }

    pub(super) fn accepts(&self, id: &MinionId, key: Fingerprint) -> bool {
        self.states.get(id) == Some(&(Folder::Accepted, Some(key)))
    }

    /// Whether `store` accepts any key that the backup does.
    pub(super) fn share_one_with(&self, store: &Store) -> bool {
        self.states.iter().any(|(id, &(folder, key))| {
            folder == Folder::Accepted && key.is_some() && store.fingerprint(folder, id) == key
        })
    }
}

/// A key of the backup that a restore does not bring back.
#[derive(Clone, Serialize)]
pub struct KeptOut {
    pub id: MinionId,
    /// Its state in the backup.
    pub state: &'static str,
    pub why: KeptOutReason,
    /// When that was done, if an audit log says.
    pub time: Option<String>,
}

/// What has happened to a key since the backup.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KeptOutReason {
    Deleted,
    Rejected,
    /// The id has another key now, or had one.
    Replaced,
    /// A folder has the name of its file, and saltgate removes no folder among keys.
    Blocked,
}

/// What a restore does to one id.
pub(super) struct KeyChange {
    pub id: MinionId,
    pub before: Option<KeyEntry>,
    /// Its key comes from the backup. If it has no key, a placeholder reserves the id.
    pub after: Option<KeyEntry>,
    /// The operator asked for it with `--bring-back`.
    pub is_asked: bool,
    /// The id's files, the one that counts first.
    files: Vec<KeyVersion>,
    /// Where the backup has the key.
    source: Option<Folder>,
}

/// What a restore does to the minion keys.
#[derive(Default)]
pub(super) struct KeyPlan {
    pub changes: Vec<KeyChange>,
    pub kept_out: Vec<KeptOut>,
    /// Keys that were accepted since, and that neither the store nor the backup has.
    pub lost: Vec<(MinionId, KeyEntry)>,
    /// The denied records, and the folders to fix.
    other_steps: Vec<Step>,
}

/// What a merge of the keys goes by.
pub(super) struct KeyMerge<'a> {
    pub store: &'a Store,
    pub fleet_match: FleetMatch,
    pub saved: &'a SavedKeys,
    pub later: &'a LaterChanges,
    pub bring_back: &'a [Selection],
}

impl KeyMerge<'_> {
    pub(super) fn plan(&self) -> anyhow::Result<KeyPlan> {
        let mut ids = BTreeSet::from_iter(self.saved.states.keys().cloned());
        ids.extend(self.later.decisions.keys().cloned());
        if self.fleet_match == FleetMatch::Other {
            ids.extend(self.store.list(Folder::Accepted)?);
        }
        let mut plan = KeyPlan::default();
        self.store.each(&Vec::from_iter(ids), |store, id| self.plan_id(store, id, &mut plan))?;
        if !self.store.is_shared() {
            plan.other_steps = self.other_steps()?;
        }
        Ok(plan)
    }

    fn plan_id(&self, store: &Store, id: &MinionId, plan: &mut KeyPlan) -> anyhow::Result<()> {
        let (files, before) = look_up(store, id)?;
        let (saved, decision) = (self.saved.states.get(id).copied(), self.later.decisions.get(id));
        let mut after = self.merged(id, saved, before)?;
        let logged = decision.and_then(|decision| decision.entry);

        let mut why = why_out(saved, after, logged);
        let takes_a_key = matches!(after, Some((Folder::Accepted, Some(_))));
        let asks = |ids: &Selection| if takes_a_key { ids.names(id) } else { ids.matches(id) };
        let mut is_asked = why.is_some() && self.bring_back.iter().any(asks);
        if is_asked {
            (after, why) = (saved, None);
        }
        if after != before && self.is_blocked(id, after) {
            (after, why, is_asked) = (before, Some(KeptOutReason::Blocked), false);
        }

        if let (Some((state, _)), Some(why)) = (saved, why) {
            let time = decision.map(|decision| decision.time.clone());
            plan.kept_out.push(KeptOut { id: id.clone(), state: state.name(), why, time });
        }
        if let Some(entry @ (Folder::Accepted, _)) = logged
            && after.is_none_or(|(folder, _)| folder == Folder::Pending)
            && !self.folder_is_intact(Folder::Accepted, id)?
        {
            plan.lost.push((id.clone(), entry));
        }
        if after != before {
            let has_key = |(_, key): &KeyEntry| after.is_some_and(|after| after.1 == *key);
            let source = saved.filter(has_key).map(|(folder, _)| folder);
            plan.changes.push(KeyChange { id: id.clone(), before, after, is_asked, files, source });
        }
        Ok(())
    }

    /// The id's state after a restore without `--bring-back`.
    fn merged(
        &self,
        id: &MinionId,
        saved: Option<KeyEntry>,
        now: Option<KeyEntry>,
    ) -> anyhow::Result<Option<KeyEntry>> {
        let decision = self.later.decisions.get(id);
        let saved_key = saved.and_then(|(_, key)| key);
        let expected = match decision {
            Some(decision) => decision.entry,
            None if self.later.deleted_while_pending.contains(id) => {
                saved.filter(|(folder, _)| *folder != Folder::Pending)
            }
            None => saved,
        };
        let rebuilt = match expected {
            _ if expected == saved => saved,
            Some((Folder::Rejected, key)) => {
                Some((Folder::Rejected, key.filter(|_| key == saved_key)))
            }
            // No log is signed, so a log alone gets no key accepted.
            Some((_, key)) if key.is_some() && key == saved_key => Some((Folder::Pending, key)),
            _ => None,
        };
        let is_ours = self.fleet_match != FleetMatch::Other;
        Ok(match now {
            Some((folder, None))
                if saved_key.is_some() && expected == Some((folder, saved_key)) =>
            {
                expected
            }
            Some((Folder::Rejected, _)) => now,
            // An earlier restore brought this key in, and did not have the log that is given now.
            Some((Folder::Accepted, _))
                if now == saved && decision.is_some_and(|it| it.is_news) =>
            {
                rebuilt
            }
            // The store is an older copy, with a key that came after the backup.
            Some((Folder::Accepted, Some(key)))
                if decision.is_some_and(|it| {
                    it.is_news && it.entry != now && it.revoked.contains(&key)
                }) =>
            {
                rebuilt
            }
            Some((Folder::Accepted, _)) if is_ours => now,
            Some((Folder::Accepted, _)) => rebuilt,
            // Anyone can make a key pending, so that is no decision.
            _ => match rebuilt {
                Some((folder, _)) if !self.folder_is_intact(folder, id)? => rebuilt,
                _ => now,
            },
        })
    }

    /// Whether the folder for the id's file has survived. If so, a missing file was removed on
    /// purpose. If not, it may have been lost.
    fn folder_is_intact(&self, folder: Folder, id: &MinionId) -> anyhow::Result<bool> {
        let disk = self.store.disk();
        let was_lost = self.later.lost_with.get(id) == Some(&folder);
        Ok(self.store.is_shared()
            || (self.fleet_match == FleetMatch::Same
                && !was_lost
                && is_folder(disk, &disk.layout().shard(id).folder(folder))?))
    }

    fn is_blocked(&self, id: &MinionId, entry: Option<KeyEntry>) -> bool {
        let disk = self.store.disk();
        let path = entry.map(|(folder, _)| disk.layout().shard(id).file(folder, id));
        let is_folder =
            |path: String| disk.short_path(&path).symlink_metadata().is_ok_and(|it| it.is_dir());
        !self.store.is_shared() && path.is_some_and(is_folder)
    }

    fn other_steps(&self) -> anyhow::Result<Vec<Step>> {
        let (disk, mut steps) = (self.store.disk(), Vec::new());
        for id in &self.saved.denied {
            let path = disk.layout().shard(id).file(Folder::Denied, id);
            if !self.folder_is_intact(Folder::Denied, id)?
                && !matches!(disk.stat(&path), Ok(Some(_)))
            {
                steps.push(Step::Bring(path));
            }
        }
        let mut folders = vec![disk.layout().root().to_owned()];
        for shard in disk.layout().shards() {
            folders.push(shard.path());
            folders.extend(Folder::ALL.map(|folder| shard.folder(folder)));
        }
        for path in folders {
            // A shard is made with its first key. A store that starts from a backup gets them all,
            // so that a later restore does not take a missing one for damage.
            let is_needed = self.fleet_match != FleetMatch::Same
                || !path.contains('/')
                || matches!(disk.stat(&path), Ok(Some(_)));
            if is_needed && !is_folder(disk, &path)? {
                steps.push(Step::MakeFolder(path));
            }
        }
        Ok(steps)
    }
}

/// Why the `saved` key counts as kept out, if it does.
fn why_out(
    saved: Option<KeyEntry>,
    after: Option<KeyEntry>,
    logged: Option<KeyEntry>,
) -> Option<KeptOutReason> {
    let (saved_in, key) = saved.filter(|(_, key)| key.is_some() && saved != after)?;
    let is_replaced = |entry| matches!(entry, Some((Folder::Accepted, other)) if other != key);
    match (saved_in, after.map(|(folder, _)| folder)) {
        (Folder::Accepted, Some(Folder::Rejected)) => Some(KeptOutReason::Rejected),
        (Folder::Accepted, _) if is_replaced(after) || is_replaced(logged) => {
            Some(KeptOutReason::Replaced)
        }
        (Folder::Accepted, _) | (Folder::Rejected, Some(Folder::Pending)) | (_, None) => {
            Some(KeptOutReason::Deleted)
        }
        _ => None,
    }
}

/// The id's files, and the state that they give it.
fn look_up(store: &Store, id: &MinionId) -> anyhow::Result<(Vec<KeyVersion>, Option<KeyEntry>)> {
    let mut files = Vec::new();
    for folder in PRECEDENCE {
        match store.seen(folder, id) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => {}
            seen => files.extend(seen?),
        }
    }
    let Some(&KeyVersion { folder, .. }) = files.first() else { return Ok((files, None)) };
    // A file that only another user can read may be a sound key.
    let is_damage =
        |error: &StoreError| !store.is_shared() && error.kind() != io::ErrorKind::PermissionDenied;
    let text = match store.read(folder, id) {
        Err(error) if is_damage(&error) => None,
        file => file?.map(|(_, text)| text),
    };
    let key = text.filter(|text| PublicKey::from_pem(text).is_ok());
    Ok((files, Some((folder, key.and_then(|text| Fingerprint::of_file(&text))))))
}

/// Lookups follow a link to a key folder, so this does too.
fn is_folder(disk: &Disk, path: &str) -> Result<bool, StoreError> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match disk.short_path(path).metadata() {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(false),
        entry => Ok(entry.map_err(|cause| disk.error(path, cause))?.is_dir()),
    }
}

impl KeyPlan {
    /// For keys in files.
    pub(super) fn steps(&self, disk: &Disk) -> Vec<Step> {
        let mut steps = self.other_steps.clone();
        for KeyChange { id, after, files, source, .. } in &self.changes {
            let path = |folder| disk.layout().shard(id).file(folder, id);
            steps.extend(files.iter().map(|file| Step::SetAside(path(file.folder))));
            steps.extend(after.map(|(folder, _)| match source {
                Some(source) => Step::BringAs(path(*source), path(folder)),
                None => Step::Write(path(folder), Placeholder::Repair.text().into()),
            }));
        }
        steps
    }

    /// Whether it does nothing that the operator has not seen in `reviewed`. Minions may have made
    /// their keys pending meanwhile.
    pub(super) fn is_within(&self, reviewed: &Self) -> bool {
        let effect = |change: &KeyChange| {
            (change.before.filter(|(folder, _)| *folder != Folder::Pending), change.after)
        };
        let shown = BTreeMap::from_iter(reviewed.changes.iter().map(|it| (&it.id, effect(it))));
        self.changes.iter().all(|change| shown.get(&change.id) == Some(&effect(change)))
    }
}

impl KeyChange {
    /// For keys in a database.
    pub(super) fn in_database(&self, unpacked: &Store) -> anyhow::Result<Change> {
        let text = match self.source {
            Some(from) => unpacked.read(from, &self.id)?.context("the backup's file is gone")?.1,
            None => Placeholder::Repair.text().into(),
        };
        let action = match (self.files.first(), self.after.and_then(|(folder, _)| folder.state())) {
            (Some(&seen), Some(state)) => Action::Replace(seen, state, text),
            (None, Some(state)) => Action::Create(state, text),
            (seen, None) => Action::Delete(*seen.context("there is no key to delete")?),
        };
        Ok(Change { id: self.id.clone(), action })
    }
}

/// The audit line of a change.
pub(super) fn event(id: &MinionId, old: Option<KeyEntry>, new: Option<KeyEntry>) -> KeyEvent {
    let [from, to] = [old, new].map(|entry| entry.map(|(folder, _)| folder));
    let fingerprint = new.or(old).and_then(|(_, fingerprint)| fingerprint);
    let replaced = old.and_then(|(_, old)| old).filter(|&old| Some(old) != fingerprint);
    KeyEvent { id: id.clone(), from, to, fingerprint, replaced }
}
