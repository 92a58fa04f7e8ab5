//! The join tokens in a database.

mod lookup;
mod spend;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, anyhow};
use deadpool_postgres::Transaction;
use saltgate_core::audit::{Actor, Audit, AuditEvent};
use saltgate_core::state::{Disk, Lookup, StoreError};
use saltgate_core::tokens::record::{KEPT_AFTER_EXPIRY, MAX_TOKENS, Record, ensure_room};
use saltgate_core::tokens::{
    ListedToken, Taken, Ticket, TokenFolder, TokenName, TokenRefusal, TokenStore, Use, millis,
};
use saltgate_proto::id::MinionId;
use tokio_postgres::types::ToSql;

use lookup::Lookups;
pub(crate) use spend::spend_in;

use crate::audit::write_in;
use crate::connection::{Database, PATIENCE, ask_task, in_transaction};
use crate::tables::fleet;
use crate::tables::revocations::{self, Revocation, Revoked};

pub(crate) struct TokenTable {
    database: Arc<Database>,
    audit: Arc<Audit>,
    lookups: OnceLock<Lookups>,
}

impl TokenTable {
    pub(crate) fn new(database: Arc<Database>, audit: Arc<Audit>) -> Self {
        Self { database, audit, lookups: OnceLock::new() }
    }

    fn parse(&self, name: TokenName, record: &[u8]) -> Result<Record, StoreError> {
        let record = Record::parse(record).with_context(|| format!("join token {name}"));
        record.map_err(|cause| self.database.error(cause))
    }
}

impl TokenStore for TokenTable {
    fn add(
        &self,
        name: TokenName,
        record: &Record,
        by: &Actor,
        line: AuditEvent,
    ) -> anyhow::Result<()> {
        record.bytes()?;
        Ok(self.database.run(in_transaction(async |transaction| {
            fleet::lock(transaction).await?;
            let now = SystemTime::now();
            let mut remaining = sweep(transaction, now - KEPT_AFTER_EXPIRY).await?;
            if remaining >= MAX_TOKENS {
                remaining = sweep(transaction, now).await?;
            }
            ensure_room(remaining)?;
            insert(transaction, name, record, None).await?;
            write_in(&self.audit, transaction, [(by, line)]).await
        }))?)
    }

    fn list(&self) -> Result<Vec<ListedToken>, StoreError> {
        self.database.run_slow(async |client| {
            let mut listed = Vec::new();
            for row in client.query("SELECT name, record, used FROM tokens ORDER BY 1", &[]).await?
            {
                let name = parse_name(row.try_get(0)?)?;
                let used = row.try_get::<_, i64>(2)?.try_into()?;
                let record = self.parse(name, row.try_get(1)?);
                listed.push(ListedToken { name, facts: record.map(|record| (record.terms, used)) });
            }
            Ok(listed)
        })
    }

    fn revoke(&self, name: TokenName, by: &Actor, line: AuditEvent) -> Result<bool, StoreError> {
        self.database.run(in_transaction(async |transaction| {
            fleet::lock(transaction).await?;
            let delete = "DELETE FROM tokens WHERE name = $1";
            let existed = transaction.execute(delete, &[&name.to_string()]).await? > 0;
            let revoked =
                existed.then(|| Revocation::new(Revoked::Token { name: name.to_string() }));
            revocations::add(transaction, revoked.as_slice()).await?;
            write_in(&self.audit, transaction, existed.then_some((by, line))).await?;
            Ok(existed)
        }))
    }

    fn look_up<'a>(
        &'a self,
        ticket: &'a Ticket,
    ) -> Lookup<'a, (Option<Record>, Option<TokenRefusal>)> {
        Box::pin(async {
            let lookups = self.lookups.get_or_init(|| lookup::start(Arc::clone(&self.database)));
            let wanted = (ticket.name, ticket.digest.clone(), ticket.marks);
            let silence = || self.database.error(anyhow!("no answer about a join token"));
            let found = ask_task(lookups, wanted, PATIENCE).await.ok_or_else(silence)??;
            let Some(found) = found else { return Ok((None, None)) };
            let record = self.parse(ticket.name, &found.record)?;
            let spent =
                found.is_spent(&record.terms, 0).then(|| ticket.spent(found.own_use.is_some()));
            let revoked = found.is_revoked.then_some(TokenRefusal::Revoked(ticket.name));
            Ok((Some(record), spent.or(revoked)))
        })
    }

    fn take(&self, _: Ticket, _: Actor) -> Lookup<'_, Taken> {
        Box::pin(async { Ok(Taken::WithKey) })
    }
}

