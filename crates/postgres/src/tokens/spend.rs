//! Taking and spending uses in the transaction that accepts their keys.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use deadpool_postgres::Transaction;
use saltgate_core::audit::{Actor, Audit, By};
use saltgate_core::tokens::record::Record;
use saltgate_core::tokens::{TokenName, digest, event, marks};
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use super::lookup::{Wanted, look_up};
use crate::audit::write_in;
use crate::tables::revocations::{self, Revocation, Revoked};

/// An id, the text of the key that it is about to have accepted, and who accepts it.
type Acceptance<'a> = (&'a MinionId, &'a [u8], &'a Actor);

/// Says of each acceptance whether it may be made: one on a token needs a use of that token.
/// The caller holds the lock of the fleet's row.
pub(crate) async fn spend_in(
    transaction: &Transaction<'_>,
    audit: &Audit,
    accepted: &[Acceptance<'_>],
) -> anyhow::Result<Vec<bool>> {
    if accepted.is_empty() {
        return Ok(Vec::new());
    }
    let mut allowed = Vec::from_iter(accepted.iter().map(|(.., actor)| actor.by != By::Token));
    let (places, wanted): (Vec<_>, Vec<_>) =
        (0..accepted.len()).filter_map(|place| Some((place, wanted(accepted[place])?))).unzip();
    let found = if wanted.is_empty() { Vec::new() } else { look_up(transaction, &wanted).await? };

    let (mut names, mut digests, mut ids, mut lines) = (vec![], vec![], vec![], vec![]);
    let mut uses = Vec::new();
    let (mut tokens, mut served, now) = (BTreeMap::new(), BTreeSet::new(), SystemTime::now());
    for ((place, (name, digest, _)), found) in places.into_iter().zip(&wanted).zip(found) {
        let Some(found) = found else { continue };
        let parse = || (Record::parse(&found.record), 0);
        let (Ok(Record { terms, .. }), promised) = tokens.entry(name).or_insert_with(parse) else {
            continue;
        };
        allowed[place] = !terms.has_expired(now)
            && !found.is_revoked
            && !found.is_spent(terms, *promised)
            && served.insert((name, digest));
        if allowed[place] && found.own_use.is_none() {
            let (id, _, actor) = accepted[place];
            *promised += 1;
            names.push(name.to_string());
            digests.push(digest);
            ids.push(id.as_str());
            let taken =
                Revoked::Use { name: name.to_string(), digest: digest.clone(), id: id.clone() };
            uses.push(Revocation::new(taken));
            lines.push((actor, event("use", *name, Some(id.as_str().into()))));
        }
    }

    // A minion resends its token for ever, so no use of its id may outlast an acceptance.
    let spend = "WITH taken AS (
            INSERT INTO token_uses SELECT *, true FROM unnest($1::text[], $2::text[], $3::text[])
            RETURNING name
        ), counted AS (
            UPDATE tokens SET used = used + added
            FROM (SELECT name, count(*) AS added FROM taken GROUP BY name) AS sums
            WHERE tokens.name = sums.name
        )
        UPDATE token_uses SET spent = true WHERE NOT spent AND id = ANY($4)";
    let admitted = Vec::from_iter(
        (0..accepted.len()).filter(|&place| allowed[place]).map(|place| accepted[place].0.as_str()),
    );
    let spend = transaction.prepare_cached(spend).await?;
    transaction.execute(&spend, &[&names, &digests, &ids, &admitted]).await?;
    revocations::add(transaction, &uses).await?;
    write_in(audit, transaction, lines).await?;
    Ok(allowed)
}

fn wanted((id, text, actor): Acceptance<'_>) -> Option<Wanted> {
    let name = actor.name.as_ref().filter(|_| actor.by == By::Token)?;
    let key = PublicKey::from_pem(text).ok()?;
    Some((TokenName::parse(name.as_bytes())?, digest(id, &key), marks(&key, text)))
}
