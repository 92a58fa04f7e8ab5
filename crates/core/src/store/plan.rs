//! An operator's accept, reject or delete: worked out before the prompt, carried out after it.
//!
//! A plan names the versions of the files that it saw, so a key swapped meanwhile is left alone.

use std::collections::{BTreeMap, BTreeSet};

use saltgate_proto::crypto::{Pem, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;

use super::{Action, Change, ChangeError, KeyVersion, PRECEDENCE, Selection, Store};
use crate::audit::Actor;
use crate::state::{Folder, Layout, StoreError};

/// How many changes share a sync.
const GROUP: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Accept,
    Reject,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SkipReason {
    Invalid(String),
    /// Someone else changed it while it was looked at.
    Changed,
    /// It is a denied key, and would take the place of the id's key in this folder.
    WouldDisplace(Folder),
    /// The id also has a file in this folder, which outranks it.
    Outranked(Folder),
}

/// One change, and the denied record that it makes pointless.
struct Step {
    change: Change,
    spent_record: Option<KeyVersion>,
}

/// What a command is about to do.
#[derive(Default)]
pub struct OperatorPlan {
    /// The keys to show at the prompt.
    pub listed: BTreeMap<Folder, BTreeSet<MinionId>>,
    /// Chosen keys that will not change.
    pub refused: Vec<(MinionId, SkipReason)>,
    steps: Vec<Step>,
    actor: Option<Actor>,
}

impl OperatorPlan {
    /// Looks at the keys that `selection` picks from `folders`. Changes nothing.
    pub fn new(
        store: &Store,
        verb: Verb,
        selection: &Selection,
        folders: &[Folder],
    ) -> Result<Self, StoreError> {
        let mut planner = Planner { store, selection, folders, plan: Self::default() };
        match verb {
            Verb::Accept => planner.each_id(Planner::accept)?,
            Verb::Reject => planner.each_id(Planner::reject)?,
            Verb::Delete => planner.delete()?,
        }
        Ok(planner.plan)
    }

    /// Gives an accepted key to an id that has no state.
    pub fn add(id: &MinionId, text: Vec<u8>) -> Self {
        let change = Change { id: id.clone(), action: Action::Create(KeyState::Accepted, text) };
        Self { steps: vec![Step { change, spent_record: None }], ..Self::default() }
    }

    /// The ids whose key, in the given folder, gives way to their denied one.
    pub fn replacements(&self) -> impl Iterator<Item = (&MinionId, Folder)> {
        self.steps.iter().filter_map(|Step { change, .. }| match &change.action {
            Action::Replace(old, ..) => Some((&change.id, old.folder)),
            _ => None,
        })
    }

    /// Whether a key that may know the publish key is deleted, rejected or replaced.
    pub fn revokes(&self) -> bool {
        self.steps.iter().any(|step| step.change.action.may_expose())
    }

    /// Names who is behind it, if that is not the program that the library is in.
    pub fn by(self, actor: Actor) -> Self {
        Self { actor: Some(actor), ..self }
    }

    /// Makes the changes. `report` hears of each once it is on disk, or has failed.
    pub fn carry_out(
        &self,
        store: &Store,
        mut report: impl FnMut(&Change, Result<(), ChangeError>),
    ) {
        let actor = self.actor.clone().unwrap_or_else(|| Actor::this_user("library"));
        let apply = |changes: &[Change]| store.apply_by(changes, |_| &actor);
        for group in self.steps.chunks(GROUP) {
            let changes: Vec<_> = group.iter().map(|step| step.change.clone()).collect();
            let mut spent = Vec::new();
            for (Step { change, spent_record }, result) in group.iter().zip(apply(&changes)) {
                if let (Ok(_), Some(record)) = (&result, spent_record) {
                    spent.push(Change { id: change.id.clone(), action: Action::Delete(*record) });
                }
                report(change, result.map(drop));
            }
            for (change, result) in spent.iter().zip(apply(&spent)) {
                // After a conflict the record is of a newer attempt, which is worth keeping.
                if let Err(error @ ChangeError::Store(_)) = result {
                    report(change, Err(error));
                }
            }
        }
    }
}

/// The files of one id that the selection has picked.
#[derive(Default)]
struct Chosen {
    own: Option<KeyVersion>,
    denied: Option<KeyVersion>,
}

struct Planner<'a> {
    store: &'a Store,
    selection: &'a Selection,
    folders: &'a [Folder],
    plan: OperatorPlan,
}

