//! One attempt to sign in: the master key that a minion has cached, the request, and the reply.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use saltgate_proto::crypto::{
    Backend, Hash, KeyString, MAX_KEY_FILE_BYTES, PrivateKey, PublicKey, ReadyKey, pub_key_text,
};
use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::request::NEWEST_VERSION;
use saltgate_proto::wire::value::{Map, Value};

use crate::failure::{Failure, Kind};

/// A minion's `minion_master.pub`.
pub struct MasterPub {
    /// Minions compare master keys as text.
    pub text: String,
    pub key: ReadyKey,
}

impl MasterPub {
    pub fn read(file: &Path) -> Result<Self> {
        let read = || {
            let mut pem = Vec::new();
            // One byte too many, so that an oversized file is refused as such.
            File::open(file)?.take(MAX_KEY_FILE_BYTES as u64 + 1).read_to_end(&mut pem)?;
            Self::parse(&pem)
        };
        read().with_context(|| format!("cannot use {}", file.display()))
    }

    pub fn parse(pem: &[u8]) -> Result<Self> {
        let key = PublicKey::from_pem(pem)?.ready(Backend::default())?;
        Ok(Self { text: pub_key_text(pem).context("the key is not PEM")?, key })
    }
}

/// What stays the same when a request is resent, and changes after a pause.
pub struct Attempt {
    pub nonce: String,
    /// Only with a cached master key.
    token: Option<Token>,
    pub hash: Hash,
}

struct Token {
    secret: KeyString,
    sealed: Vec<u8>,
}

impl Attempt {
    /// Not seeded: two runs with one seed must not offer a server anything that it could cache.
    pub fn new(master: Option<&MasterPub>, hash: Hash) -> Result<Self> {
        let token = master.map(|master| {
            let secret = KeyString::new(&rand::random());
            let sealed = master.key.encrypt(hash, secret.expose(), &mut rand::rng());
            sealed.map(|sealed| Token { secret, sealed })
        });
        let token = token.transpose().context("the master key is too small for a token")?;
        Ok(Self { nonce: format!("{:032x}", rand::random::<u128>()), token, hash })
    }

    pub fn envelope(&self, id: &str, public_pem: &str, dialect: Dialect) -> Vec<u8> {
        let mut packer = Packer::new(dialect);
        packer.map(3).text("enc").text("clear");
        packer.text("load").map(6 + usize::from(self.token.is_some()));
        packer.text("cmd").text("_auth").text("id").text(id).text("nonce").text(&self.nonce);
        packer.text("enc_algo").text(self.hash.encryption_name());
        packer.text("sig_algo").text(self.hash.signature_name());
        if let Some(token) = &self.token {
            packer.text("token").binary(&token.sealed);
        }
        packer.text("pub").text(public_pem);
        packer.text("version").uint(NEWEST_VERSION.into()).finish()
    }
}

/// A well-formed, signed reply that carries the right nonce. `verify` makes the checks with RSA.
pub struct Reply<'a> {
    load: &'a [u8],
    signature: &'a [u8],
    /// The keys, or why there are none.
    answer: Result<Keys<'a>, Failure>,
    attempt: &'a Attempt,
    cached: Option<&'a MasterPub>,
}

struct Keys<'a> {
    pub_key: &'a [u8],
    aes: &'a [u8],
    aes_signature: &'a [u8],
    session: &'a [u8],
    token: Option<&'a [u8]>,
}

impl<'a> Reply<'a> {
    /// Makes every check that needs no RSA.
    pub fn read(
        bytes: &'a [u8],
        attempt: &'a Attempt,
        cached: Option<&'a MasterPub>,
    ) -> Result<Self, Failure> {
        let (load, signature) = signed_parts(Value::parse(bytes)?)?;
        let fields = Value::parse(load)?.map()?.ok_or(Malformed("the load is not a map"))?;
        if fields.bytes("nonce") != Some(attempt.nonce.as_bytes()) {
            return Err(Kind::BadNonce.into());
        }
        let answer = match fields.get("ret") {
            Some(ret) if ret.boolean() == Some(false) => Err(Kind::Refused.into()),
            Some(ret) if ret.bytes() == Some(b"full") => Err(Kind::Declined.because("full")),
            Some(_) => Err(Kind::Pending.into()),
            None => Ok(Keys::read(&fields, attempt, cached)?),
        };
        Ok(Self { load, signature, answer, attempt, cached })
    }

