//! The one check of a request that is not a sign-in: which accepted minion sent it.
//!
//! Age and repeats are not judged here, since a relay has to let a minion's resend through.

use futures_util::future::BoxFuture;
use saltgate_proto::crypto::{Backend, KeyString, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::request::{MAX_SIGN_IN_BYTES, Other};
use saltgate_proto::wire::sealed::{self, TOKEN_TEXT};
use saltgate_proto::wire::value::Map;
use sha2::{Digest, Sha256};

use super::senders::{Proof, Senders};

pub trait Keyring: Send + Sync {
    /// The id, if it has an accepted key, and that key if it can be read.
    fn sender<'a>(
        &'a self,
        id: &'a [u8],
    ) -> BoxFuture<'a, Result<(MinionId, Option<PublicKey>), Refusal>>;

    fn session_key(
        &self,
        id: &MinionId,
        key: Option<&PublicKey>,
    ) -> Result<Option<KeyString>, Refusal>;

    fn publish_key(&self) -> BoxFuture<'_, Result<Option<KeyString>, Refusal>>;

    fn minimum_version(&self) -> u8;

    fn backend(&self) -> Backend;

    /// Sees each proven request, and may answer in the master's place.
    fn intercept(&self, _request: &Proven<'_>, _envelope: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// Whether minions get their keys from this node. If not, they may rightly use others.
    fn hands_out_keys(&self) -> bool {
        true
    }

    /// Whether the destination has the keys too, and checks each request itself. Only then does
    /// a request pass that cannot be checked here.
    fn is_checked_again(&self) -> bool {
        false
    }
}

/// What a caller asks for beyond the usual.
#[derive(Clone, Copy, Default)]
pub struct Demands<'a> {
    /// Refuse the publish key, under which any minion can speak for another.
    pub(super) session_key_only: bool,
    /// The senders whose `tok` need not be verified again.
    pub(super) verified: Option<&'a Senders>,
}

/// A request that is not refused.
pub enum Checked<T> {
    /// The one clear command that minions send besides `_auth`. `publish`, `wheel`, `runner` and
    /// the token commands are for local tools, which go straight to the master.
    Ping,
    /// What the caller made of a proven request.
    Proven(T),
    /// It cannot be checked here, though it may claim an id.
    Unproven(Option<MinionId>),
}

/// A request from an accepted minion.
pub struct Proven<'a> {
    /// Older minions fetch files without naming themselves.
    pub id: Option<MinionId>,
    pub load: Map<'a>,
    /// There unless it came under the publish key.
    pub(super) session: Option<Session<'a>>,
}

impl Proven<'_> {
    /// Under the publish key, any minion can speak for another.
    pub fn is_under_session_key(&self) -> bool {
        self.session.is_some()
    }
}

pub(super) struct Session<'a> {
    pub minion_key: Option<PublicKey>,
    pub key: KeyString,
    pub proof: Proof,
    pub ciphertext: &'a [u8],
}

/// Checks an envelope, and hands a proven request to `read`.
pub async fn authenticate<T>(
    keys: &dyn Keyring,
    envelope: &[u8],
    demands: Demands<'_>,
    read: impl FnOnce(Proven<'_>) -> T,
) -> Result<Checked<T>, Refusal> {
    let unproven = |id| match keys.is_checked_again() {
        true => Ok(Checked::Unproven(id)),
        false => Err(Refusal::WrongKey),
    };
    match Other::parse(envelope).map_err(|_| Refusal::Malformed)? {
        Other::Clear(b"ping") if envelope.len() <= MAX_SIGN_IN_BYTES => Ok(Checked::Ping),
        Other::Clear(_) => Err(Refusal::ClearText),
        Other::UnderSessionKey(id, ciphertext) => {
            let (id, minion_key) = keys.sender(id).await?;
            let Some(key) = keys.session_key(&id, minion_key.as_ref())? else {
                return unproven(Some(id));
            };
            let plain = match key.open(ciphertext) {
                Some(plain) => plain,
                None if keys.hands_out_keys() => return Err(Refusal::WrongKey),
                None => return unproven(Some(id)),
            };
            let load = sealed::map(&plain).ok_or(Refusal::Malformed)?;
            if load.bytes("id") != Some(id.as_str().as_bytes()) {
                return Err(Refusal::IdMismatch);
            }
            // A session key can outlive its id's key, so only the `tok` shows who holds that.
            let token = load.bytes("tok").ok_or(Refusal::WrongTok)?;
            let proof = Sha256::new().chain_update(key.expose()).chain_update(token);
            let proof = proof.finalize().into();
            if !demands.verified.is_some_and(|senders| senders.knows(&id, &proof)) {
                check_token(keys, minion_key.as_ref(), token)?;
            }
            let session = Some(Session { minion_key, key, proof, ciphertext });
            Ok(Checked::Proven(read(Proven { id: Some(id), load, session })))
        }
        Other::UnderPublishKey(version, _)
            if demands.session_key_only || version < keys.minimum_version() =>
        {
            Err(Refusal::OldProtocol)
        }
        Other::UnderPublishKey(_, ciphertext) => {
            let plain = match keys.publish_key().await?.and_then(|key| key.open(ciphertext)) {
                Some(plain) => plain,
                None if keys.hands_out_keys() => return Err(Refusal::WrongKey),
                None => return unproven(None),
            };
            let load = sealed::map(&plain).ok_or(Refusal::Malformed)?;
            // Older minions leave their id or their `tok` out of some requests.
            let id = load.get("id").filter(|id| id.bytes().is_some() || !keys.is_checked_again());
            let Some(id) = id else {
                return Ok(Checked::Proven(read(Proven { id: None, load, session: None })));
            };
            let (id, key) = keys.sender(id.bytes().ok_or(Refusal::Malformed)?).await?;
            if let Some(token) = load.get("tok").filter(|token| !token.is_nil()) {
                check_token(keys, key.as_ref(), token.bytes().ok_or(Refusal::WrongTok)?)?;
            }
            Ok(Checked::Proven(read(Proven { id: Some(id), load, session: None })))
        }
    }
}

pub(super) fn check_token(
    keys: &dyn Keyring,
    key: Option<&PublicKey>,
    token: &[u8],
) -> Result<(), Refusal> {
    let key = key.and_then(|key| key.ready(keys.backend()).ok());
    let passes =
        key.map_or_else(|| keys.is_checked_again(), |key| key.verifies_x931(TOKEN_TEXT, token));
    passes.then_some(()).ok_or(Refusal::WrongTok)
}
