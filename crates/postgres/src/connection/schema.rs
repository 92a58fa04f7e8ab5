//! Making the schema, and bringing an older one up to date.

use anyhow::ensure;
use deadpool_postgres::{Client, GenericClient};

/// Step `n` leads from version `n` to the next. A released step never changes.
const STEPS: [&[&str]; 4] = [
    &[
        include_str!("schema/1-keys.sql"),
        include_str!("schema/1-history.sql"),
        include_str!("schema/1-quarantine.sql"),
        include_str!("schema/1-audit.sql"),
        include_str!("schema/1-tokens.sql"),
    ],
    &[include_str!("schema/2-revocations.sql")],
    &[include_str!("schema/3-masters.sql")],
    &[include_str!("schema/4-rekey.sql"), include_str!("schema/4-instances.sql")],
];
/// The version that this release reads and writes.
pub const VERSION: usize = STEPS.len();
/// The advisory lock of whoever migrates: "saltgate" in ASCII.
const LOCK: i64 = i64::from_be_bytes(*b"saltgate");

/// Gives the database's identity.
pub(super) async fn bring_up_to_date(
    client: &mut Client,
    later: &[&[&str]],
    may_make: bool,
) -> anyhow::Result<String> {
    let steps = [&STEPS[..], later].concat();
    let found = version(client).await?;
    ensure!(
        may_make || found.is_some_and(|version| version > 0),
        "it is empty, so it is not the database that this state folder joined; restore it, or \
         delete the folder's file `database` to start afresh"
    );
    if found != Some(steps.len()) {
        migrate(client, &steps).await?;
    }
    Ok(client.query_one("SELECT identity FROM fleet", &[]).await?.try_get(0)?)
}

/// All steps or none. Of several nodes that start at once, the first takes them.
async fn migrate(client: &mut Client, steps: &[&[&str]]) -> anyhow::Result<()> {
    let transaction = client.transaction().await?;
    let locked = "SELECT current_setting('server_encoding'), pg_advisory_xact_lock($1)";
    let encoding: String = transaction.query_one(locked, &[&LOCK]).await?.try_get(0)?;
    ensure!(
        ["UTF8", "SQL_ASCII"].contains(&encoding.as_str()),
        "its encoding {encoding} cannot hold every id; make a database with UTF8"
    );
    let found = version(&transaction).await?;
    // Only if it is missing, since this takes a right that a schema's owner need not have.
    if found.is_none() {
        transaction.batch_execute("CREATE SCHEMA saltgate").await?;
    }
    let found = found.unwrap_or(0);
    ensure!(
        found <= steps.len(),
        "its schema is version {found}, not {}; use a newer saltgate",
        steps.len()
    );
    for script in steps[found..].iter().copied().flatten() {
        transaction.batch_execute(script).await?;
    }
    transaction.execute("UPDATE format SET version = $1", &[&i32::try_from(steps.len())?]).await?;
    Ok(transaction.commit().await?)
}

/// `None` if there is no schema, and 0 if it is empty.
pub(super) async fn version(client: &impl GenericClient) -> anyhow::Result<Option<usize>> {
    let look =
        "SELECT EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'format')
        FROM pg_namespace n WHERE nspname = 'saltgate'";
    let Some(schema) = client.query_opt(look, &[]).await? else { return Ok(None) };
    if !schema.try_get(0)? {
        return Ok(Some(0));
    }
    let version: i32 =
        client.query_one("SELECT version FROM saltgate.format", &[]).await?.try_get(0)?;
    Ok(Some(version.try_into()?))
}
