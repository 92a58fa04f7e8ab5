//! The short way for a minion whose key was accepted when this node last looked.
//!
//! Its sign-in goes straight to an RSA thread, which checks the files itself. That saves a change of
//! threads for most sign-ins. If anything has changed, the sign-in comes back and is judged in full.

use std::net::IpAddr;
use std::sync::Arc;

use saltgate_proto::id::MinionId;

use super::Policy;
use super::screening::Advice;
use super::verdict::{Applicant, Next, Verdict};
use crate::limits::Class;
use crate::state::Folder;
use crate::store::{NodeStore, StoredKey};

pub(super) struct Recalled {
    applicant: Arc<Applicant>,
    /// From memory. It may be out of date.
    found: Arc<StoredKey>,
    address: IpAddr,
}

impl Recalled {
    /// It touches no file.
    pub(super) fn of(
        applicant: &Arc<Applicant>,
        address: IpAddr,
        keys: &dyn NodeStore,
    ) -> Option<Self> {
        // A join token has records of its own to check.
        let found = applicant.token.is_none().then(|| keys.remembered(&applicant.id))??;
        let is_same = matches!(&found.key, Some(Ok(key)) if *key == applicant.key);
        let is_accepted = is_same && found.seen.folder == Folder::Accepted;
        (is_accepted && keys.is_durable(&applicant.id, &found)).then(|| Self {
            applicant: Arc::clone(applicant),
            found,
            address,
        })
    }

    pub(super) fn id(&self) -> &MinionId {
        &self.applicant.id
    }

    /// The acceptance, if the rules give one with nothing to change. Like any other, it holds only
    /// if its key still stands. It blocks.
    pub(super) fn verdict(&self, keys: &dyn NodeStore, policy: &Policy) -> Option<Verdict> {
        let (applicant, found) = (&*self.applicant, Some(&*self.found));
        let stub = policy.autosign.stub(keys.store().disk(), &applicant.id).ok()?;
        let facts = applicant.facts(found, applicant.grains_admit, self.address, policy);
        if stub.is_some() || facts.settled().is_none() {
            return None;
        }
        let mut advice = Advice::new(applicant, &facts, policy);
        match applicant.next(keys, found, &mut advice, Class::Known, policy) {
            Ok(Next::Done(verdict @ Verdict::Accept { .. })) => Some(verdict),
            _ => None,
        }
    }
}
