//! One join token: its text, its hash, and whom it admits. The text is never kept.

use std::fmt;
use std::net::IpAddr;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use rand::TryRng;
use rand::rngs::SysRng;
use saltgate_proto::crypto::{Fingerprint, KeyMark, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::glob::Glob;
use saltgate_proto::subnet::Subnet;
use saltgate_proto::wire::value::Map;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::os::clock::Time;

pub const TOKEN_GRAIN: &str = "saltgate_token";
/// The grain of a proof that is tied to the minion's key.
pub const PROOF_GRAIN: &str = "saltgate_proof";
/// Each use counts the ones before it.
pub const MAX_USES: u32 = 10_000;
/// Keeps YAML from reading a token as a number, and lets scanners for leaked secrets find one.
const PREFIX: &str = "sgt_";

/// SHA-256 of a token. A token is 256 random bits, so a slow hash would add nothing.
#[derive(Clone, Copy)]
pub struct TokenHash(pub(super) [u8; 32]);

/// What a minion sends of a token.
#[derive(Clone, Copy)]
pub enum TokenOffer {
    Plain(TokenHash),
    /// A signature over its id and key, by the Ed25519 key that the token is the seed of.
    Signed(TokenName, [u8; 64]),
}

/// The start of a token's hash, which names it in listings and logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenName([u8; 8]);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    /// In milliseconds since 1970.
    pub created: u64,
    /// The same.
    pub expires: u64,
    pub uses: u32,
    /// A glob that their ids must match.
    pub id: Option<String>,
    /// Where they must come from, unless this is empty.
    pub from: Vec<Subnet>,
    /// The one id that it admits, in place of any accepted key.
    pub replace: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub token: &'a TokenOffer,
    pub id: &'a MinionId,
    pub key: &'a PublicKey,
    /// The key as it was sent.
    pub text: &'a [u8],
    pub address: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenRefusal {
    #[error("its join token is unknown or revoked")]
    Unknown,
    #[error("join token {0} has expired")]
    Expired(TokenName),
    #[error("join token {0} is spent")]
    Spent(TokenName),
    #[error(
        "this minion's one use of join token {0} is spent; the token may still admit others, but \
         this minion needs a new token, or an operator"
    )]
    UsedBefore(TokenName),
    #[error("its key was revoked after join token {0} was made")]
    Revoked(TokenName),
    #[error("join token {0} is for other ids")]
    OtherId(TokenName),
    #[error("join token {0} is for other addresses")]
    OtherAddress(TokenName),
    #[error("join token {0} was not made to replace a key")]
    NotForReplacing(TokenName),
}

impl TokenHash {
    /// Makes a token, and gives its text too.
    pub(super) fn generate() -> anyhow::Result<(Zeroizing<String>, Self)> {
        let mut random = Zeroizing::new([0; 32]);
        SysRng.try_fill_bytes(&mut *random)?;
        let text = Zeroizing::new([PREFIX, &Zeroizing::new(hex::encode(&random[..]))].concat());
        let hash = Self::of(text.as_bytes());
        Ok((text, hash))
    }

    /// The hash of whatever was offered. A template may have left a newline on it.
    pub fn of(text: &[u8]) -> Self {
        Self(Sha256::digest(text.trim_ascii()).into())
    }

    pub fn name(self) -> TokenName {
        TokenName(std::array::from_fn(|at| self.0[at]))
    }
}

impl TokenOffer {
    pub fn among(grains: &Map<'_>) -> Option<Self> {
        let signed = grains.bytes(PROOF_GRAIN).and_then(|proof| Self::signed(proof.trim_ascii()));
        signed.or_else(|| grains.bytes(TOKEN_GRAIN).map(TokenHash::of).map(Self::Plain))
    }

    /// `token.NAME.SIGNATURE`, both in hex.
    pub fn signed(proof: &[u8]) -> Option<Self> {
        let (name, signature) = proof.strip_prefix(b"token.")?.split_at_checked(16)?;
        let signature = hex::FromHex::from_hex(signature.strip_prefix(b".")?).ok()?;
        Some(Self::Signed(TokenName::parse(name)?, signature))
    }

    pub fn name(&self) -> TokenName {
        match *self {
            Self::Plain(hash) => hash.name(),
            Self::Signed(name, _) => name,
        }
    }
}

/// The public key that checks a token's signatures. Like its hash, it lets nobody make one.
pub(super) fn verifying_key(token: &str) -> anyhow::Result<String> {
    let seed = Zeroizing::new(<[u8; 32]>::from(
        Sha256::new_with_prefix("saltgate token key\n").chain_update(token).finalize(),
    ));
    Ok(hex::encode(Ed25519KeyPair::from_seed_unchecked(&*seed)?.public_key()))
}

/// What a minion signs for a proof of this `kind`. The audience has a fixed size.
pub fn signed_text(kind: &str, id: &MinionId, audience: &str) -> String {
    format!("saltgate {kind}\n{}\n{audience}", id.as_str())
}

impl TokenName {
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| Self(bytes))
    }
}

impl fmt::Display for TokenName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Terms {
    pub fn made_at(&self) -> Time {
        Time::try_from(self.created).unwrap_or(Time::MAX).saturating_mul(1000)
    }

    pub fn has_expired(&self, now: SystemTime) -> bool {
        millis(now) >= self.expires
    }

    /// Checks all but the time and the uses. `displaces` says that another key is accepted.
    pub(super) fn cover(&self, claim: Claim<'_>, displaces: bool) -> Result<(), TokenRefusal> {
        let (name, id) = (claim.token.name(), claim.id.as_str());
        if self.id.as_ref().is_some_and(|pattern| !Glob::new(pattern).matches(id))
            || self.replace.as_ref().is_some_and(|only| only != id)
        {
            Err(TokenRefusal::OtherId(name))
        } else if !Subnet::allow(&self.from, claim.address) {
            Err(TokenRefusal::OtherAddress(name))
        } else if displaces && self.replace.is_none() {
            Err(TokenRefusal::NotForReplacing(name))
        } else {
            Ok(())
        }
    }
}

/// The names under which a key may be on record as revoked.
pub fn marks(key: &PublicKey, text: &[u8]) -> [KeyMark; 2] {
    [key.mark(), Fingerprint::of_file(text).map_or_else(|| key.mark(), Fingerprint::mark)]
}

/// Stands for this id with this key, however the key is spelled.
pub fn digest(id: &MinionId, key: &PublicKey) -> String {
    let hash = Sha256::new().chain_update(id.as_str()).chain_update([0]);
    let hash = hash.chain_update(key.exponent().to_be_bytes());
    hex::encode(hash.chain_update(key.modulus()).finalize())
}

/// A time on the scale of [`Terms::expires`].
pub fn millis(time: SystemTime) -> u64 {
    let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since_1970.as_millis().try_into().unwrap_or(u64::MAX)
}
