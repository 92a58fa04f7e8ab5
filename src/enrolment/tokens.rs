//! The join tokens in a state folder.
//!
//! `tokens/NAME/token` holds a token's hash and terms. Beside it, each use is a file named for an
//! id and a key, which gets a second name once that key is accepted. Files appear whole and never
//! change, so a copy of the folder is sound whenever it is taken. Writers lock `tokens`.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::token::{Claim, Terms, TokenHash, TokenName, Unfit};
use crate::audit::{Actor, Audit, Deed};
use crate::id::MinionId;
use crate::store::{Disk, StoreError};

/// The folder of all tokens.
pub const TOKENS: &str = "tokens";
/// The file of a token's hash and terms, in its own folder.
pub const RECORD: &str = "token";
/// There once every use is taken, so that a latecomer needs no count.
const FULL: &str = "full";
const SPENT: &str = ".spent";
const VERSION: u32 = 1;
const MAX_RECORD_BYTES: usize = 16 * 1024;
const MAX_TOKENS: usize = 10_000;
/// For this long, a late minion is logged as having an expired token and not an unknown one.
const KEPT_AFTER_EXPIRY: Duration = Duration::from_secs(86_400);

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    version: u32,
    sha256: String,
    terms: Terms,
}

/// Every token. A clone is a handle on the same ones.
#[derive(Clone)]
pub struct Tokens {
    audit: Arc<Audit>,
    /// Uses wait here, and not on a thread each.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A token as an operator sees it.
pub struct Listed {
    pub name: TokenName,
    /// Its terms and how many uses are taken, unless its files are damaged.
    pub facts: Result<(Terms, u32), StoreError>,
}

/// A token that would admit a minion, if no other takes its last use first.
pub struct Ticket {
    token: TokenHash,
    id: MinionId,
    digest: String,
}

/// A use that belongs to one id and one key. Until it is spent, that pair can try again.
pub struct Binding {
    tokens: Tokens,
    name: TokenName,
    digest: String,
}

impl Tokens {
    /// The tokens in the state folder of `audit`. Nothing is written until one is made.
    pub fn new(audit: Arc<Audit>) -> Self {
        Self { audit, turn: Arc::default() }
    }

    /// Makes a token durably, and gives its text. Tokens that expired long ago are removed.
    pub fn create(
        &self,
        terms: &Terms,
        by: &Actor,
    ) -> anyhow::Result<(TokenName, Zeroizing<String>)> {
        let (text, hash) = TokenHash::generate()?;
        let record = Record { version: VERSION, sha256: hex::encode(hash.0), terms: terms.clone() };
        let (name, record) = (hash.name(), toml::to_string(&record)?);
        ensure!(record.len() <= MAX_RECORD_BYTES, "its pattern and ranges take over 16 KiB");
        self.disk().make_folder(TOKENS)?;
        let _lock = self.lock()?;
        ensure!(self.sweep()? < MAX_TOKENS, "there are {MAX_TOKENS} live tokens; revoke some");
        self.record(by, "create", name, serde_json::to_string(terms).ok())?;
        self.disk().make_folder(&folder(name))?;
        self.disk().add_file(&file(name, RECORD), record.as_bytes())?;
        self.disk().sync(TOKENS)?;
        self.disk().sync(".")?;
        Ok((name, text))
    }

    /// Every token, in the order of their names.
    pub fn list(&self) -> Result<Vec<Listed>, StoreError> {
        let listed = |name| {
            let facts = |record: Record| Ok((record.terms, self.count_uses(name)?));
            Some(Listed { name, facts: self.read(name).transpose()?.and_then(facts) })
        };
        Ok(self.names()?.into_iter().filter_map(listed).collect())
    }

    /// Removes a token durably, and says whether there was one. A full disk is no obstacle.
    pub fn revoke(&self, name: TokenName, by: &Actor) -> Result<bool, StoreError> {
        if self.disk().stat(&folder(name))?.is_none() {
            return Ok(false);
        }
        let _lock = self.lock()?;
        if self.has(name, RECORD)?
            && let Err(error) = self.record(by, "revoke", name, None)
        {
            self.audit.note_unrecorded(error);
        }
        self.remove(name)
    }

