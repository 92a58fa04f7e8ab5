//! What is stored of a token, in a file or in a row.

use std::io;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::token::{
    Claim, Terms, TokenHash, TokenName, TokenOffer, TokenRefusal, signed_text, verifying_key,
};

/// Version 1 has no `ed25519`.
const VERSION: u32 = 2;
pub const MAX_RECORD_BYTES: usize = 16 * 1024;
pub const MAX_TOKENS: usize = 10_000;
/// For this long, a late minion is logged as having an expired token and not an unknown one.
pub const KEPT_AFTER_EXPIRY: Duration = Duration::from_secs(86_400);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    version: u32,
    sha256: String,
    ed25519: Option<String>,
    pub terms: Terms,
}

impl Record {
    pub fn new(token: &str, terms: Terms) -> anyhow::Result<Self> {
        let sha256 = hex::encode(TokenHash::of(token.as_bytes()).0);
        Ok(Self { version: VERSION, sha256, ed25519: Some(verifying_key(token)?), terms })
    }

    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let record = toml::from_slice::<Self>(bytes).ok();
        record.filter(|record| (1..=VERSION).contains(&record.version)).ok_or_else(|| {
            let problem = "it is damaged, or from a newer saltgate; revoke the token";
            io::Error::new(io::ErrorKind::InvalidData, problem)
        })
    }

    pub fn bytes(&self) -> anyhow::Result<Vec<u8>> {
        let text = toml::to_string(self)?;
        ensure!(text.len() <= MAX_RECORD_BYTES, "its pattern and ranges take over 16 KiB");
        Ok(text.into())
    }

    /// Whether the minion has the token.
    pub fn is_shown_by(&self, Claim { token, id, key, .. }: Claim<'_>) -> bool {
        match token {
            TokenOffer::Plain(hash) => {
                self.sha256.as_bytes().ct_eq(hex::encode(hash.0).as_bytes()).into()
            }
            TokenOffer::Signed(_, signature) => {
                let own = self.ed25519.as_ref().and_then(|own| hex::decode(own).ok());
                own.zip(key.audience().ok()).is_some_and(|(own, audience)| {
                    let text = signed_text("token", id, &audience);
                    UnparsedPublicKey::new(&ED25519, own).verify(text.as_bytes(), signature).is_ok()
                })
            }
        }
    }

    /// The terms of what is stored under a token's name.
    pub fn live_terms(stored: Option<Self>, name: TokenName) -> Result<Terms, TokenRefusal> {
        match stored {
            None => Err(TokenRefusal::Unknown),
            Some(Self { terms, .. }) if !terms.has_expired(SystemTime::now()) => Ok(terms),
            Some(_) => Err(TokenRefusal::Expired(name)),
        }
    }
}

pub fn ensure_room(live_tokens: usize) -> anyhow::Result<()> {
    ensure!(live_tokens < MAX_TOKENS, "there are {MAX_TOKENS} live tokens; revoke some");
    Ok(())
}
