//! The join tokens in a state folder.
//!
//! `tokens/NAME/token` holds a token's hash and terms. Beside it, each use is a file named for an
//! id and a key, which gets a second name once that key is accepted. Files appear whole and never
//! change, so a copy of the folder is sound whenever it is taken. Writers lock `tokens`.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use saltgate_proto::id::MinionId;

use super::record::{KEPT_AFTER_EXPIRY, MAX_RECORD_BYTES, MAX_TOKENS, Record, ensure_room};
use super::token::{Claim, Terms, TokenName, TokenRefusal, digest};
use super::{ListedToken, Taken, Ticket, TokenStore, event};
use crate::audit::{Actor, Audit, AuditEvent};
use crate::state::{Disk, Lookup, StoreError, TOKENS};

/// The file of a token's hash and terms, in its own folder.
pub const RECORD: &str = "token";
/// There once every use is taken, so that a latecomer needs no count.
const FULL: &str = "full";
const SPENT: &str = ".spent";

/// Every token. A clone is a handle on the same ones.
#[derive(Clone)]
pub struct TokenFolder {
    audit: Arc<Audit>,
    /// Sign-ins wait for this lock, so that each does not block a thread.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// A use that belongs to one id and one key. Until it is spent, that pair can try again.
pub struct TakenUse {
    tokens: TokenFolder,
    name: TokenName,
    digest: String,
}

pub struct Use {
    pub digest: String,
    pub id: MinionId,
    pub is_spent: bool,
}

impl TokenStore for TokenFolder {
    /// Each line comes before its change, so that a killed process leaves none without one.
    fn add(
        &self,
        name: TokenName,
        record: &Record,
        by: &Actor,
        line: AuditEvent,
    ) -> anyhow::Result<()> {
        let record = record.bytes()?;
        self.disk().make_folder(TOKENS)?;
        let _lock = self.lock()?;
        ensure_room(self.sweep()?)?;
        self.audit.record(by, line)?;
        self.disk().make_folder(&folder(name))?;
        self.disk().add_file(&file(name, RECORD), &record)?;
        self.disk().sync(TOKENS)?;
        Ok(self.disk().sync(".")?)
    }

    fn list(&self) -> Result<Vec<ListedToken>, StoreError> {
        let listed = |name| {
            let facts = |record: Record| Ok((record.terms, self.count_uses(name)?));
            Some(ListedToken { name, facts: self.read(name).transpose()?.and_then(facts) })
        };
        Ok(self.names()?.into_iter().filter_map(listed).collect())
    }

    /// It works on a full disk too.
    fn revoke(&self, name: TokenName, by: &Actor, line: AuditEvent) -> Result<bool, StoreError> {
        if self.disk().stat(&folder(name))?.is_none() {
            return Ok(false);
        }
        let _lock = self.lock()?;
        if self.has(name, RECORD)?
            && let Err(error) = self.audit.record(by, line)
        {
            self.audit.note_unrecorded(error);
        }
        self.remove(name)
    }

    fn look_up<'a>(
        &'a self,
        ticket: &'a Ticket,
    ) -> Lookup<'a, (Option<Record>, Option<TokenRefusal>)> {
        Box::pin(async {
            let record = self.read(ticket.name)?;
            let refusal = record.as_ref().map(|record| self.objection(ticket, &record.terms));
            Ok((record, refusal.transpose()?.flatten()))
        })
    }

    fn take(&self, ticket: Ticket, by: Actor) -> Lookup<'_, Taken> {
        Box::pin(async {
            let (turn, tokens) = (Arc::clone(&self.turn).lock_owned().await, self.clone());
            let bind = move || {
                let _turn = turn;
                tokens.take_use(ticket, &by)
            };
            Ok(self.off_thread(bind).await?.map_or(Taken::Lost, Taken::Bound))
        })
    }

    fn catch_up<'a>(&'a self, claim: Claim<'a>) -> Lookup<'a, ()> {
        Box::pin(async move {
            let (name, digest) = (claim.token.name(), digest(claim.id, claim.key));
            if !self.has(name, &digest)? || self.has(name, &spent(&digest))? {
                return Ok(());
            }
            let binding = TakenUse { tokens: self.clone(), name, digest };
            self.off_thread(move || binding.spend()).await
        })
    }
}

impl TokenFolder {
    pub fn new(audit: Arc<Audit>) -> Self {
        Self { audit, turn: Arc::default() }
    }

    fn objection(
        &self,
        ticket: &Ticket,
        terms: &Terms,
    ) -> Result<Option<TokenRefusal>, StoreError> {
        let name = ticket.name;
        // In this order, since the last use is taken before the token is marked as full.
        let (is_full, has_use) = (self.has(name, FULL)?, self.has(name, &ticket.digest)?);
        // A minion resends its token for ever, and must not get back in after its key is deleted.
        let is_spent = if has_use { self.has(name, &spent(&ticket.digest))? } else { is_full };
        if is_spent {
            return Ok(Some(ticket.spent(has_use)));
        }
        let [by_key, by_text] = ticket.marks.map(|mark| self.disk().revoked_at(mark));
        // A kill between an audit line and its accept looks like a removal in the log. That minion
        // holds a use that is not spent, and must be able to finish.
        let is_revoked = by_key?.max(by_text?.filter(|_| !has_use)) >= Some(terms.made_at());
        Ok(is_revoked.then_some(TokenRefusal::Revoked(name)))
    }

