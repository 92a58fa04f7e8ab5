//! The outside of a request that is not a sign-in.

use super::Malformed;
use super::request::{NEWEST_VERSION, version};
use super::value::Value;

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
