//! Looking tokens up in groups, on one connection, so that a flood of wrong ones starves nobody.

use std::sync::Arc;

use deadpool_postgres::GenericClient;
use saltgate_core::state::StoreError;
use saltgate_core::tokens::{Terms, TokenName};
use saltgate_proto::crypto::KeyMark;
use tokio::sync::{mpsc, oneshot};

use crate::connection::Database;

/// The most lookups in a query, and the most that are queued for the next.
const GROUP: usize = 1024;

/// A token, the digest of the id and the key that come with it, and that key's marks.
pub(super) type Wanted = (TokenName, String, [KeyMark; 2]);
type Answer = Result<Option<Found>, StoreError>;

pub(super) struct Found {
    pub record: Vec<u8>,
    used: i64,
    /// Whether this minion's own use is spent, if it has one.
    pub own_use: Option<bool>,
    /// Whether its key was revoked after the token was made.
    pub is_revoked: bool,
}

/// A handle on the task that asks. The task ends with it.
pub(super) type Lookups = mpsc::Sender<(Wanted, oneshot::Sender<Answer>)>;

impl Found {
    /// Whether no use is left for this minion, once `promised` more have gone to others.
    pub(super) fn is_spent(&self, terms: &Terms, promised: i64) -> bool {
        self.own_use.unwrap_or(self.used + promised >= i64::from(terms.uses))
    }
}

pub(super) fn start(database: Arc<Database>) -> Lookups {
    let (requests, mut inbox) = mpsc::channel::<(_, oneshot::Sender<Answer>)>(GROUP);
    database.runtime().clone().spawn(async move {
        let mut group = Vec::new();
        while inbox.recv_many(&mut group, GROUP).await > 0 {
            group.retain(|(_, reply)| !reply.is_closed());
            let (wanted, replies): (Vec<_>, Vec<_>) = group.drain(..).unzip();
            let found = database.call(async move |client| look_up(&*client, &wanted).await);
            let mut found = found.await.map(Vec::into_iter);
            for reply in replies {
                let answer = found.as_mut().map(|found| found.next().flatten());
                let _ = reply.send(answer.map_err(|error| error.clone()));
            }
        }
    });
    requests
}

/// Gives an answer for each that is wanted, in order.
pub(super) async fn look_up(
    client: &impl GenericClient,
    wanted: &[Wanted],
) -> anyhow::Result<Vec<Option<Found>>> {
    let query = "SELECT record, used,
            (SELECT spent FROM token_uses WHERE name = tokens.name AND digest = wanted.digest),
            EXISTS (SELECT FROM revocations WHERE key IN (by_key, by_text) AND time >= made)
        FROM unnest($1::text[], $2::text[], $3::text[], $4::text[])
            WITH ORDINALITY AS wanted (name, digest, by_key, by_text, number)
            LEFT JOIN tokens USING (name)
        ORDER BY number";
    let (names, digests): (Vec<_>, Vec<_>) =
        wanted.iter().map(|(name, digest, _)| (name.to_string(), digest)).unzip();
    let [by_key, by_text] =
        [0, 1].map(|n| Vec::from_iter(wanted.iter().map(|it| hex::encode(it.2[n]))));
    let query = client.prepare_cached(query).await?;
    let rows = client.query(&query, &[&names, &digests, &by_key, &by_text]).await?;
    let found = |row: tokio_postgres::Row| {
        let Some(record) = row.try_get(0)? else { return Ok(None) };
        Ok(Some(Found {
            record,
            used: row.try_get(1)?,
            own_use: row.try_get(2)?,
            is_revoked: row.try_get(3)?,
        }))
    };
    rows.into_iter().map(found).collect()
}
