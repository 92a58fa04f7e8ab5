//! The request of one attempt, and the master key that a minion has cached.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use saltgate_proto::crypto::{
    Backend, Hash, KeyString, MAX_KEY_FILE_BYTES, PublicKey, ReadyKey, pub_key_text,
};
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::request::NEWEST_VERSION;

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
    pub token: Option<Token>,
    pub hash: Hash,
}

pub struct Token {
    pub secret: KeyString,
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
