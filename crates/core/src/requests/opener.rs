//! Opens requests for a program that answers them itself. Each is opened once, and only while fresh.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use saltgate_proto::crypto::{Hash, KeyString, PublicKey, Signing};
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::seal::ReplyTerms;
use saltgate_proto::wire::pack::Dialect;
use saltgate_proto::wire::reply::BAD_LOAD;
use saltgate_proto::wire::value::Map;
use saltgate_proto::wire::{Peer, sealed};
use sha2::{Digest, Sha256};

use super::authenticate::Session;
use super::senders::Senders;
use super::{Checked, Demands, Proven, authenticate};
use crate::limits::Offload;
use crate::sign_in::Auth;
use crate::store::SharedReplays;
use crate::telemetry::metrics::RequestMetrics;

/// The command whose reply is encrypted to the minion's own key.
const PILLAR: &str = "_pillar";
const PONG: &[u8] = b"\x81\xa3cmd\xa4ping";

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

#[derive(Clone, Copy)]
pub enum Unopened {
    Ping,
    Refused(Refusal),
}

impl Unopened {
    pub fn reply(self) -> Option<Vec<u8>> {
        match self {
            Self::Ping => Some(PONG.into()),
            // `bad load` makes the minion sign in again, which cannot fix the store.
            Self::Refused(Refusal::Unavailable) => None,
            Self::Refused(_) => Some(BAD_LOAD.into()),
        }
    }
}

pub struct Opener {
    auth: Arc<Auth>,
    senders: Senders,
    anywhere: Option<Box<dyn SharedReplays>>,
    metrics: RequestMetrics,
    checks: Offload,
}

impl Opener {
    /// For requests whose time is within `max_age` of this host's.
    pub fn new(auth: Arc<Auth>, max_age: Duration, metrics: RequestMetrics) -> Self {
        let max_age = seconds(max_age);
        let anywhere = auth.keys().shared_replays(max_age);
        Self { auth, senders: Senders::new(max_age), anywhere, metrics, checks: Offload::default() }
    }

    /// Checks an envelope that is no sign-in, and records what became of it.
    pub async fn open(&self, envelope: &[u8], peer: Peer) -> Result<Box<Opened>, Unopened> {
        self.auth.metrics().other_requests.inc();
        let opened = self.check(envelope, peer).await.map_err(|refusal| {
            self.metrics.count(refusal);
            self.auth.telemetry().refused(refusal, peer.address);
            Unopened::Refused(refusal)
        })?;
        opened.inspect(|_| _ = self.metrics.opened.inc()).ok_or(Unopened::Ping)
    }

    /// The same, but the caller's thread reads no file and does no RSA.
    pub async fn open_offloaded(
        self: Arc<Self>,
        envelope: Vec<u8>,
        peer: Peer,
    ) -> Result<Box<Opened>, Unopened> {
        let opener = Arc::clone(&self);
        self.checks.run(async move { opener.open(&envelope, peer).await }).await
    }

    /// Forgets requests that are too old to be replayed.
    pub fn sweep(&self) {
        self.senders.sweep(now());
    }

    /// `None` for a ping.
    async fn check(&self, envelope: &[u8], peer: Peer) -> Result<Option<Box<Opened>>, Refusal> {
        let demands = Demands { session_key_only: true, verified: Some(&self.senders) };
        let admit = |proven: Proven<'_>| self.admit(proven, envelope, peer);
        let (opened, mark) = match authenticate(&*self.auth, envelope, demands, admit).await? {
            Checked::Ping => return Ok(None),
            Checked::Proven(admitted) => admitted?,
            Checked::Unproven(_) => return Err(Refusal::WrongKey),
        };
        if let Some(anywhere) = &self.anywhere {
            let is_first = anywhere.is_first(&opened.id, mark).await;
            if !is_first.map_err(|error| self.auth.unavailable(error))? {
                return Err(Refusal::Replayed);
            }
            // That may have taken seconds.
            if self.auth.key_of_sender(&opened.id).await? != opened.key {
                return Err(Refusal::NotAccepted);
            }
        }
        Ok(Some(opened))
    }

    /// Remembers a request once all else has passed. Gives it with a hash that names it.
    fn admit(
        &self,
        Proven { id, load, session }: Proven<'_>,
        envelope: &[u8],
        peer: Peer,
    ) -> Result<(Box<Opened>, [u8; 32]), Refusal> {
        let (Some(id), Some(Session { minion_key: Some(key), key: session, proof, ciphertext })) =
            (id, session)
        else {
            return Err(Refusal::OldProtocol);
        };
        let terms = reply_terms(envelope, &load, peer.transport.dialect());
        let command = load.bytes("cmd").and_then(|command| str::from_utf8(command).ok());
        let stamp = load.get("ts").and_then(|stamp| i64::try_from(stamp.integer()?).ok());
        let (Some(command), Some(stamp), Some(terms)) = (command, stamp, terms) else {
            return Err(Refusal::Malformed);
        };
        let nonce = terms.nonce;
        // After `bad load`, a minion encrypts its pillar request anew but keeps the nonce.
        let tag = ciphertext.last_chunk::<32>().filter(|_| command == PILLAR);
        self.senders.admit(&id, proof, (nonce, tag), stamp, now())?;
        let mark = Sha256::new().chain_update(session.expose()).chain_update(nonce);
        let mark = mark.chain_update(tag.unwrap_or(&[0; 32])).finalize().into();
        let (command, load) = (command.into(), sealed::without_proofs(&load));
        Ok((Opened { id, command, load, key, session, terms }.into(), mark))
    }
}

pub fn reply_terms(envelope: &[u8], load: &Map<'_>, dialect: Dialect) -> Option<ReplyTerms> {
    let envelope = sealed::map(envelope)?;
    Some(ReplyTerms {
        nonce: sealed::nonce(load)?,
        encryption: Hash::named(envelope.bytes("enc_algo"), Hash::encryption_name)?,
        signing: Signing::named(envelope.bytes("sig_algo"))?,
        dialect,
    })
}

fn now() -> i64 {
    seconds(UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn seconds(time: Duration) -> i64 {
    time.as_secs().try_into().unwrap_or(i64::MAX)
}
