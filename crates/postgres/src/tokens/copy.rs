//! Copying every token, with its uses, between a state folder and a database.

use std::sync::Arc;

use anyhow::Context;
use deadpool_postgres::Transaction;
use saltgate_core::audit::Audit;
use saltgate_core::state::Disk;
use saltgate_core::tokens::record::Record;
use saltgate_core::tokens::{TokenFolder, Use};
use saltgate_proto::id::MinionId;

use super::{insert, parse_name};

/// Call it once the keys are in the database. Says how many tokens there are.
pub async fn copy_in(state: &Arc<Disk>, transaction: &Transaction<'_>) -> anyhow::Result<usize> {
    let (folder, mut count) = (TokenFolder::new(Audit::new(Arc::clone(state))), 0);
    // A crash may have left the use of an accepted key unspent, and no sign-in would mend that now.
    let insert_uses = "INSERT INTO token_uses
        SELECT $1, digest, id,
            spent OR EXISTS (SELECT FROM keys WHERE keys.id = uses.id AND state = 'accepted')
        FROM unnest($2::text[], $3::text[], $4::boolean[]) AS uses (digest, id, spent)";
    for name in folder.names()? {
        let Some(record) = folder.read(name)? else { continue };
        let uses = folder.uses(name)?;
        insert(transaction, name, &record, Some(uses.len().try_into()?)).await?;
        let (digests, ids, spent): (Vec<_>, Vec<_>, Vec<_>) =
            uses.iter().map(|it| (it.digest.as_str(), it.id.as_str(), it.is_spent)).collect();
        transaction.execute(insert_uses, &[&name.to_string(), &digests, &ids, &spent]).await?;
        count += 1;
    }
    Ok(count)
}

/// Into a folder without tokens. Nothing is synced. Says how many tokens there are.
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
