//! Listing and changing minion keys.

use super::{Error, ErrorKind, Gate, MinionId};
use crate::crypto::{Fingerprint, Pem, PublicKey};
use crate::gate::Gate as Core;
use crate::store::{ChangeError, Folder, Plan, Refusal, Selection, Verb};
use crate::{id, text};

/// Where a key stands. An id has at most one key that is not denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyState {
    /// It signs in.
    Accepted,
    /// It waits to be accepted.
    Pending,
    /// It is refused, and so is any other key for the id.
    Rejected,
    /// It is the latest other key that was offered for the id. Anyone can put one there.
    Denied,
}

/// A minion's public key, as it was stored when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    id: MinionId,
    state: KeyState,
    pem: String,
    fingerprint: String,
}

impl Gate {
    /// The ids that have a key in `state`, in order.
    pub async fn list_keys(&self, state: KeyState) -> Result<Vec<MinionId>, Error> {
        let ids = self
            .blocking(move |core| core.store().list(state.folder()).map_err(Error::unavailable));
        Ok(ids.await?.into_iter().map(MinionId).collect())
    }

    /// The key that `id` has in `state`, if it has one.
    pub async fn key(&self, id: &MinionId, state: KeyState) -> Result<Option<Key>, Error> {
        let id = id.clone();
        self.blocking(move |core| {
            let file = core.store().read(state.folder(), &id.0).map_err(Error::unavailable)?;
            file.map(|(_, text)| Key::read(id, state, &text)).transpose()
        })
        .await
    }

    /// Accepts the very key that was read, or fails with [`ErrorKind::NotFound`] if another has
    /// taken its place. A denied key replaces the id's accepted or pending one.
    ///
    /// Like every change, it is on disk and in force when this returns.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let gate = saltgate::Gate::builder(folder.path()).build().await?;
    /// # let in_inventory = |_: &saltgate::MinionId, _: &str| true;
    /// use saltgate::KeyState;
    ///
    /// for id in gate.list_keys(KeyState::Pending).await? {
    ///     let key = gate.key(&id, KeyState::Pending).await?;
    ///     if let Some(key) = key.filter(|key| in_inventory(&id, key.fingerprint())) {
    ///         gate.accept_key(&key).await?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn accept_key(&self, key: &Key) -> Result<(), Error> {
        let (id, folder) = (key.id.clone(), key.state.folder());
        let fingerprint = key.fingerprint.parse().map_err(Error::invalid)?;
        let selection = Selection::literal(id.as_str()).with_fingerprint(Some(fingerprint));
        self.blocking(move |core| change(core, &id, Verb::Accept, &selection, &[folder])).await
    }

    /// Accepts a public key for an id that has none, before its minion first signs in.
    pub async fn add_key(&self, id: &MinionId, pem: &str) -> Result<(), Error> {
        let id = id::MinionId::offered(id.as_str().as_bytes()).map_err(Error::invalid)?;
        let key = PublicKey::from_pem(pem.as_bytes()).map_err(Error::invalid)?;
        self.core().rules().new_keys.check(&key).map_err(Error::invalid)?;
        let plan = Plan::add(&id, key.to_pem().map_err(Error::invalid)?.into());
        self.blocking(move |core| carry_out(core, &id, &plan)).await
    }

    /// Rejects the id's accepted or pending key. No key gets in under that id until it is deleted.
    pub async fn reject_key(&self, id: &MinionId) -> Result<(), Error> {
        self.change_all(id, Verb::Reject, &[Folder::Pending, Folder::Accepted]).await
    }

    /// Deletes the id's keys in every state. Its next sign-in is a new minion's.
    pub async fn delete_key(&self, id: &MinionId) -> Result<(), Error> {
        self.change_all(id, Verb::Delete, &Folder::ALL).await
    }

    async fn change_all(
        &self,
        id: &MinionId,
        verb: Verb,
        folders: &'static [Folder],
    ) -> Result<(), Error> {
        let (id, selection) = (id.clone(), Selection::literal(id.as_str()));
        self.blocking(move |core| change(core, &id, verb, &selection, folders)).await
    }
}

/// A key that is already as `verb` would leave it is no error.
fn change(
    core: &Core,
    id: &MinionId,
    verb: Verb,
    selection: &Selection,
    folders: &[Folder],
) -> Result<(), Error> {
    let store = core.store();
    let goal = match verb {
        Verb::Accept => Some(Folder::Accepted),
        Verb::Reject => Some(Folder::Rejected),
        Verb::Delete => None,
    };
    let there = goal.map(|goal| selection.ids(store, goal)).transpose();
    if there.map_err(Error::unavailable)?.is_some_and(|ids| !ids.is_empty()) {
        return Ok(());
    }
    let plan = Plan::new(store, verb, selection, folders).map_err(Error::unavailable)?;
    match plan.refused.first() {
        Some((_, Refusal::Invalid(cause))) => return Err(Error::invalid(cause)),
        Some((_, Refusal::WouldDisplace(folder) | Refusal::Outranked(folder))) => {
            let problem = format!("the {} key of {id} is in the way", folder.name());
            return Err(Error::new(ErrorKind::Conflict, problem));
        }
        None if plan.listed.is_empty() => {
            return Err(Error::new(ErrorKind::NotFound, format!("{id} has no such key")));
        }
        None => {}
    }
    carry_out(core, &id.0, &plan)
}

fn carry_out(core: &Core, id: &id::MinionId, plan: &Plan) -> Result<(), Error> {
    let mut outcome = Ok(());
    core.carry_out(plan, |_, result| outcome = outcome.clone().and(result));
    outcome.map_err(|error| match error {
        ChangeError::Conflict => {
            Error::new(ErrorKind::Conflict, format!("another key of {id} is in the way"))
        }
        error => Error::unavailable(error),
    })
}

impl Key {
    /// Whose key it is.
    pub fn id(&self) -> &MinionId {
        &self.id
    }

    /// Where it stood.
    pub fn state(&self) -> KeyState {
        self.state
    }

    /// The public key.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// What `saltgate key -f` prints for it: SHA-256 of its PEM lines, as hex pairs and colons.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    fn read(id: MinionId, state: KeyState, file: &[u8]) -> Result<Self, Error> {
        let pem = Pem::find(&text::decode(file)).map(|pem| pem.text() + "\n");
        let Some((pem, fingerprint)) = pem.zip(Fingerprint::of_file(file)) else {
            return Err(Error::unavailable(format!("the key file of {id} is damaged")));
        };
        Ok(Self { id, state, pem, fingerprint: fingerprint.to_string() })
    }
}

impl KeyState {
    fn folder(self) -> Folder {
        match self {
            Self::Accepted => Folder::Accepted,
            Self::Pending => Folder::Pending,
            Self::Rejected => Folder::Rejected,
            Self::Denied => Folder::Denied,
        }
    }

    pub(super) fn of(folder: Folder) -> Self {
        match folder {
            Folder::Accepted => Self::Accepted,
            Folder::Pending => Self::Pending,
            Folder::Rejected => Self::Rejected,
            Folder::Denied => Self::Denied,
        }
    }
}
