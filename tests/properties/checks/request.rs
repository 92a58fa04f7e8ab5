//! Our request reader against the same rules, written on top of rmpv.

use rmpv::Value;
use saltgate_proto::wire::request::{MAX_NONCE_BYTES, MAX_SIGN_IN_BYTES, Other, Request};
use saltgate_proto::wire::value;

use super::msgpack::{entries, integer};

/// What some bytes are.
#[derive(Debug, PartialEq)]
pub enum Reading {
    Malformed,
    Other,
    SignIn(Fields),
}

/// A sign-in's fields.
#[derive(Debug, PartialEq)]
pub struct Fields {
    pub version: u8,
    pub id: Vec<u8>,
    pub public_key: Vec<u8>,
    pub nonce: Option<Vec<u8>>,
    pub enc_algo: Option<Vec<u8>>,
    pub sig_algo: Option<Vec<u8>>,
    pub token: Option<Vec<u8>>,
    /// The value of each grain, where that is text.
    pub grains: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

/// Both readers make the same of the bytes. Says whether that is a sign-in.
pub fn check(bytes: &[u8]) -> bool {
    let owned = |bytes: Option<&[u8]>| bytes.map(Vec::from);
    let ours = match Request::parse(bytes) {
        Err(_) => Reading::Malformed,
        Ok(Request::Other) => Reading::Other,
        Ok(Request::SignIn(request)) => Reading::SignIn(Fields {
            version: request.version,
            id: request.id.into(),
            public_key: request.public_key.into(),
            nonce: owned(request.nonce),
            enc_algo: owned(request.enc_algo),
            sig_algo: owned(request.sig_algo),
            token: owned(request.token),
            grains: (request.grains.iter().flat_map(value::Map::entries))
                .map(|(name, value)| (name.into(), owned(value.bytes())))
                .collect(),
        }),
    };
    if let Some(theirs) = second_opinion(bytes) {
        assert_eq!(ours, theirs);
    }
    if let (Reading::Other, Ok(envelope)) = (&ours, rmpv::decode::read_value(&mut { bytes })) {
        assert_eq!(Other::parse(bytes).ok(), read_other(&envelope));
    }
    matches!(ours, Reading::SignIn(_))
}

/// `None` where the bytes nest too deeply for rmpv.
pub fn second_opinion(bytes: &[u8]) -> Option<Reading> {
    // rmpv is more lenient about what one whole value is. The msgpack check compares that.
    if value::Value::parse(bytes).is_err() {
        return Some(Reading::Malformed);
    }
    let envelope = rmpv::decode::read_value(&mut { bytes }).ok()?;
    Some(read(&envelope, bytes.len()).unwrap_or(Reading::Malformed))
}

fn read_other(envelope: &Value) -> Option<Other<'_>> {
    let envelope = entries(envelope)?;
    let field = |name: &str| envelope.get(name.as_bytes()).copied();
    if field("enc")?.as_slice()? == b"clear" {
        return Some(Other::Clear(entries(field("load")?)?.get(&b"cmd"[..])?.as_slice()?));
    }
    let sealed = field("load")?.as_slice()?;
    Some(match field("version").map_or(Some(0), integer)? {
        3.. => Other::UnderSessionKey(field("id")?.as_slice()?, sealed),
        older => Other::UnderPublishKey(older.try_into().ok()?, sealed),
    })
}

fn read(envelope: &Value, size: usize) -> Option<Reading> {
    let envelope = entries(envelope)?;
    let (enc, load) = (envelope.get(&b"enc"[..])?.as_slice()?, *envelope.get(&b"load"[..])?);
    if enc == b"aes" && (!load.is_map() || entries(load).is_some()) {
        return Some(Reading::Other);
    }
    let load = entries(load).filter(|_| enc == b"clear")?;
    let field = |name: &str| load.get(name.as_bytes()).copied().unwrap_or(&Value::Nil);
    let text = |name| field(name).as_slice().map(Vec::from);
    let optional = |name| if field(name).is_nil() { Some(None) } else { text(name).map(Some) };
    if text("cmd")? != b"_auth" {
        return Some(Reading::Other);
    }
    let version = envelope.get(&b"version"[..]).map_or(Some(0), |version| integer(version))?;
    let nonce = match version {
        0 | 1 => None,
        _ => Some(text("nonce").filter(|nonce| nonce.len() <= MAX_NONCE_BYTES)?),
    };
    let grains = field("autosign_grains");
    let grains = if grains.is_map() { entries(grains)? } else { Default::default() };
    (size <= MAX_SIGN_IN_BYTES).then_some(Reading::SignIn(Fields {
        version: version.min(3).try_into().ok()?,
        id: text("id")?,
        public_key: text("pub")?,
        nonce,
        enc_algo: optional("enc_algo")?,
        sig_algo: optional("sig_algo")?,
        token: optional("token")?,
        grains: (grains.into_iter())
            .map(|(name, value)| (name.into(), value.as_slice().map(Vec::from)))
            .collect(),
    }))
}
