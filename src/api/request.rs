//! A request whose sender is proven, and its reply.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use saltgate_core::requests::Opened;
use saltgate_core::secrets::random_key;
use saltgate_proto::wire::sealed;
use saltgate_proto::wire::value::Value;

use super::{Error, ErrorKind, Gate, MinionId};

/// A request that came from the minion it names, lately, and for the first time.
///
/// Its key is accepted, and its session key, `tok`, both ids, nonce and age have been checked.
/// What that minion may ask for is the host's decision, and all else in the load is its claim.
pub struct Request {
    gate: Gate,
    id: MinionId,
    address: IpAddr,
    opened: Box<Opened>,
}

/// An encrypted reply, for the connection that its request came on.
pub struct Reply(Vec<u8>);

impl Request {
    /// The minion that sent it.
    pub fn id(&self) -> &MinionId {
        &self.id
    }

    /// Where it came from.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Its `cmd`, such as `_pillar`, `_return` or `_minion_event`. The minion chose the text.
    pub fn command(&self) -> &str {
        &self.opened.command
    }

    /// Its fields as a msgpack map, without `tok` and `nonce`.
    ///
    /// Salt packs binary data as a str, so use a decoder that lets a str be invalid UTF-8.
    pub fn load(&self) -> &[u8] {
        &self.opened.load
    }

    /// Encrypts `answer`, which is one msgpack value, for this request alone.
    ///
    /// The answer to `_pillar` must be a map. It is signed, and encrypted to the minion's own
    /// public key; every other answer is under its session key.
    ///
    /// Fails with [`ErrorKind::NotFound`] if the minion's key has been revoked meanwhile.
    pub async fn reply(self, answer: &[u8]) -> Result<Reply, Error> {
        let Self { gate, opened, .. } = self;
        if !opened.wants_pillar() {
            Value::parse(answer).map_err(|fault| Error::invalid(format!("the answer: {fault}")))?;
            still_accepted(&gate, &opened).await?;
            let reply = opened.terms.reply(&opened.session, answer);
            return reply.map(Reply).ok_or_else(|| Error::unavailable("cannot encrypt the reply"));
        }
        if !sealed::is_map(answer) {
            return Err(Error::invalid("pillar must be one msgpack map"));
        }
        let turn = Arc::clone(&gate.0.pillar_turns).acquire_owned().await;
        let pillar = answer.to_vec();
        let sealing = gate.blocking(move |auth| {
            let (_turn, once) = (turn, random_key().map_err(Error::unavailable)?);
            let master = auth.master_keys().pinned_by(&opened.id);
            Ok((opened.terms.pillar(&master.key, &opened.key, &once, &pillar), opened))
        });
        let (reply, opened) = sealing.await?;
        still_accepted(&gate, &opened).await?;
        reply.map(Reply).map_err(Error::unavailable)
    }

    pub(super) fn new(gate: Gate, opened: Box<Opened>, address: IpAddr) -> Self {
        Self { gate, id: MinionId(opened.id.clone()), address, opened }
    }
}

async fn still_accepted(gate: &Gate, opened: &Opened) -> Result<(), Error> {
    match gate.auth().accepted_key(&opened.id).await.map_err(Error::unavailable)? {
        Some(key) if key == opened.key => Ok(()),
        _ => Err(Error::new(ErrorKind::NotFound, format!("the key of {} is revoked", opened.id))),
    }
}

impl Reply {
    /// What to send, for a host that has sockets of its own.
    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

/// The load may hold secrets.
impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Request");
        shown.field("id", &self.id).field("command", &self.command()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} bytes)", self.0.len())
    }
}
