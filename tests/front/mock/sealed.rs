//! The requests that a minion makes after it has signed in.

use aws_lc_rs::cipher::{AES_192, PaddedBlockEncryptingKey, UnboundCipherKey};
use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmpv::Value;
use rsa::BoxedUint;
use rsa::traits::PublicKeyParts;

use super::SESSION;
use crate::support::{Key, pack};

pub fn new_key() -> String {
    BASE64_STANDARD.encode(rand::random::<[u8; 56]>())
}

/// A minion's `tok`: X9.31 on the word `salt`.
pub fn token(key: &Key) -> Vec<u8> {
    let block = [&[0x6b][..], &vec![0xbb; key.private.size() - 7], b"\xbasalt\xcc"].concat();
    let block = BoxedUint::from_be_slice_vartime(&block);
    let signed = rsa::hazmat::rsa_decrypt_and_check(&key.private, Some(&mut rand::rng()), &block);
    signed.unwrap().to_be_bytes().to_vec()
}

/// A clear-text command, unlike any other.
pub fn clear(command: &str) -> Vec<u8> {
    let load = map([("cmd", command.into()), ("n", rand::random::<u64>().into())]);
    pack(&map([("enc", "clear".into()), ("load", load), ("version", 3.into())]))
}

fn map(entries: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
    Value::Map(entries.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// What goes inside an encrypted request.
#[derive(Clone)]
pub struct Load {
    id: String,
    fields: Vec<(&'static str, Value)>,
}

impl Load {
    /// From `web1`, with the first shared key.
    pub fn new(command: &str) -> Self {
        Self::from("web1", command)
    }

    pub fn from(id: &str, command: &str) -> Self {
        let fields = vec![("cmd", command.into()), ("id", id.into())];
        Self { id: id.into(), fields }.signed_by(Key::nth(0))
    }

    pub fn job_return(jid: &str) -> Self {
        Self::new("_return").set("jid", jid)
    }

    pub fn set(self, name: &'static str, value: impl Into<Value>) -> Self {
        let mut load = self.without(name);
        load.fields.push((name, value.into()));
        load
    }

    pub fn without(mut self, name: &str) -> Self {
        self.fields.retain(|(field, _)| *field != name);
        self
    }

    pub fn signed_by(self, key: &Key) -> Self {
        self.set("tok", token(key))
    }

    /// An envelope with a new nonce, under the session key of an enrolled minion.
    pub fn sealed(&self) -> Vec<u8> {
        self.sealed_with(SESSION, 3)
    }

    pub fn sealed_with(&self, key: &str, version: u8) -> Vec<u8> {
        let nonce = ("nonce", format!("{:032x}", rand::random::<u128>()).into());
        let blob = encrypt(key.as_bytes(), &pack(&map(self.fields.iter().cloned().chain([nonce]))));
        // As from Salt, the ciphertext is a str that is not UTF-8. No encoder would make it again.
        let rest =
            [("enc", "aes".into()), ("version", version.into()), ("id", self.id.as_str().into())];
        let length = u32::try_from(blob.len()).unwrap().to_be_bytes();
        [&b"\x84\xa4load\xdb"[..], &length, &blob, &pack(&map(rest))[1..]].concat()
    }
}

/// As Salt encrypts under a key string.
pub fn encrypt(key: &[u8], load: &[u8]) -> Vec<u8> {
    let (key, mut text) = (BASE64_STANDARD.decode(key).unwrap(), [b"pickle::", load].concat());
    let cipher = UnboundCipherKey::new(&AES_192, &key[..24]).unwrap();
    let iv = PaddedBlockEncryptingKey::cbc_pkcs7(cipher).unwrap().encrypt(&mut text).unwrap();
    let mut blob = [<&[u8]>::try_from(&iv).unwrap(), &text].concat();
    blob.extend(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key[24..]), &blob).as_ref());
    blob
}
