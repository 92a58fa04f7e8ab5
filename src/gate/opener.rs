//! Decides which minion sent an encrypted request or a greeting. Whatever is in doubt is refused.

use std::time::{Duration, Instant, UNIX_EPOCH};

use sha2::{Digest, Sha256};

use super::Gate;
use super::custody::Credentials;
use crate::crypto::{Hash, KeyString, PublicKey, Signing};
use crate::dispatch::ReplyTerms;
use crate::id::MinionId;
use crate::refusal::Refusal;
use crate::secrets::SecretError;
#[cfg(feature = "postgres")]
use crate::senders::OpenedAnywhere;
use crate::senders::{Proof, Senders};
use crate::wire::other::Other;
use crate::wire::pack::Dialect;
use crate::wire::request::MAX_SIGN_IN_BYTES;
use crate::wire::sealed::{self, TOKEN_TEXT};
use crate::wire::value::Map;

/// The command whose reply is encrypted to the minion's own key.
const PILLAR: &str = "_pillar";

/// A request that may be answered.
pub enum Unsealed {
    /// The one clear command that minions send besides `_auth`.
    Ping,
    Request(Box<Opened>),
}

/// A request whose sender is proven.
pub struct Opened {
    pub id: MinionId,
    pub command: String,
    pub load: Vec<u8>,
    pub key: PublicKey,
    pub session: KeyString,
    pub terms: ReplyTerms,
}

impl Opened {
    pub fn wants_pillar(&self) -> bool {
        self.command == PILLAR
    }
}

/// Opens the requests to one gate.
pub struct Opener {
    senders: Senders,
    #[cfg(feature = "postgres")]
    anywhere: Option<OpenedAnywhere>,
}

impl Opener {
    #[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
    pub fn new(gate: &Gate, max_age: Duration) -> Self {
        let max_age = seconds(max_age);
        Self {
            senders: Senders::new(max_age),
            #[cfg(feature = "postgres")]
            anywhere: gate.store().database().map(|it| OpenedAnywhere::new(it.clone(), max_age)),
        }
    }

    /// Checks an envelope that is no sign-in. Nothing is remembered until all else has passed.
    pub async fn open(
        &self,
        gate: &Gate,
        bytes: &[u8],
        dialect: Dialect,
    ) -> Result<Unsealed, Refusal> {
        let (id, ciphertext) = match Other::parse(bytes).map_err(|_| Refusal::Malformed)? {
            Other::Clear(b"ping") if bytes.len() <= MAX_SIGN_IN_BYTES => return Ok(Unsealed::Ping),
            Other::Clear(_) => return Err(Refusal::ClearText),
            Other::UnderPublishKey(..) => return Err(Refusal::OldProtocol),
            Other::UnderSessionKey(id, ciphertext) => (id, ciphertext),
        };
        let (encryption, signing) = algorithms(bytes).ok_or(Refusal::Malformed)?;
        let (id, Credentials { key, session }, plain) =
            gate.decrypt_session(id, ciphertext).await?;
        let (load, token) = load_of(&id, &plain)?;
        // A session key belongs to one id and one public key, so a `tok` is verified once in it.
        let proof: Proof =
            Sha256::new().chain_update(session.expose()).chain_update(token).finalize().into();
        if !self.senders.knows(&id, &proof) {
            gate.check_token(&key, token)?;
        }

        let command = load.bytes("cmd").and_then(|command| str::from_utf8(command).ok());
        let stamp = load.get("ts").and_then(|stamp| i64::try_from(stamp.integer()?).ok());
        let (Some(command), Some(stamp), Some(nonce)) = (command, stamp, sealed::nonce(&load))
        else {
            return Err(Refusal::Malformed);
        };
        // After `bad load`, a minion encrypts its pillar request anew but keeps the nonce.
        let tag = ciphertext.last_chunk::<32>().filter(|_| command == PILLAR);
        self.senders.admit(&id, proof, (nonce, tag), stamp, now())?;
        #[cfg(feature = "postgres")]
        if let Some(anywhere) = &self.anywhere {
            let name = Sha256::new().chain_update(session.expose()).chain_update(nonce);
            let mark = name.chain_update(tag.unwrap_or(&[0; 32])).finalize().into();
            if !anywhere
                .is_first(&id, mark)
                .await
                .map_err(|error| gate.unavailable(&error.into()))?
            {
                return Err(Refusal::Replayed);
            }
            // That may have taken seconds.
            if gate.key_of_sender(&id).await? != key {
                return Err(Refusal::NotAccepted);
            }
        }

        let terms = ReplyTerms { nonce, encryption, signing, dialect };
        let (command, load) = (command.into(), sealed::without_proofs(&load));
        Ok(Unsealed::Request(Opened { id, command, load, key, session, terms }.into()))
    }