    /// Takes a use durably, unless the token no longer admits this minion.
    fn take_use(&self, ticket: Ticket, by: &Actor) -> Result<Option<TakenUse>, StoreError> {
        let (disk, name, _lock) = (self.disk(), ticket.name, self.lock()?);
        let Ok(terms) = Record::live_terms(self.read(name)?, name) else { return Ok(None) };
        if self.objection(&ticket, &terms)?.is_some() {
            return Ok(None);
        }
        let (taken, is_new) = (self.count_uses(name)?, !self.has(name, &ticket.digest)?);
        let has_room = taken < terms.uses;
        if is_new && has_room {
            self.audit.record(by, event("use", name, Some(ticket.id.as_str().into())))?;
            disk.add_file(&file(name, &ticket.digest), ticket.id.as_str().as_bytes())?;
        } else {
            // Whoever made the last use may have been stopped before its sync.
            disk.sync(&folder(name))?;
        }
        if taken + u32::from(is_new) >= terms.uses {
            mark(disk, name, RECORD, FULL)?;
        }
        let binding = TakenUse { tokens: self.clone(), name, digest: ticket.digest };
        Ok((has_room || !is_new).then_some(binding))
    }

    pub fn read(&self, name: TokenName) -> Result<Option<Record>, StoreError> {
        let path = file(name, RECORD);
        let Some(file) = self.disk().read(&path, MAX_RECORD_BYTES)? else { return Ok(None) };
        Record::parse(&file.bytes).map(Some).map_err(|cause| self.disk().error(&path, cause))
    }

    fn has(&self, name: TokenName, entry: &str) -> Result<bool, StoreError> {
        Ok(self.disk().stat(&file(name, entry))?.is_some())
    }

    fn count_uses(&self, name: TokenName) -> Result<u32, StoreError> {
        let mut count = 0;
        self.disk().list(&folder(name), |entry| count += u32::from(is_use(entry)))?;
        Ok(count)
    }

    pub fn names(&self) -> Result<Vec<TokenName>, StoreError> {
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
        let _ = self.disk().remove_tree(&folder(name));
        Ok(existed)
    }

    fn disk(&self) -> &Disk {
        self.audit.disk()
    }

    fn lock(&self) -> Result<File, StoreError> {
        let lock = self.disk().lock(self.disk().open_folder(TOKENS)?, TOKENS, File::try_lock)?;
        self.disk().check_still_home().map(|()| lock)
    }

    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let done = tokio::task::spawn_blocking(work).await;
        done.map_err(|error| self.disk().error(TOKENS, error))?
    }

    pub fn uses(&self, name: TokenName) -> anyhow::Result<Vec<Use>> {
        let mut digests = Vec::new();
        self.disk().list(&folder(name), |entry| {
            digests.extend(is_use(entry).then(|| String::from_utf8_lossy(entry).into_owned()));
        })?;
        let read = |digest: String| {
            let id = self.disk().read(&file(name, &digest), MAX_RECORD_BYTES)?;
            let Some(id) = id.and_then(|id| MinionId::stored(&id.bytes).ok()) else {
                anyhow::bail!("a use of join token {name} is damaged; revoke the token");
            };
            Ok(Use { is_spent: self.has(name, &spent(&digest))?, digest, id })
        };
        digests.into_iter().map(read).collect()
    }

    /// Writes a whole token. Nothing is synced.
    pub fn put(&self, name: TokenName, record: &Record, uses: &[Use]) -> anyhow::Result<()> {
        let disk = self.disk();
        [TOKENS, &folder(name)].into_iter().try_for_each(|path| disk.make_folder(path))?;
        for Use { digest, id, is_spent } in uses {
            anyhow::ensure!(is_use(digest.as_bytes()), "a use of join token {name} is damaged");
            disk.create(&file(name, digest), id.as_str().as_bytes())?;
            is_spent.then(|| mark(disk, name, digest, &spent(digest))).transpose()?;
        }
        disk.create(&file(name, RECORD), &record.bytes()?)?;
        if uses.len() >= record.terms.uses as usize {
            mark(disk, name, RECORD, FULL)?;
        }
        Ok(())
    }
}

impl TakenUse {
    /// Call it once the key is accepted. It blocks until the mark is on disk.
    pub fn spend(self) -> Result<(), StoreError> {
        let disk = self.tokens.disk();
        let marked = mark(disk, self.name, &self.digest, &spent(&self.digest));
        let synced = marked.and_then(|()| disk.sync(&folder(self.name)));
        // The folder is gone if the token has been revoked.
        synced.or_else(|error| error.unless(io::ErrorKind::NotFound))
    }
}

/// A mark is a second name for a file, so it needs no block and cannot be torn.
fn mark(disk: &Disk, name: TokenName, existing: &str, mark: &str) -> Result<(), StoreError> {
    let linked = disk.link(&file(name, existing), &file(name, mark));
    linked.or_else(|error| error.unless(io::ErrorKind::AlreadyExists))
}

fn is_use(entry: &[u8]) -> bool {
    hex::decode_to_slice(entry, &mut [0; 32]).is_ok()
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
