//! One attempt to sign in: the master key that a minion has cached, the request, and the reply.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use saltgate_proto::crypto::{
    Backend, Hash, KeyString, MAX_KEY_FILE_BYTES, PublicKey, ReadyKey, pub_key_text,
};
use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::request::NEWEST_VERSION;
use saltgate_proto::wire::value::{Map, Value};

use crate::failure::{Failure, Kind};
use crate::fleet::{Opened, Sealed};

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

    fn is(&self, offered: &[u8]) -> bool {
        self.text.as_bytes() == offered || pub_key_text(offered).is_some_and(|it| it == self.text)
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

/// A reply that lets the minion in, with the right nonce and signature.
pub struct Acceptance {
    master: Arc<MasterPub>,
    /// `aes`, `session` and any token, encrypted to the minion.
    ciphertexts: Vec<Vec<u8>>,
    aes_signature: Vec<u8>,
}

struct Keys<'a> {
    pub_key: &'a [u8],
    aes: &'a [u8],
    aes_signature: &'a [u8],
    session: &'a [u8],
    token: Option<&'a [u8]>,
}

impl Acceptance {
    /// Makes every check that needs no private key. A minion with no `cached` master key takes the
    /// one in the reply; `offered` keeps the first such key, so that it is parsed once.
    pub fn read(
        bytes: &[u8],
        attempt: &Attempt,
        cached: Option<&Arc<MasterPub>>,
        offered: &OnceLock<Arc<MasterPub>>,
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
            None => Ok(Keys::read(&fields, attempt, cached.map(AsRef::as_ref))?),
        };
        let master = match (cached, &answer) {
            (Some(cached), _) => Arc::clone(cached),
            // With no key cached and none offered, there is nothing to check a signature by.
            (None, Err(failure)) => return Err(failure.clone()),
            (None, Ok(keys)) => match offered.get().filter(|it| it.is(keys.pub_key)) {
                Some(known) => Arc::clone(known),
                None => {
                    MasterPub::parse(keys.pub_key).map_err(|it| Kind::Malformed.because(it))?.into()
                }
            },
        };
        if !master.key.verifies(attempt.hash, load, signature) {
            return Err(Kind::BadSignature.into());
        }
        let keys = answer?;
        offered.get_or_init(|| Arc::clone(&master));
        let ciphertexts = [keys.aes, keys.session].into_iter().chain(keys.token);
        let ciphertexts = ciphertexts.map(<[u8]>::to_vec).collect();
        Ok(Self { master, ciphertexts, aes_signature: keys.aes_signature.into() })
    }

    /// The session key, still encrypted to the minion.
    pub fn session(&self) -> Vec<u8> {
        self.ciphertexts[1].clone()
    }

    /// What a minion of the sample decrypts.
    pub fn sealed(&self, minion: u32, attempt: &Attempt) -> Sealed {
        Sealed { minion, hash: attempt.hash, ciphertexts: self.ciphertexts.clone() }
    }

    /// Makes the remaining checks of a real minion, on what it has decrypted.
    pub fn verify(&self, opened: Opened, attempt: &Attempt) -> Result<(), Failure> {
        let mut opened = opened.into_iter();
        let [aes, session, token] = [(); 3].map(|()| opened.next().flatten());
        if let Some(sent) = &attempt.token
            && token.is_none_or(|returned| returned != sent.secret.expose())
        {
            return Err(Kind::BadToken.into());
        }
        let digest = KeyString::signed_digest(&aes.ok_or(Kind::BadSecret)?);
        if !self.master.key.verifies_x931(digest.as_bytes(), &self.aes_signature) {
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
        if cached.is_some_and(|cached| !cached.is(keys.pub_key)) {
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
