//! Listing and changing minion keys.

use saltgate_core::audit::Actor;
use saltgate_core::sign_in::KeyFault;
use saltgate_core::state::Folder;
use saltgate_core::store::Verb;
use saltgate_proto::crypto::{Fingerprint, Pem};
use saltgate_proto::text;

use super::{Error, ErrorKind, Gate, MinionId};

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
            .blocking(move |auth| auth.store().list(state.folder()).map_err(Error::unavailable));
        Ok(ids.await?.into_iter().map(MinionId).collect())
    }

    /// The key that `id` has in `state`, if it has one.
    pub async fn key(&self, id: &MinionId, state: KeyState) -> Result<Option<Key>, Error> {
        let id = id.clone();
        self.blocking(move |auth| {
            let file = auth.store().read(state.folder(), &id.0).map_err(Error::unavailable)?;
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
        self.change(&id, Verb::Accept, Some(fingerprint), vec![folder]).await
    }

    /// Accepts a public key for an id that has none, before its minion first signs in.
    pub async fn add_key(&self, id: &MinionId, pem: &str) -> Result<(), Error> {
        let (id, pem) = (id.0.clone(), pem.to_owned());
        self.blocking(move |auth| auth.add_key(host(), &id, &pem).map_err(explain)).await
    }

    /// Rejects the id's accepted or pending key. No key gets in under that id until it is deleted.
    pub async fn reject_key(&self, id: &MinionId) -> Result<(), Error> {
        self.change(id, Verb::Reject, None, vec![Folder::Pending, Folder::Accepted]).await
    }

    /// Deletes the id's keys in every state. Its next sign-in is a new minion's.
    pub async fn delete_key(&self, id: &MinionId) -> Result<(), Error> {
        self.change(id, Verb::Delete, None, Folder::ALL.into()).await
    }

    async fn change(
        &self,
        id: &MinionId,
        verb: Verb,
        fingerprint: Option<Fingerprint>,
        folders: Vec<Folder>,
    ) -> Result<(), Error> {
        let id = id.0.clone();
        self.blocking(move |auth| {
            auth.change_key(host(), verb, &id, fingerprint, &folders).map_err(explain)
        })
        .await
    }
}

fn host() -> Actor {
    Actor::this_user("library")
}

fn explain(fault: KeyFault) -> Error {
    let kind = match fault {
        KeyFault::Invalid(_) => ErrorKind::Invalid,
        KeyFault::NotFound(_) => ErrorKind::NotFound,
        KeyFault::Conflict(_) => ErrorKind::Conflict,
        KeyFault::Store(_) => ErrorKind::Unavailable,
    };
    Error::new(kind, fault)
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
