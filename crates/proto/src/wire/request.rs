//! Tells a sign-in from other requests, and reads the fields of both.

use super::Malformed;
use super::scan::{MAX_ENVELOPE_VALUES, Scanner};
use super::value::{Map, Value};

/// The largest sign-in. A real one is under 3 KB, plus its autosign grains.
pub const MAX_SIGN_IN_BYTES: usize = 64 * 1024;
/// The longest nonce. It is chosen input to a SHA-1 signature, so it gets no room for a
/// collision block; minions send 32 characters.
pub const MAX_NONCE_BYTES: usize = 64;
/// The first protocol version whose replies are signed.
const FIRST_SIGNED_VERSION: u8 = 2;
/// The newest protocol version. Anything higher is treated like it, as Salt does.
pub const NEWEST_VERSION: u8 = 3;

#[derive(Debug)]
pub enum Request<'a> {
    /// `_auth`.
    SignIn(SignIn<'a>),
    /// Anything that takes a master to answer.
    Other,
}

/// A sign-in's fields, with their types checked and nothing more.
#[derive(Debug)]
pub struct SignIn<'a> {
    /// The protocol version, from 0 to [`NEWEST_VERSION`].
    pub version: u8,
    pub id: &'a [u8],
    /// The offered public key, as PEM.
    pub public_key: &'a [u8],
    /// Present exactly when the version calls for signed replies.
    pub nonce: Option<&'a [u8]>,
    /// The name of the encryption scheme.
    pub enc_algo: Option<&'a [u8]>,
    /// The name of the signature scheme.
    pub sig_algo: Option<&'a [u8]>,
    /// A challenge, encrypted to the master key that the minion knows.
    pub token: Option<&'a [u8]>,
    /// The grains offered for autosigning.
    pub grains: Option<Map<'a>>,
}

impl<'a> Request<'a> {
    /// Reads one envelope.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        if bytes.len() as u64 > MAX_ENVELOPE_VALUES {
            Scanner::for_envelope().scan(bytes, bytes.len())?;
        }
        let envelope = Value::parse(bytes)?.map()?.ok_or(Malformed("the request is not a map"))?;
        let (Some(enc), Some(load)) = (envelope.bytes("enc"), envelope.get("load")) else {
            return Err(Malformed("the request lacks enc or load"));
        };
        let load = match (enc, load.map()?) {
            (b"clear", Some(load)) => load,
            (b"clear", None) => return Err(Malformed("a clear load is not a map")),
            (b"aes", _) => return Ok(Self::Other),
            _ => return Err(Malformed("enc is neither clear nor aes")),
        };
        if load.bytes("cmd").ok_or(Malformed("the load lacks cmd"))? != b"_auth" {
            return Ok(Self::Other);
        }
        if bytes.len() > MAX_SIGN_IN_BYTES {
            return Err(Malformed("the sign-in is larger than 64 KiB"));
        }
        SignIn::read(version(&envelope)?, &load).map(Self::SignIn)
    }
}

impl<'a> SignIn<'a> {
    fn read(version: u8, load: &Map<'a>) -> Result<Self, Malformed> {
        let present = |key| load.get(key).filter(|value| !value.is_nil());
        let optional = |key, fault| {
            present(key).map(|value| value.bytes().ok_or(Malformed(fault))).transpose()
        };
        let nonce = (version >= FIRST_SIGNED_VERSION).then(|| {
            let nonce = load.bytes("nonce").filter(|nonce| nonce.len() <= MAX_NONCE_BYTES);
            nonce.ok_or(Malformed("the nonce is missing or longer than 64 bytes"))
        });
        Ok(Self {
            version,
            id: load.bytes("id").ok_or(Malformed("the id is missing or not text"))?,
            public_key: load.bytes("pub").ok_or(Malformed("pub is missing or not text"))?,
            nonce: nonce.transpose()?,
            enc_algo: optional("enc_algo", "enc_algo is not text")?,
            sig_algo: optional("sig_algo", "sig_algo is not text")?,
            token: optional("token", "the token is not bytes")?,
            grains: present("autosign_grains").map(Value::map).transpose()?.flatten(),
        })
    }
}

fn version(envelope: &Map<'_>) -> Result<u8, Malformed> {
    let Some(value) = envelope.get("version") else {
        return Ok(0);
    };
    value
        .integer()
        .and_then(|version| u8::try_from(version.min(NEWEST_VERSION.into())).ok())
        .ok_or(Malformed("the version is not a whole number from 0 up"))
}

/// A request that takes a master to answer.
#[derive(Debug, PartialEq, Eq)]
pub enum Other<'a> {
    /// A command in clear text.
    Clear(&'a [u8]),
    /// Encrypted under the session key of this id.
    UnderSessionKey(&'a [u8], &'a [u8]),
    /// Encrypted under the publish key, by a minion of this older protocol version.
    UnderPublishKey(u8, &'a [u8]),
}

impl<'a> Other<'a> {
    /// Reads an envelope that `Request::parse` found to be no sign-in.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        const ODD: Malformed = Malformed("the request is neither a clear command nor encrypted");
        let envelope = Value::parse(bytes)?.map()?.ok_or(ODD)?;
        let load = envelope.get("load").ok_or(ODD)?;
        if envelope.bytes("enc") == Some(b"clear") {
            return load.map()?.and_then(|load| load.bytes("cmd")).map(Self::Clear).ok_or(ODD);
        }
        // A load that is not encrypted would be believed for the sake of saltgate's certificate.
        let sealed = load.bytes().ok_or(ODD)?;
        Ok(match version(&envelope)? {
            NEWEST_VERSION => Self::UnderSessionKey(envelope.bytes("id").ok_or(ODD)?, sealed),
            older => Self::UnderPublishKey(older, sealed),
        })
    }
}
