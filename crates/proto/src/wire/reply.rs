//! The shapes of a reply to a sign-in.

use super::pack::{Dialect, Packer};
use super::value::Value;

/// The packed str `bad load`: the one unsigned reply that every minion survives.
pub const BAD_LOAD: &[u8] = b"\xa8bad load";

/// The `ret` of a reply that carries no keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ret {
    /// The minion sleeps and asks again.
    Wait,
    /// The minion exits.
    Refuse,
    /// The master takes no more minions.
    Full,
    /// `enc_algo` is unknown. Never signed.
    BadEncAlgo,
    /// `sig_algo` is unknown. Never signed.
    BadSigAlgo,
}

/// The fields of an accepting reply.
#[derive(Debug)]
pub struct Acceptance<'a> {
    /// The master's public key, as PEM without a final newline.
    pub pub_key: &'a str,
    /// The signing key's signature over `pub_key`.
    pub pub_sig: Option<&'a str>,
    pub publish_port: u16,
    /// The request's token, encrypted to the minion.
    pub token: Option<&'a [u8]>,
    /// The publish key, encrypted to the minion.
    pub aes: &'a [u8],
    /// The session key, encrypted to the minion.
    pub session: &'a [u8],
    /// The master's X9.31 signature of the publish key.
    pub sig: &'a [u8],
}

impl Ret {
    /// The map that holds this `ret`, and the nonce if there is one.
    pub fn load(self, nonce: Option<&[u8]>) -> Vec<u8> {
        let mut load = Packer::new(Dialect::Raw);
        load.map(1 + usize::from(nonce.is_some())).text("ret");
        match self {
            Self::Wait => load.boolean(true),
            Self::Refuse => load.boolean(false),
            Self::Full => load.text("full"),
            Self::BadEncAlgo => load.text("bad enc algo"),
            Self::BadSigAlgo => load.text("bad sig algo"),
        };
        with_nonce(load, nonce)
    }

    /// The whole reply, unsigned.
    pub fn plain(self) -> Vec<u8> {
        let mut reply = Packer::new(Dialect::Raw);
        reply.map(2).text("enc").text("clear").text("load").raw(&self.load(None)).finish()
    }
}

impl Acceptance<'_> {
    /// The map that holds these fields, and the nonce if there is one.
    pub fn load(&self, dialect: Dialect, nonce: Option<&[u8]>) -> Vec<u8> {
        let optional = [self.pub_sig.is_some(), self.token.is_some(), nonce.is_some()];
        let mut load = Packer::new(dialect);
        load.map(6 + optional.into_iter().filter(|&present| present).count());
        load.text("enc").text("pub");
        load.text("pub_key").text(self.pub_key);
        load.text("publish_port").uint(self.publish_port.into());
        load.text("aes").binary(self.aes);
        load.text("session").binary(self.session);
        load.text("sig").binary(self.sig);
        if let Some(pub_sig) = self.pub_sig {
            load.text("pub_sig").text(pub_sig);
        }
        if let Some(token) = self.token {
            load.text("token").binary(token);
        }
        with_nonce(load, nonce)
    }
}

fn with_nonce(mut load: Packer, nonce: Option<&[u8]>) -> Vec<u8> {
    if let Some(nonce) = nonce {
        load.text("nonce").text(nonce);
    }
    load.finish()
}

/// The whole reply for a packed load and the master's signature over it.
pub fn signed(dialect: Dialect, load: &[u8], signature: &[u8]) -> Vec<u8> {
    let mut reply = Packer::new(dialect);
    reply.map(3).text("enc").text("clear");
    reply.text("load").binary(load).text("sig").binary(signature).finish()
}

/// What a reply to a sign-in tells the minion, whoever made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ReplyKind {
    Accepted,
    Pending,
    Refused,
    Full,
    Complaint,
}

impl ReplyKind {
    /// Reads a reply. Its signature is not checked.
    pub fn of(reply: &[u8]) -> Self {
        Self::read(reply).unwrap_or(Self::Complaint)
    }

    fn read(reply: &[u8]) -> Option<Self> {
        let outer = Value::parse(reply).ok()?;
        let load = outer.map().ok()??.get("load").unwrap_or(outer);
        let load = load.bytes().map_or(Ok(load), Value::parse).ok()?.map().ok()??;
        let Some(ret) = load.get("ret") else {
            return load.get("aes").or(load.get("pub_key")).map(|_| Self::Accepted);
        };
        match ret.boolean() {
            Some(true) => Some(Self::Pending),
            Some(false) => Some(Self::Refused),
            None => (ret.bytes()? == b"full").then_some(Self::Full),
        }
    }

    /// The name used in logs and events.
    pub fn name(self) -> &'static str {
        self.into()
    }
}
