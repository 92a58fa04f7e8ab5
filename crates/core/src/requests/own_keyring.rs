//! Checking with keys that are saltgate's own. Whatever is in doubt is refused.

use futures_util::future::BoxFuture;
use saltgate_proto::crypto::{Backend, KeyString, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::sealed;

use super::Keyring;
use super::authenticate::check_token;
use crate::secrets::SecretError;
use crate::sign_in::Auth;

impl Keyring for Auth {
    fn sender<'a>(
        &'a self,
        id: &'a [u8],
    ) -> BoxFuture<'a, Result<(MinionId, Option<PublicKey>), Refusal>> {
        Box::pin(async {
            let id = MinionId::offered(id).map_err(|_| Refusal::Malformed)?;
            self.key_of_sender(&id).await.map(|key| (id, Some(key)))
        })
    }

    fn session_key(
        &self,
        id: &MinionId,
        key: Option<&PublicKey>,
    ) -> Result<Option<KeyString>, Refusal> {
        let credentials = key.map(|key| self.credentials_for(id, key.clone())).transpose();
        Ok(credentials.map_err(|error| self.unavailable(error))?.map(|it| it.session))
    }

    fn publish_key(&self) -> BoxFuture<'_, Result<Option<KeyString>, Refusal>> {
        Box::pin(async {
            let key = self.settled_publish_key().await.map_err(|error| self.unavailable(error))?;
            Ok(Some(key.secret.clone()))
        })
    }

    fn minimum_version(&self) -> u8 {
        self.policy().rules.minimum_version
    }

    fn backend(&self) -> Backend {
        self.master().key.backend()
    }
}

impl Auth {
    /// The minion whose greeting to a publish port this is.
    pub async fn greeted_by(&self, frame: &[u8]) -> Result<MinionId, Refusal> {
        let ciphertext = sealed::greeting(frame).ok_or(Refusal::Malformed)?;
        let plain = self.publish_key().await?.and_then(|key| key.open(ciphertext));
        let plain = plain.ok_or(Refusal::WrongKey)?;
        let load = sealed::map(&plain).ok_or(Refusal::Malformed)?;
        let (id, key) = self.sender(load.bytes("id").ok_or(Refusal::Malformed)?).await?;
        check_token(self, key.as_ref(), load.bytes("tok").unwrap_or_default()).map(|()| id)
    }

    pub fn check_token(&self, key: &PublicKey, token: &[u8]) -> Result<(), Refusal> {
        check_token(self, Some(key), token)
    }

    /// The accepted key of the id that a message names.
    pub async fn key_of_sender(&self, id: &MinionId) -> Result<PublicKey, Refusal> {
        let key = self.accepted_key(id).await.map_err(|error| self.unavailable(error))?;
        key.ok_or(Refusal::NotAccepted)
    }

    pub(super) fn unavailable(&self, error: impl Into<SecretError>) -> Refusal {
        self.telemetry().trouble("cannot check who sent a request", &error.into());
        Refusal::Unavailable
    }
}
