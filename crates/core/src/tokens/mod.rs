//! Making, listing, revoking and checking join tokens, wherever they are kept.

mod folder;
pub mod record;
mod token;

use std::sync::Arc;
use std::time::SystemTime;

use saltgate_proto::crypto::KeyMark;
use saltgate_proto::id::MinionId;
use zeroize::Zeroizing;

pub use folder::{RECORD as TOKEN_RECORD, TakenUse, TokenFolder, Use};
use record::Record;
pub use token::{
    Claim, MAX_USES, PROOF_GRAIN, TOKEN_GRAIN, Terms, TokenHash, TokenName, TokenOffer,
    TokenRefusal, digest, marks, millis, signed_text,
};

use crate::audit::{Actor, Audit, AuditEvent};
use crate::os::clock::Time;
use crate::state::{Lookup, StoreError};

/// Where tokens are kept. Each change comes with its line for the audit log.
pub trait TokenStore: Send + Sync {
    /// Stores a new token durably. Tokens that expired long ago are removed.
    fn add(
        &self,
        name: TokenName,
        record: &Record,
        by: &Actor,
        line: AuditEvent,
    ) -> anyhow::Result<()>;

    /// Every token, in the order of their names.
    fn list(&self) -> Result<Vec<ListedToken>, StoreError>;

    /// Removes a token durably, and says whether there was one.
    fn revoke(&self, name: TokenName, by: &Actor, line: AuditEvent) -> Result<bool, StoreError>;

    /// What is stored under the ticket's name, and what speaks against it for this minion.
    fn look_up<'a>(
        &'a self,
        ticket: &'a Ticket,
    ) -> Lookup<'a, (Option<Record>, Option<TokenRefusal>)>;

    /// Takes a use for a key that is about to be accepted.
    fn take(&self, ticket: Ticket, by: Actor) -> Lookup<'_, Taken>;

    /// Spends the use of a minion whose key is accepted, if a crash has left that undone.
    fn catch_up<'a>(&'a self, _: Claim<'a>) -> Lookup<'a, ()> {
        Box::pin(async { Ok(()) })
    }
}

pub struct Tokens(pub Box<dyn TokenStore>);

pub struct ListedToken {
    pub name: TokenName,
    /// Its terms and how many uses are taken, unless it is damaged.
    pub facts: Result<(Terms, u32), StoreError>,
}

/// A token that would admit a minion, if no other takes its last use first.
pub struct Ticket {
    pub name: TokenName,
    pub id: MinionId,
    pub digest: String,
    pub marks: [KeyMark; 2],
    /// Whether the token was made with `--replace`.
    pub is_for_replacing: bool,
}

pub enum Taken {
    /// The use is on disk, and is to be spent once the key is accepted.
    Bound(TakenUse),
    /// The transaction that accepts the key takes and spends the use, or is a conflict.
    WithKey,
    /// The token no longer admits this minion.
    Lost,
}

impl Tokens {
    /// The tokens in the state folder of `audit`. Nothing is written until one is made.
    pub fn in_folder(audit: Arc<Audit>) -> Self {
        Self(Box::new(TokenFolder::new(audit)))
    }

    /// Makes a token durably, and gives its text. Tokens that expired long ago are removed.
    pub fn create(
        &self,
        terms: &Terms,
        by: &Actor,
    ) -> anyhow::Result<(TokenName, Zeroizing<String>)> {
        let (text, hash) = TokenHash::generate()?;
        let (name, record) = (hash.name(), Record::new(&text, terms.clone())?);
        let line = event("create", name, serde_json::to_string(terms).ok());
        self.0.add(name, &record, by, line)?;
        Ok((name, text))
    }

    pub fn list(&self) -> Result<Vec<ListedToken>, StoreError> {
        self.0.list()
    }

    /// When the oldest token that has not expired was made. A damaged one may be of any age.
    pub fn oldest(&self) -> Result<Option<Time>, StoreError> {
        let made = |listed: ListedToken| match listed.facts {
            Ok((terms, _)) => (!terms.has_expired(SystemTime::now())).then(|| terms.made_at()),
            Err(_) => Some(0),
        };
        Ok(self.list()?.into_iter().filter_map(made).min())
    }

    pub fn revoke(&self, name: TokenName, by: &Actor) -> Result<bool, StoreError> {
        self.0.revoke(name, by, event("revoke", name, None))
    }

    /// Whether a token admits a minion. It changes nothing, and a wrong one costs one lookup.
    pub async fn check(
        &self,
        claim: Claim<'_>,
        displaces: bool,
    ) -> Result<Result<Ticket, TokenRefusal>, StoreError> {
        let Claim { token, id, key, text, .. } = claim;
        let ticket = Ticket {
            name: token.name(),
            id: id.clone(),
            digest: digest(id, key),
            marks: marks(key, text),
            is_for_replacing: false,
        };
        let (record, refusal) = self.0.look_up(&ticket).await?;
        let record = record.filter(|record| record.is_shown_by(claim));
        Ok(Record::live_terms(record, ticket.name).and_then(|terms| {
            terms.cover(claim, displaces)?;
            refusal.map_or(Ok(Ticket { is_for_replacing: terms.replace.is_some(), ..ticket }), Err)
        }))
    }
}

impl Ticket {
    /// Why no use is left for it: its own is gone, or all are.
    pub fn spent(&self, is_own_use: bool) -> TokenRefusal {
        let name = self.name;
        if is_own_use { TokenRefusal::UsedBefore(name) } else { TokenRefusal::Spent(name) }
    }
}

pub fn event(action: &str, name: TokenName, detail: Option<String>) -> AuditEvent {
    AuditEvent::Token { action: action.into(), token: name.to_string(), detail }
}