/// A token that is moved in has been `used`. A new one is dated by the database's clock.
async fn insert(
    transaction: &Transaction<'_>,
    name: TokenName,
    record: &Record,
    used: Option<i64>,
) -> anyhow::Result<()> {
    let insert =
        "INSERT INTO tokens VALUES ($1, $2, $3, $4, coalesce($5, micros(clock_timestamp())))";
    let insert = transaction.prepare_cached(insert).await?;
    let expires = i64::try_from(record.terms.expires).unwrap_or(i64::MAX);
    let (made, used) = (used.map(|_| record.terms.made_at()), used.unwrap_or(0));
    let values: [&(dyn ToSql + Sync); _] =
        [&name.to_string(), &record.bytes()?, &expires, &used, &made];
    Ok(transaction.execute(&insert, &values).await.map(drop)?)
}

/// Removes what had expired by `horizon`, and says how many tokens remain.
async fn sweep(transaction: &Transaction<'_>, horizon: SystemTime) -> anyhow::Result<usize> {
    let sweep = "WITH swept AS (DELETE FROM tokens WHERE expires <= $1)
        SELECT count(*) FROM tokens WHERE expires > $1";
    let remaining = transaction.query_one(sweep, &[&i64::try_from(millis(horizon))?]).await?;
    Ok(remaining.try_get::<_, i64>(0)?.try_into()?)
}

fn parse_name(name: &str) -> anyhow::Result<TokenName> {
    TokenName::parse(name.as_bytes()).context("a join token's name is damaged")
}

/// Copies and counts a state folder's tokens. Call it once the keys are in the database.
pub async fn copy_in(state: &Arc<Disk>, transaction: &Transaction<'_>) -> anyhow::Result<usize> {
    let (folder, mut count) = (TokenFolder::new(Audit::new(Arc::clone(state))), 0);
    // A crash may have left the use of an accepted key unspent, and no sign-in would fix that now.
    let insert_uses = "INSERT INTO token_uses
        SELECT $1, digest, id,
            spent OR EXISTS (SELECT FROM keys WHERE keys.id = uses.id AND state = 'accepted')
        FROM unnest($2::text[], $3::text[], $4::boolean[]) AS uses (digest, id, spent)";
    for name in folder.names()? {
        let Some(record) = folder.read(name)? else { continue };
        // A state folder may be a copy of another master's.
        let known = "SELECT FROM tokens WHERE name = $1";
        if transaction.query_opt(known, &[&name.to_string()]).await?.is_some() {
            continue;
        }
        let uses = folder.uses(name)?;
        insert(transaction, name, &record, Some(uses.len().try_into()?)).await?;
        let (digests, ids, spent): (Vec<_>, Vec<_>, Vec<_>) =
            uses.iter().map(|it| (it.digest.as_str(), it.id.as_str(), it.is_spent)).collect();
        transaction.execute(insert_uses, &[&name.to_string(), &digests, &ids, &spent]).await?;
        count += 1;
    }
    Ok(count)
}

/// The other way, into a folder without tokens. Nothing is synced.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Arc<Disk>) -> anyhow::Result<usize> {
    let folder = TokenFolder::new(Audit::new(Arc::clone(state)));
    let tokens = transaction.query("SELECT name, record FROM tokens", &[]).await?;
    for token in &tokens {
        let name = parse_name(token.try_get(0)?)?;
        let record = Record::parse(token.try_get(1)?).context(format!("join token {name}"))?;
        let (query, mut uses) =
            ("SELECT digest, id, spent FROM token_uses WHERE name = $1", vec![]);
        for row in transaction.query(query, &[&name.to_string()]).await? {
            let id = MinionId::stored(row.try_get::<_, &str>(1)?.as_bytes())?;
            uses.push(Use { digest: row.try_get(0)?, id, is_spent: row.try_get(2)? });
        }
        folder.put(name, &record, &uses)?;
    }
    Ok(tokens.len())
}