impl Planner<'_> {
    /// Accepted keys go before rejected ones, so a deletion never uncovers a key that signs in.
    fn delete(&mut self) -> Result<(), StoreError> {
        for folder in Folder::ALL.into_iter().filter(|folder| self.folders.contains(folder)) {
            let mut files = self.selection.files(self.store, folder)?;
            files.sort_by_cached_key(|(id, _)| id.as_str().to_lowercase());
            for (id, seen) in files {
                self.list(&id, seen);
                self.add(&id, Action::Delete(seen), None);
            }
        }
        Ok(())
    }

    /// Calls `decide` with each chosen id and its chosen files.
    fn each_id(
        &mut self,
        decide: impl Fn(&mut Self, &Store, &MinionId, Chosen) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let mut chosen = BTreeMap::<_, Chosen>::new();
        // Of an id in two states, the file that counts is met first.
        for folder in PRECEDENCE.into_iter().chain([Folder::Denied]).filter(|f| self.includes(*f)) {
            for (id, seen) in self.selection.files(self.store, folder)? {
                let Chosen { own, denied } =
                    chosen.entry((id.as_str().to_lowercase(), id)).or_default();
                if folder == Folder::Denied { denied } else { own }.get_or_insert(seen);
            }
        }
        let ids = Vec::from_iter(chosen.keys().map(|(_, id)| id.clone()));
        let mut files = chosen.into_values();
        self.store
            .each(&ids, |store, id| decide(self, store, id, files.next().unwrap_or_default()))?;
        // salt-key reports one folder after another.
        self.plan.steps.sort_by_key(|step| {
            let Action::Move(old, _) = step.change.action else { return usize::MAX };
            self.folders.iter().take_while(|folder| **folder != old.folder).count()
        });
        Ok(())
    }

    fn accept(&mut self, store: &Store, id: &MinionId, chosen: Chosen) -> Result<(), StoreError> {
        let (Chosen { own, denied }, current) = (chosen, store.current(id)?);
        if let Some(denied) = denied {
            // Anyone can put a key on an id's denied record, so a glob must not promote it.
            let in_the_way = current.filter(|current| {
                !self.selection.names(id)
                    || (current.folder == Folder::Rejected && !self.includes(Folder::Rejected))
            });
            if let Some(current) = in_the_way {
                self.refuse(id, SkipReason::WouldDisplace(current.folder));
            } else {
                self.list(id, denied);
                if let Some(text) = self.usable_key(store, id, denied)? {
                    self.add(id, put(current, KeyState::Accepted, text), Some(denied));
                }
                return Ok(());
            }
        }
        if let Some(own) = self.unless_outranked(id, own, current) {
            self.list(id, own);
            if self.usable_key(store, id, own)?.is_some() {
                self.add(id, Action::Move(own, KeyState::Accepted), None);
            }
        }
        Ok(())
    }

    fn reject(&mut self, store: &Store, id: &MinionId, chosen: Chosen) -> Result<(), StoreError> {
        let (Chosen { own, denied }, current) = (chosen, store.current(id)?);
        if let Some(own) = self.unless_outranked(id, own, current) {
            [own].into_iter().chain(denied).for_each(|seen| self.list(id, seen));
            self.add(id, Action::Move(own, KeyState::Rejected), denied);
            return Ok(());
        }
        let Some(denied) = denied else {
            return Ok(());
        };
        let (action, spent_record) = match current.map(|current| current.folder) {
            // A rejection covers every key of the id, so only the record is left to go.
            Some(Folder::Rejected) => (Action::Delete(denied), None),
            Some(folder) if !self.includes(folder) => {
                self.refuse(id, SkipReason::WouldDisplace(folder));
                return Ok(());
            }
            _ => {
                let text = match store.read(Folder::Denied, id) {
                    Err(error) if error.is_odd_file() => None,
                    file => file?.map(|(_, text)| text),
                };
                (put(current, KeyState::Rejected, text.unwrap_or_default()), Some(denied))
            }
        };
        self.list(id, denied);
        self.add(id, action, spent_record);
        Ok(())
    }

    fn unless_outranked(
        &mut self,
        id: &MinionId,
        own: Option<KeyVersion>,
        current: Option<KeyVersion>,
    ) -> Option<KeyVersion> {
        let own = own?;
        if let Some(current) = current.filter(|current| current.folder != own.folder) {
            self.refuse(id, SkipReason::Outranked(current.folder));
            return None;
        }
        Some(own)
    }

    /// The text of the file as it was chosen, if that is a key. If not, the plan says why.
    fn usable_key(
        &mut self,
        store: &Store,
        id: &MinionId,
        chosen: KeyVersion,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        let problem = match store.read(chosen.folder, id) {
            // Salt stores a minion's whole text, and may read another block than saltgate.
            Ok(Some((_, text)))
                if store.disk().layout() == Layout::Flat && Pem::has_several(&text) =>
            {
                "the file holds more than one key".into()
            }
            Ok(Some((seen, text))) if seen == chosen => match PublicKey::from_pem(&text) {
                Ok(_) => return Ok(Some(text)),
                Err(error) => error.to_string(),
            },
            Ok(_) => {
                self.refuse(id, SkipReason::Changed);
                return Ok(None);
            }
            Err(error) if error.is_odd_file() => error.to_string(),
            Err(error) => return Err(error),
        };
        self.refuse(id, SkipReason::Invalid(problem));
        Ok(None)
    }

    fn includes(&self, folder: Folder) -> bool {
        self.folders.contains(&folder)
    }

    fn list(&mut self, id: &MinionId, seen: KeyVersion) {
        self.plan.listed.entry(seen.folder).or_default().insert(id.clone());
    }

    fn refuse(&mut self, id: &MinionId, refusal: SkipReason) {
        self.plan.refused.push((id.clone(), refusal));
    }

    fn add(&mut self, id: &MinionId, action: Action, spent_record: Option<KeyVersion>) {
        self.plan.steps.push(Step { change: Change { id: id.clone(), action }, spent_record });
    }
}

/// Makes `text` the id's one key.
fn put(current: Option<KeyVersion>, state: KeyState, text: Vec<u8>) -> Action {
    match current {
        Some(current) => Action::Replace(current, state, text),
        None => Action::Create(state, text),
    }
}