    /// Whether a token admits a minion. It changes nothing, and a wrong one costs one lookup.
    pub fn check(
        &self,
        claim: Claim<'_>,
        displaces: bool,
    ) -> Result<Result<Ticket, Unfit>, StoreError> {
        let terms = match self.live_terms(claim.token)? {
            Ok(terms) => terms,
            Err(unfit) => return Ok(Err(unfit)),
        };
        if let Err(unfit) = terms.cover(claim, displaces) {
            return Ok(Err(unfit));
        }
        let ticket = Ticket { token: claim.token, id: claim.id.clone(), digest: claim.digest() };
        Ok(if self.is_spent_for(&ticket)? { Err(Unfit::Spent(ticket.name())) } else { Ok(ticket) })
    }

    /// Takes a use durably, unless the ticket has lost its worth meanwhile.
    pub async fn bind(&self, ticket: Ticket, by: Actor) -> Result<Option<Binding>, StoreError> {
        let (turn, tokens) = (Arc::clone(&self.turn).lock_owned().await, self.clone());
        self.off_thread(move || {
            let _turn = turn;
            tokens.take_use(ticket, &by)
        })
        .await
    }

    /// Spends the use of a minion whose key is accepted, if a crash has left that undone.
    pub async fn catch_up(&self, claim: Claim<'_>) -> Result<(), StoreError> {
        let (name, digest) = (claim.token.name(), claim.digest());
        if !self.has(name, &digest)? || self.has(name, &spent(&digest))? {
            return Ok(());
        }
        let binding = Binding { tokens: self.clone(), name, digest };
        self.off_thread(move || binding.spend()).await
    }

    fn take_use(&self, ticket: Ticket, by: &Actor) -> Result<Option<Binding>, StoreError> {
        let (disk, name, _lock) = (self.disk(), ticket.name(), self.lock()?);
        let Ok(terms) = self.live_terms(ticket.token)? else { return Ok(None) };
        if self.is_spent_for(&ticket)? {
            return Ok(None);
        }
        let (taken, is_new) = (self.count_uses(name)?, !self.has(name, &ticket.digest)?);
        let has_room = taken < terms.uses;
        if is_new && has_room {
            self.record(by, "use", name, Some(ticket.id.as_str().into()))?;
            disk.add_file(&file(name, &ticket.digest), ticket.id.as_str().as_bytes())?;
        } else {
            // Whoever made the last use may have been stopped before its sync.
            disk.sync(&folder(name))?;
        }
        if taken + u32::from(is_new) >= terms.uses {
            mark(disk, name, RECORD, FULL)?;
        }
        let binding = Binding { tokens: self.clone(), name, digest: ticket.digest };
        Ok((has_room || !is_new).then_some(binding))
    }

    /// A minion resends its token for ever, and must not get back in after its key is deleted.
    fn is_spent_for(&self, ticket: &Ticket) -> Result<bool, StoreError> {
        // In this order, since the last use is taken before the token is marked as full.
        let is_full = self.has(ticket.name(), FULL)?;
        match self.has(ticket.name(), &ticket.digest)? {
            true => self.has(ticket.name(), &spent(&ticket.digest)),
            false => Ok(is_full),
        }
    }

    fn live_terms(&self, token: TokenHash) -> Result<Result<Terms, Unfit>, StoreError> {
        let is_it = |record: &Record| {
            bool::from(record.sha256.as_bytes().ct_eq(hex::encode(token.0).as_bytes()))
        };
        Ok(match self.read(token.name())?.filter(is_it) {
            None => Err(Unfit::Unknown),
            Some(Record { terms, .. }) if !terms.has_expired(SystemTime::now()) => Ok(terms),
            Some(_) => Err(Unfit::Expired(token.name())),
        })
    }