    /// The master's public key, if the reply lets the minion in.
    pub fn accepted(&self) -> Result<&'a [u8], Failure> {
        self.answer.as_ref().map(|keys| keys.pub_key).map_err(Failure::clone)
    }

    /// The session key, still encrypted to the minion.
    pub fn session(&self) -> Option<&'a [u8]> {
        self.answer.as_ref().ok().map(|keys| keys.session)
    }

    /// Makes the remaining checks of a real minion, whose key is `own`.
    pub fn verify(&self, own: &PrivateKey) -> Result<(), Failure> {
        let hash = self.attempt.hash;
        let offered;
        let master = match self.cached {
            Some(cached) => cached,
            None => {
                // With no key cached and none offered, there is nothing to check a signature by.
                let parsed = MasterPub::parse(self.accepted()?);
                offered = parsed.map_err(|error| Kind::Malformed.because(error))?;
                &offered
            }
        };
        if !master.key.verifies(hash, self.load, self.signature) {
            return Err(Kind::BadSignature.into());
        }
        let keys = self.answer.as_ref().map_err(Failure::clone)?;
        // Together, so that they share vectors.
        let sealed = [keys.aes, keys.session].into_iter().chain(keys.token);
        let opened = own.decrypt_all(&Vec::from_iter(sealed.map(|each| (hash, each))));
        let mut opened = opened.into_iter().map(|each| each.ok().flatten());
        let [aes, session, token] = [(); 3].map(|()| opened.next().flatten());
        if let Some(sent) = &self.attempt.token
            && token.is_none_or(|returned| *returned != sent.secret.expose())
        {
            return Err(Kind::BadToken.into());
        }
        let aes = aes.ok_or(Kind::BadSecret)?;
        let digest = KeyString::signed_digest(&aes);
        if !master.key.verifies_x931(digest.as_bytes(), keys.aes_signature) {
            return Err(Kind::BadInnerSignature.into());
        }
        session.map(drop).ok_or(Kind::BadSecret.into())
    }
}

impl<'a> Keys<'a> {
    fn read(
        fields: &Map<'a>,
        attempt: &Attempt,
        cached: Option<&MasterPub>,
    ) -> Result<Self, Failure> {
        let missing = |name| Kind::Malformed.because(format_args!("it has no {name}"));
        let required = |name| fields.bytes(name).ok_or_else(|| missing(name));
        let port = fields.get("publish_port").and_then(Value::integer);
        port.ok_or_else(|| missing("publish_port"))?;
        let keys = Self {
            pub_key: required("pub_key")?,
            aes: required("aes")?,
            aes_signature: required("sig")?,
            session: fields.bytes("session").ok_or(Kind::NoSession)?,
            token: fields.bytes("token"),
        };
        let is_offered = |cached: &MasterPub| {
            cached.text.as_bytes() == keys.pub_key
                || pub_key_text(keys.pub_key).is_some_and(|text| text == cached.text)
        };
        if !cached.is_none_or(is_offered) {
            return Err(Kind::MasterKeyChanged.into());
        }
        if attempt.token.is_some() && keys.token.is_none() {
            return Err(Kind::BadToken.into());
        }
        Ok(keys)
    }
}

/// The packed load and its signature. An unsigned reply is a failure, with the server's words.
fn signed_parts(reply: Value<'_>) -> Result<(&[u8], &[u8]), Failure> {
    if let Some(text) = reply.bytes() {
        return Err(Kind::Declined.quoting(text));
    }
    let reply = reply.map()?.ok_or(Malformed("it is neither a map nor text"))?;
    if let Some(parts) = reply.bytes("load").zip(reply.bytes("sig")) {
        return Ok(parts);
    }
    let load = reply.get("load").map(Value::map).transpose()?.flatten();
    let complaint = load.and_then(|load| load.bytes("ret"));
    match complaint.or(reply.bytes("msg")).or(reply.bytes("error")) {
        Some(text) => Err(Kind::Declined.quoting(text)),
        None => Err(Malformed("it is not signed").into()),
    }
}
