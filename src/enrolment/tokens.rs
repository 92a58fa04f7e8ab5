//! Making, listing, revoking and checking join tokens, wherever they are kept.

use std::sync::Arc;
use std::time::SystemTime;

use zeroize::Zeroizing;

use super::folder::{Binding, TokenFolder};
#[cfg(feature = "postgres")]
use super::postgres::TokenTable;
use super::record::Record;
use super::token::{Claim, Terms, TokenHash, TokenName, Unfit, marks};
use crate::audit::{Actor, Audit, Deed};
use crate::crypto::KeyMark;
use crate::id::MinionId;
use crate::sightings::Time;
use crate::store::StoreError;

/// Every token.
pub struct Tokens(Home);

enum Home {
    Folder(TokenFolder),
    #[cfg(feature = "postgres")]
    Table(TokenTable),
}

/// A token as an operator sees it.
pub struct Listed {
    pub name: TokenName,
    /// Its terms and how many uses are taken, unless it is damaged.
    pub facts: Result<(Terms, u32), StoreError>,
}

/// A token that would admit a minion, if no other takes its last use first.
pub struct Ticket {
    pub(super) token: TokenHash,
    pub(super) id: MinionId,
    pub(super) digest: String,
    pub(super) marks: [KeyMark; 2],
    /// Whether the token was made with `--replace`.
    pub is_for_replacing: bool,
}

/// What an attempt to take a use has come to.
pub enum Taken {
    /// The use is on disk, and is to be spent once the key is accepted.
    Bound(Binding),
    /// The transaction that accepts the key takes and spends the use, or is a conflict.
    #[cfg(feature = "postgres")]
    WithKey,
    /// The ticket has lost its worth meanwhile.
    Lost,
}

impl Tokens {
    /// The tokens that are kept where `audit` is. Nothing is written until one is made.
    pub fn new(audit: Arc<Audit>) -> Self {
        #[cfg(feature = "postgres")]
        if let Some(database) = audit.database().cloned() {
            return Self(Home::Table(TokenTable::new(database, audit)));
        }
        Self(Home::Folder(TokenFolder::new(audit)))
    }

    /// Makes a token durably, and gives its text. Tokens that expired long ago are removed.
    pub fn create(
        &self,
        terms: &Terms,
        by: &Actor,
    ) -> anyhow::Result<(TokenName, Zeroizing<String>)> {
        let (text, hash) = TokenHash::generate()?;
        let (name, record) = (hash.name(), Record::new(hash, terms.clone()));
        let line = deed("create", name, serde_json::to_string(terms).ok());
        match &self.0 {
            Home::Folder(folder) => folder.add(name, &record, by, line)?,
            #[cfg(feature = "postgres")]
            Home::Table(table) => table.add(name, &record, by, line)?,
        }
        Ok((name, text))
    }

    /// Every token, in the order of their names.
    pub fn list(&self) -> Result<Vec<Listed>, StoreError> {
        match &self.0 {
            Home::Folder(folder) => folder.list(),
            #[cfg(feature = "postgres")]
            Home::Table(table) => table.list(),
        }
    }

    /// When the oldest token that has not expired was made. A damaged one may be of any age.
    pub fn oldest(&self) -> Result<Option<Time>, StoreError> {
        let made = |listed: Listed| match listed.facts {
            Ok((terms, _)) => (!terms.has_expired(SystemTime::now())).then(|| terms.made_at()),
            Err(_) => Some(0),
        };
        Ok(self.list()?.into_iter().filter_map(made).min())
    }

    /// Removes a token durably, and says whether there was one.
    pub fn revoke(&self, name: TokenName, by: &Actor) -> Result<bool, StoreError> {
        let line = deed("revoke", name, None);
        match &self.0 {
            Home::Folder(folder) => folder.revoke(name, by, line),
            #[cfg(feature = "postgres")]
            Home::Table(table) => table.revoke(name, by, line),
        }
    }

    /// Whether a token admits a minion. It changes nothing, and a wrong one costs one lookup.
    pub async fn check(
        &self,
        claim: Claim<'_>,
        displaces: bool,
    ) -> Result<Result<Ticket, Unfit>, StoreError> {
        let Claim { token, id, key, text, .. } = claim;
        let ticket = Ticket {
            token,
            id: id.clone(),
            digest: claim.digest(),
            marks: marks(key, text),
            is_for_replacing: false,
        };
        let (record, unfit) = match &self.0 {
            Home::Folder(folder) => folder.look_up(&ticket)?,
            #[cfg(feature = "postgres")]
            Home::Table(table) => table.look_up(&ticket).await?,
        };
        Ok(Record::live_terms(record, claim.token).and_then(|terms| {
            terms.cover(claim, displaces)?;
            unfit.map_or(Ok(Ticket { is_for_replacing: terms.replace.is_some(), ..ticket }), Err)
        }))
    }

    /// Takes a use for a key that is about to be accepted.
    pub async fn take(&self, ticket: Ticket, by: Actor) -> Result<Taken, StoreError> {
        Ok(match &self.0 {
            Home::Folder(folder) => {
                folder.bind(ticket, by).await?.map_or(Taken::Lost, Taken::Bound)
            }
            #[cfg(feature = "postgres")]
            Home::Table(_) => Taken::WithKey,
        })
    }

    /// Spends the use of a minion whose key is accepted, if a crash has left that undone.
    pub async fn catch_up(&self, claim: Claim<'_>) -> Result<(), StoreError> {
        match &self.0 {
            Home::Folder(folder) => folder.catch_up(claim).await,
            #[cfg(feature = "postgres")]
            Home::Table(_) => Ok(()),
        }
    }
}

impl Ticket {
    pub fn name(&self) -> TokenName {
        self.token.name()
    }

    /// Why no use is left for it: its own is gone, or all are.
    pub(super) fn spent(&self, is_own_use: bool) -> Unfit {
        if is_own_use { Unfit::UsedBefore(self.name()) } else { Unfit::Spent(self.name()) }
    }
}

pub(super) fn deed(action: &str, name: TokenName, detail: Option<String>) -> Deed {
    Deed::Token { action: action.into(), token: name.to_string(), detail }
}