    /// Forgets requests that are too old to be replayed.
    pub fn sweep(&self) {
        self.senders.sweep(now());
    }
}

impl Gate {
    /// The minion whose greeting this is.
    pub async fn greeted_by(&self, frame: &[u8]) -> Result<MinionId, Refusal> {
        let ciphertext = sealed::greeting(frame).ok_or(Refusal::Malformed)?;
        let plain = self.decrypt_shared(ciphertext).await?;
        let load = sealed::map(&plain).ok_or(Refusal::Malformed)?;
        let id = load.bytes("id").and_then(|id| MinionId::offered(id).ok());
        let id = id.ok_or(Refusal::Malformed)?;
        let token = load.bytes("tok").unwrap_or_default();
        self.check_token(&self.key_of_sender(&id).await?, token).map(|()| id)
    }

    /// Decrypts with the session key of `id`, if that has an accepted key.
    pub async fn decrypt_session(
        &self,
        id: &[u8],
        ciphertext: &[u8],
    ) -> Result<(MinionId, Credentials, Vec<u8>), Refusal> {
        let id = MinionId::offered(id).map_err(|_| Refusal::Malformed)?;
        let credentials = self.credentials_for(&id, self.key_of_sender(&id).await?);
        let credentials = credentials.map_err(|error| self.unavailable(&error))?;
        let plain = credentials.session.open(ciphertext).ok_or(Refusal::WrongKey)?;
        Ok((id, credentials, plain))
    }

    /// Decrypts with the publish key, which every minion has.
    pub async fn decrypt_shared(&self, ciphertext: &[u8]) -> Result<Vec<u8>, Refusal> {
        let (asked, rotation) = (Instant::now(), self.policy().rules.rotation);
        self.replier.keys.settled().await.map_err(|error| self.unavailable(&error.into()))?;
        let publish_key = self.replier.secrets.publish_key(&self.master().key, rotation, asked);
        let publish_key = publish_key.map_err(|error| self.unavailable(&error))?;
        publish_key.secret.open(ciphertext).ok_or(Refusal::WrongKey)
    }

    /// The accepted key of the id that a message names.
    pub async fn key_of_sender(&self, id: &MinionId) -> Result<PublicKey, Refusal> {
        self.accepted_key(id)
            .await
            .map_err(|error| self.unavailable(&error))?
            .ok_or(Refusal::NotAccepted)
    }

    /// Checks that `token` is the `tok` of `key`.
    pub fn check_token(&self, key: &PublicKey, token: &[u8]) -> Result<(), Refusal> {
        let key = key.ready(self.master().key.backend());
        let is_its_own = key.is_ok_and(|key| key.verifies_x931(TOKEN_TEXT, token));
        is_its_own.then_some(()).ok_or(Refusal::WrongTok)
    }

    fn unavailable(&self, error: &SecretError) -> Refusal {
        self.journal.trouble("cannot check who sent a request", error);
        Refusal::Unavailable
    }
}

/// The load in `plain` and its `tok`, if it names the id whose session key opened it.
pub fn load_of<'a>(id: &MinionId, plain: &'a [u8]) -> Result<(Map<'a>, &'a [u8]), Refusal> {
    let load = sealed::map(plain).ok_or(Refusal::Malformed)?;
    if load.bytes("id") != Some(id.as_str().as_bytes()) {
        return Err(Refusal::IdMismatch);
    }
    let token = load.bytes("tok").ok_or(Refusal::WrongTok)?;
    Ok((load, token))
}

fn algorithms(envelope: &[u8]) -> Option<(Hash, Signing)> {
    let envelope = sealed::map(envelope)?;
    let encryption = Hash::named(envelope.bytes("enc_algo"), Hash::encryption_name);
    encryption.zip(Signing::named(envelope.bytes("sig_algo")))
}

fn now() -> i64 {
    seconds(UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn seconds(time: Duration) -> i64 {
    time.as_secs().try_into().unwrap_or(i64::MAX)
}
