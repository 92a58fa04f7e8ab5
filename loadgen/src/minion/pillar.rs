//! A request for pillar, and the checks on its reply.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use saltgate_proto::crypto::{Hash, KeyString, PrivateKey};
use saltgate_proto::wire::Malformed;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::request::NEWEST_VERSION;
use saltgate_proto::wire::value::{Map, Value};

use super::attempt::MasterPub;
use super::grains;
use crate::failure::{Failure, Kind};

/// The envelope, or nothing if `session` does not decrypt to a key.
pub fn request(
    id: &str,
    own: &PrivateKey,
    session: &[u8],
    nonce: &str,
    hash: Hash,
    dialect: Dialect,
) -> Result<Option<Vec<u8>>> {
    let Some(session) = own.decrypt(hash, session).and_then(|text| KeyString::parse(&text)) else {
        return Ok(None);
    };
    let mut load = Packer::new(Dialect::Raw);
    load.map(11).text("id").text(id).text("grains").raw(&grains::packed(id));
    load.text("saltenv").nil().text("pillarenv").nil();
    load.text("pillar_override").map(0).text("extra_minion_data").map(0);
    load.text("ver").text("2").text("cmd").text("_pillar").text("nonce").text(nonce);
    load.text("ts").uint(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs());
    load.text("tok").binary(&own.sign_x931(b"salt")?);
    let sealed = session.seal(&load.finish()).context("cannot encrypt a request")?;

    let mut envelope = Packer::new(dialect);
    envelope.map(6).text("enc").text("aes").text("load").binary(&sealed);
    envelope.text("version").uint(NEWEST_VERSION.into()).text("id").text(id);
    envelope.text("enc_algo").text(hash.encryption_name());
    Ok(Some(envelope.text("sig_algo").text(hash.signature_name()).finish()))
}

/// A key that is encrypted to the minion, and the signed pillar under that key.
pub struct PillarReply<'a> {
    pub key: &'a [u8],
    sealed: &'a [u8],
}

impl<'a> PillarReply<'a> {
    /// Checks the shape, which is all that shows without RSA.
    pub fn read(bytes: &'a [u8]) -> Result<Self, Failure> {
        let reply = Value::parse(bytes)?;
        if let Some(text) = reply.bytes() {
            return Err(Kind::Declined.quoting(text));
        }
        let reply = reply.map()?.ok_or(Malformed("it is neither a map nor text"))?;
        match (reply.bytes("key").zip(reply.bytes("pillar")), reply.bytes("error")) {
            (Some((key, sealed)), _) => Ok(Self { key, sealed }),
            (None, Some(text)) => Err(Kind::Declined.quoting(text)),
            (None, None) => Err(Malformed("it has no key and pillar").into()),
        }
    }

    /// Makes the remaining checks of a real minion, which has decrypted the reply's `key`.
    pub fn verify(
        &self,
        key: Option<&[u8]>,
        master: &MasterPub,
        nonce: &str,
        hash: Hash,
    ) -> Result<(), Failure> {
        let key = key.and_then(KeyString::parse);
        let opened = key.and_then(|key| key.open(self.sealed)).ok_or(Kind::BadSecret)?;
        let signed = fields_of(&opened)?;
        let (data, signature) =
            signed.bytes("data").zip(signed.bytes("sig")).ok_or(Malformed("it is not signed"))?;
        if !master.key.verifies(hash, data, signature) {
            return Err(Kind::BadSignature.into());
        }
        let data = fields_of(data)?;
        if data.bytes("key") != Some(self.key) {
            return Err(Kind::BadSignature.because("it vouches for another key"));
        }
        if data.bytes("nonce") != Some(nonce.as_bytes()) {
            return Err(Kind::BadNonce.into());
        }
        data.get("pillar").map(drop).ok_or(Malformed("it has no pillar").into())
    }
}

fn fields_of(packed: &[u8]) -> Result<Map<'_>, Malformed> {
    Value::parse(packed)?.map()?.ok_or(Malformed("the signed part is not a map"))
}