    fn read(&self, name: TokenName) -> Result<Option<Record>, StoreError> {
        let path = file(name, RECORD);
        let Some(file) = self.disk().read(&path, MAX_RECORD_BYTES)? else { return Ok(None) };
        let record = toml::from_slice::<Record>(&file.bytes).ok();
        record.filter(|record| record.version == VERSION).map(Some).ok_or_else(|| {
            let problem = "it is damaged, or from a newer saltgate; revoke the token";
            self.disk().error(&path, io::Error::new(io::ErrorKind::InvalidData, problem))
        })
    }

    fn has(&self, name: TokenName, entry: &str) -> Result<bool, StoreError> {
        Ok(self.disk().stat(&file(name, entry))?.is_some())
    }

    fn count_uses(&self, name: TokenName) -> Result<u32, StoreError> {
        let mut count = 0;
        let is_use = |entry: &[u8]| hex::decode_to_slice(entry, &mut [0; 32]).is_ok();
        self.disk().list(&folder(name), |entry| count += u32::from(is_use(entry)))?;
        Ok(count)
    }

    fn names(&self) -> Result<Vec<TokenName>, StoreError> {
        let mut names = Vec::new();
        self.disk().list(TOKENS, |entry| names.extend(TokenName::parse(entry)))?;
        names.sort();
        Ok(names)
    }

    /// Removes what has expired, and what a killed command left. Says how many tokens remain.
    fn sweep(&self) -> Result<usize, StoreError> {
        let (names, now) = (self.names()?, SystemTime::now());
        let mut remaining = names.len();
        for name in names {
            let horizon = if remaining < MAX_TOKENS { now - KEPT_AFTER_EXPIRY } else { now };
            let is_dead = |it: Option<Record>| it.is_none_or(|it| it.terms.has_expired(horizon));
            if self.read(name).is_ok_and(is_dead) {
                self.remove(name)?;
                remaining -= 1;
            }
        }
        Ok(remaining)
    }

    /// The record goes first and for good: without its uses, it would be as new.
    fn remove(&self, name: TokenName) -> Result<bool, StoreError> {
        let existed = self.has(name, RECORD)?;
        if existed {
            self.disk().remove(&file(name, RECORD))?;
        }
        self.disk().sync(&folder(name))?;
        // The next sweep takes what cannot go now.
        let _ = self.disk().remove(&folder(name));
        Ok(existed)
    }

    /// Before the change, so that a killed process leaves none without its line.
    fn record(
        &self,
        by: &Actor,
        action: &str,
        name: TokenName,
        detail: Option<String>,
    ) -> Result<(), StoreError> {
        self.audit
            .record(by, Deed::Token { action: action.into(), token: name.to_string(), detail })
    }

    fn disk(&self) -> &Disk {
        self.audit.disk()
    }

    fn lock(&self) -> Result<File, StoreError> {
        self.disk().lock(self.disk().open_folder(TOKENS)?, TOKENS, File::try_lock)
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let done = tokio::task::spawn_blocking(work).await;
        done.map_err(|error| self.disk().error(TOKENS, error))?
    }
}

impl Ticket {
    pub fn name(&self) -> TokenName {
        self.token.name()
    }
}

impl Binding {
    /// Call it once the key is accepted. It blocks until the mark is on disk.
    pub fn spend(self) -> Result<(), StoreError> {
        let disk = self.tokens.disk();
        let marked = mark(disk, self.name, &self.digest, &spent(&self.digest));
        match marked.and_then(|()| disk.sync(&folder(self.name))) {
            // The token has been revoked.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// A mark is a second name for a file, so it needs no block and cannot be torn.
fn mark(disk: &Disk, name: TokenName, existing: &str, mark: &str) -> Result<(), StoreError> {
    match disk.link(&file(name, existing), &file(name, mark)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

fn spent(digest: &str) -> String {
    [digest, SPENT].concat()
}

fn folder(name: TokenName) -> String {
    format!("{TOKENS}/{name}")
}

fn file(name: TokenName, entry: &str) -> String {
    format!("{TOKENS}/{name}/{entry}")
}
