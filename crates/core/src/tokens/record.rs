//! What is stored of a token, in a file or in a row.

use std::io;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::token::{Terms, TokenHash, TokenRefusal};

const VERSION: u32 = 1;
pub const MAX_RECORD_BYTES: usize = 16 * 1024;
pub const MAX_TOKENS: usize = 10_000;
/// For this long, a late minion is logged as having an expired token and not an unknown one.
pub const KEPT_AFTER_EXPIRY: Duration = Duration::from_secs(86_400);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    version: u32,
    sha256: String,
    pub terms: Terms,
}

impl Record {
    pub fn new(token: TokenHash, terms: Terms) -> Self {
        Self { version: VERSION, sha256: hex::encode(token.0), terms }
    }

    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let record = toml::from_slice::<Self>(bytes).ok();
        record.filter(|record| record.version == VERSION).ok_or_else(|| {
            let problem = "it is damaged, or from a newer saltgate; revoke the token";
            io::Error::new(io::ErrorKind::InvalidData, problem)
        })
    }

    pub fn bytes(&self) -> anyhow::Result<Vec<u8>> {
        let text = toml::to_string(self)?;
        ensure!(text.len() <= MAX_RECORD_BYTES, "its pattern and ranges take over 16 KiB");
        Ok(text.into())
    }

    /// The terms of `token`, given what is stored under its name.
    pub fn live_terms(stored: Option<Self>, token: TokenHash) -> Result<Terms, TokenRefusal> {
        let is_it = |record: &Self| {
            bool::from(record.sha256.as_bytes().ct_eq(hex::encode(token.0).as_bytes()))
        };
        match stored.filter(is_it) {
            None => Err(TokenRefusal::Unknown),
            Some(Self { terms, .. }) if !terms.has_expired(SystemTime::now()) => Ok(terms),
            Some(_) => Err(TokenRefusal::Expired(token.name())),
        }
    }
}

pub fn ensure_room(live_tokens: usize) -> anyhow::Result<()> {
    ensure!(live_tokens < MAX_TOKENS, "there are {MAX_TOKENS} live tokens; revoke some");
    Ok(())
}
