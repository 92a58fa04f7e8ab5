//! The database's side of a master's move in, and of its move back to plain files.

use std::sync::Arc;

use anyhow::{Context, ensure};
use deadpool_postgres::Transaction;
use saltgate_core::audit::{Actor, Audit};
use saltgate_core::mirror::{Reading, Wanted};
use saltgate_core::os::clock::Time;
use saltgate_core::state::{Disk, Member};
use saltgate_core::store::{Change, ChangeError, Store};
use saltgate_proto::crypto::{KeyMark, PublicKey};
use saltgate_proto::id::MinionId;
use tokio_postgres::IsolationLevel;

use super::shared_store::read_in_turn;
use crate::connection::Database;
use crate::instances;
use crate::keys::{KeyTable, write};
use crate::tables::fleet::{self, master_pin};
use crate::tables::revocations::{self, Revocation, Revoked};
use crate::{audit, tokens};

/// The public keys by which minions know a master.
pub struct MasterKeys {
    pub master: PublicKey,
    /// There if the master has `master_sign_pubkey`.
    pub signing: Option<PublicKey>,
}

/// One transaction, in which a master joins and brings its keys and records.
pub struct Merge<'a> {
    pub transaction: &'a Transaction<'a>,
    pub member: Member,
    /// Whether an earlier run has brought everything.
    pub is_done: bool,
    /// Whether no other master is on the list.
    pub is_first: bool,
    store: Store,
}

impl Database {
    /// Lists the master of `state` under the name in `wish`, or that with a number, and calls
    /// `work`. Nothing changes unless that gives true. Others who change keys wait meanwhile.
    pub fn merge(
        self: &Arc<Self>,
        state: &Arc<Disk>,
        (wish, keys): (Member, &MasterKeys),
        work: impl AsyncFnOnce(&Merge<'_>) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        self.check_filled()?;
        let outcome = self.run_slow(async |client| {
            let transaction = client.transaction().await?;
            let unnamed = KeyTable::store(Arc::clone(self), Arc::clone(state));
            let audit = unnamed.audit().context("there is no audit log")?;
            let pin = revocations::take_turn(&transaction, audit).await?.master;
            let (member, is_done, is_first) = enlist(&transaction, wish, keys, pin).await?;
            let log = audit::AuditTable(Arc::clone(self));
            let audit = Audit::with(Arc::clone(state), log, Some(member.name.clone()));
            let store = KeyTable::store_with(Arc::clone(self), Arc::clone(state), audit);
            let merge = Merge { transaction: &transaction, member, is_done, is_first, store };
            // Passed on as it is, since it may have nothing to do with the database.
            let outcome = work(&merge).await;
            match outcome {
                Ok(true) => transaction.commit().await?,
                _ => transaction.rollback().await?,
            }
            Ok(outcome)
        });
        outcome?.map(drop)
    }
}

/// Gives the member, whether it was listed already, and whether it is the only one.
async fn enlist(
    transaction: &Transaction<'_>,
    wish: Member,
    keys: &MasterKeys,
    fleets_pin: Option<String>,
) -> anyhow::Result<(Member, bool, bool)> {
    let (pin, signing) = (master_pin(&keys.master), keys.signing.as_ref().map(master_pin));
    let all = "SELECT uid, name, coalesce(master_key = $1 OR signing_key = $2, false) FROM masters";
    let mut names = Vec::<String>::new();
    let mut is_of_fleet = fleets_pin.as_ref().is_none_or(|fleets| *fleets == pin);
    for row in transaction.query(all, &[&pin, &signing]).await? {
        if row.try_get::<_, &str>(0)? == wish.uid {
            return Ok((Member { name: row.try_get(1)?, ..wish }, true, false));
        }
        names.push(row.try_get(1)?);
        is_of_fleet |= row.try_get::<_, bool>(2)?;
    }
    ensure!(
        is_of_fleet,
        "its masters have another master key, and share no signing key with this one, so no minion \
         could use both; check the database's name, or copy master.pem and master.pub from one of them"
    );
    if fleets_pin.is_none() {
        fleet::pin_master(transaction, &keys.master).await?;
    }
    let numbered = (2..).map(|number| format!("{}-{number}", wish.name));
    let name = [wish.name.clone()].into_iter().chain(numbered).find(|it| !names.contains(it));
    let member = Member { name: name.unwrap_or_default(), ..wish };
    let insert = "INSERT INTO masters (uid, name, master_key, signing_key) VALUES ($1, $2, $3, $4)";
    transaction.execute(insert, &[&member.uid, &member.name, &pin, &signing]).await?;
    Ok((member, false, names.is_empty()))
}

impl Merge<'_> {
    pub async fn read(&self, wanted: &[Wanted<'_>]) -> anyhow::Result<Reading> {
        read_in_turn(self.transaction, wanted).await
    }

    pub async fn write(&self, changes: &[Change], actor: &Actor) -> anyhow::Result<()> {
        let admit = |_, _: &_| Ok::<_, ChangeError>(());
        let made = write::apply_in(self.transaction, &self.store, changes.into(), |_| actor, admit);
        Ok(made.await?.into_iter().try_for_each(|result| result.map(drop))?)
    }

    /// Puts on record that these ids have lost these keys, at a time or now.
    pub async fn note_revoked(
        &self,
        keys: &[(MinionId, KeyMark, Option<Time>)],
    ) -> anyhow::Result<()> {
        let row = |(id, mark, time): &(MinionId, KeyMark, _)| Revocation {
            key: Some(hex::encode(mark)),
            time: *time,
            ..Revocation::new(Revoked::Key { id: id.clone() })
        };
        revocations::add(self.transaction, &Vec::from_iter(keys.iter().map(row))).await
    }

    /// Adds the state folder's audit log and join tokens, and counts those. Call it after the keys.
    pub async fn copy_records(&self) -> anyhow::Result<usize> {
        let (state, transaction) = (&self.store.shared_disk(), self.transaction);
        audit::copy_in(state, transaction, Some(&self.member.name)).await?;
        revocations::copy_in(state, transaction).await?;
        instances::copy_in(state, transaction).await?;
        tokens::copy_in(state, transaction).await
    }
}

/// Copies one snapshot of the audit log and the history into a state folder that has neither. If
/// it gets the join tokens too, it counts them. Nothing is synced.
pub fn copy_records_out(
    database: &Database,
    (state, with_tokens): (&Arc<Disk>, bool),
    copy_history: impl AsyncFnOnce(&Transaction<'_>, &Disk) -> anyhow::Result<()>,
) -> anyhow::Result<usize> {
    Ok(database.run_slow(async |client| {
        let one_moment = client.build_transaction().isolation_level(IsolationLevel::RepeatableRead);
        let transaction = one_moment.read_only(true).start().await?;
        let tokens = if with_tokens { tokens::copy_out(&transaction, state).await? } else { 0 };
        revocations::copy_out(&transaction, state).await?;
        instances::copy_out(&transaction, state).await?;
        audit::copy_out(&transaction, state).await?;
        copy_history(&transaction, state).await?;
        transaction.commit().await?;
        Ok(tokens)
    })?)
}
