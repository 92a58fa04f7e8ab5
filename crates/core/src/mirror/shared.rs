//! What a mirror needs of the database.

use std::collections::HashMap;

use saltgate_proto::crypto::KeyMark;
use saltgate_proto::id::MinionId;

use super::{Copies, MirrorInbox};
use crate::audit::Actor;
use crate::os::clock::Time;
use crate::state::StoreError;
use crate::store::{Applied, Change, NodeStore};

/// An id, and the marks of the key that a master has accepted for it, if it has one.
pub type Wanted<'a> = (&'a MinionId, Option<[KeyMark; 2]>);

/// What the database has for some ids.
#[derive(Default)]
pub struct Reading {
    pub rows: HashMap<MinionId, Copies>,
    /// When each id last lost the key that was named with it, by the database's clock.
    pub revoked: HashMap<MinionId, Time>,
    /// How far this host's clock is ahead of that one, at the least.
    pub clock_lead: Time,
    /// The numbers of the oldest and the latest revocation on record, or 0.
    pub oldest_revocation: i64,
    pub latest_revocation: i64,
}

/// The database of several masters. Its methods block, unless they say otherwise.
pub trait SharedStore: Send + Sync {
    fn keys(&self) -> &dyn NodeStore;

    /// Where it reports each change.
    fn inbox(&self) -> &MirrorInbox;

    /// This master's name among the others.
    fn master_name(&self) -> &str;

    /// Why it cannot be used now, if that is so. It makes no query.
    fn fault(&self) -> Option<StoreError>;

    /// Waits until the inbox has all that was committed before this call.
    fn catch_up(&self) -> Result<(), StoreError>;

    /// Visits each id with the stamp of its rows. What changes meanwhile goes to the inbox.
    fn survey(&self, visit: &mut dyn FnMut(MinionId, i64)) -> Result<(), StoreError>;

    /// Never gives rows of a database that has gone back in time, and so lacks a revocation.
    fn read(&self, wanted: &[Wanted<'_>]) -> Result<Reading, StoreError>;

    /// Makes changes that rest on `reading`. To accept a key that was revoked since is a conflict.
    /// A row that the database has lost comes with its old time, since a revocation that was lost
    /// too spares the keys that were accepted after it.
    fn write(
        &self,
        changes: &[Change],
        origins: &[(Actor, Option<Time>)],
        reading: &Reading,
    ) -> Vec<Applied>;

    /// Tells the other masters that this one is there, and how many removals it holds back.
    fn report(&self, held: usize) -> Result<(), StoreError>;
}
