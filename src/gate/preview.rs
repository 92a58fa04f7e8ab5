//! What a gate would do with a sign-in that a stock master is going to answer. Nothing is changed.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::screening::{Advice, Standing};
use super::verdict::{Applicant, Next, Verdict};
use super::{Policy, Rules};
use crate::admission::Class;
use crate::crypto::Hash;
use crate::id::{IdError, MinionId};
use crate::outcome::Outcome;
use crate::policy::Rule;
use crate::policy::ordered::Ruling;
use crate::store::{Census, Folder, KeyCache, StoreError};
use crate::wire::request::SignIn;

/// A gate's rules and keys, without its secrets or threads.
pub struct Preview {
    keys: Option<Arc<KeyCache>>,
    policy: Policy,
    /// The master is in open mode, and the rules are not.
    overrules_open_mode: bool,
    /// For the pending keys, and then the rejected ones.
    censuses: Mutex<[Census; 2]>,
    crowded: [AtomicBool; 2],
}

impl Preview {
    /// `keys` is `None` where the master keeps them in a form that saltgate cannot read.
    pub fn new(
        keys: Option<Arc<KeyCache>>,
        rules: Rules,
        master_is_open: bool,
        state_dir: &Path,
    ) -> Self {
        let owner = keys.as_ref().map_or(0, |keys| keys.store().disk().owner());
        let censuses = [Folder::Pending, Folder::Rejected].map(Census::new).into();
        let overrules_open_mode = master_is_open && !rules.open_mode;
        let policy = Policy::new(rules, owner, state_dir);
        Self { keys, policy, overrules_open_mode, censuses, crowded: Default::default() }
    }

    /// The outcome that a gate would give, short of its caps, rates, tokens and hook.
    pub fn foresee(&self, request: &SignIn<'_>, address: IpAddr) -> Option<Outcome> {
        let keys = self.keys.as_ref()?;
        if request.version < self.policy.rules.minimum_version {
            return Some(Outcome::TooOld);
        }
        let id = MinionId::offered(request.id);
        if matches!(id, Err(IdError::Nul | IdError::NotText)) || !knows_algorithms(request) {
            return Some(Outcome::Malformed);
        }
        Some(match self.applicant(request) {
            Ok(applicant) => self.first_step(&applicant, address, keys).unwrap_or(Outcome::Retry),
            Err(_) => Outcome::Refused,
        })
    }

    /// Why a rule that is saltgate's own, and that the master would not apply, stops this sign-in.
    pub fn objection(&self, request: &SignIn<'_>, address: IpAddr) -> Option<(Outcome, String)> {
        // An unknown name can stop one of the master's workers for good.
        if !knows_algorithms(request) {
            return Some((Outcome::Malformed, "enc_algo or sig_algo is unknown".into()));
        }
        let Applicant { id, key, text, token, .. } = match self.applicant(request) {
            Ok(applicant) => applicant,
            Err(reason) => return Some((Outcome::Refused, reason)),
        };
        let found = self.keys.as_ref().and_then(|keys| keys.lookup(&id).ok().flatten());
        let is_new = found.is_none();
        let same = found.filter(|found| matches!(&found.key, Some(Ok(stored)) if *stored == key));
        let (rules, folder) = (&self.policy.rules, same.map(|found| found.seen.folder));
        if let (None, Err(fault)) = (folder, rules.new_keys.check(&key)) {
            return Some((Outcome::Refused, fault.to_string()));
        }
        let ruling = || Ruling::first(&rules.ordered, &id, address).map(|ruling| ruling.action);
        // An open master stores whatever is offered, and might read another key in the rest of it.
        let is_key_alone = || {
            let offered = request.public_key.trim_ascii().iter().filter(|&&byte| byte != b'\r');
            offered.eq(text.trim_ascii())
        };
        let master_is_wider = || {
            let disk = self.keys.as_ref().map(|keys| keys.store().disk());
            self.policy.autosign.master_is_wider(disk, &id, request.grains.as_ref())
        };
        let held = match folder {
            Some(Folder::Accepted) if !self.overrules_open_mode || is_key_alone() => return None,
            _ if self.overrules_open_mode => "the master's open_mode would accept any key",
            _ if matches!(ruling(), Some(Rule::Reject | Rule::Hold)) => {
                "a rule rejects or holds it"
            }
            _ if rules.hook.is_some() => "the master would not ask the policy hook",
            None if !is_new && token.is_some() => "the master would deny it despite its join token",
            _ if rules.caps.accepted.is_some() => "the master would not keep to max_accepted_keys",
            _ if !self.policy.autosign.can_screen(&id) => "the autoreject file cannot be used",
            _ if master_is_wider() => "the master reads the autosign files more widely",
            _ if is_new && self.lacks_room(request, address) => "max_pending_keys is reached",
            _ => return None,
        };
        Some((Outcome::Retry, format!("not passed to the master: {held}")))
    }

    /// Counts the keys that `max_pending_keys` caps, for [`Preview::objection`]. It blocks.
    pub fn count_waiting(&self) {
        let Some(keys) = &self.keys else { return };
        for (census, crowded) in self.censuses.lock().iter_mut().zip(&self.crowded) {
            if let Ok(count) = census.count(keys.store()) {
                crowded.store(count >= self.policy.rules.caps.waiting, Ordering::Relaxed);
            }
        }
    }

    fn lacks_room(&self, request: &SignIn<'_>, address: IpAddr) -> bool {
        match self.crowded.each_ref().map(|crowded| crowded.load(Ordering::Relaxed)) {
            [false, false] => false,
            [pending, rejected] => match self.foresee(request, address) {
                Some(Outcome::Pending) => pending,
                Some(Outcome::Rejected) => rejected,
                _ => false,
            },
        }
    }

    fn applicant(&self, request: &SignIn<'_>) -> Result<Applicant, String> {
        let id = MinionId::offered(request.id).map_err(|fault| fault.to_string())?;
        Applicant::new(id, request, &self.policy).map_err(|fault| fault.to_string())
    }

    fn first_step(
        &self,
        applicant: &Applicant,
        address: IpAddr,
        keys: &KeyCache,
    ) -> Result<Outcome, StoreError> {
        let stub = self.policy.autosign.stub(keys.store().disk(), &applicant.id)?;
        let vouched = applicant.grains_admit || stub.is_some_and(|stub| stub.valid);
        let found = keys.lookup(&applicant.id)?;
        let ruled = (Standing::of(applicant, found.as_ref(), &self.policy) == Standing::Undecided)
            .then(|| Advice::of_rules(&applicant.id, address, &self.policy));
        let advice = &mut Advice { vouched, ..ruled.unwrap_or_default() };
        Ok(match applicant.next(keys, found.as_ref(), advice, Class::Other, &self.policy)? {
            Next::Done(Verdict::Accept { .. }) => Outcome::Accepted,
            Next::Done(Verdict::Decline { outcome, .. }) => outcome,
            Next::Change(action) => match action.target() {
                // A change with no target only tidies up for a key that is accepted.
                Some(Folder::Accepted) | None => Outcome::Accepted,
                Some(Folder::Pending) => Outcome::Pending,
                Some(Folder::Rejected) => Outcome::Rejected,
                Some(Folder::Denied) => Outcome::Denied,
            },
        })
    }
}

fn knows_algorithms(request: &SignIn<'_>) -> bool {
    Hash::named(request.enc_algo, Hash::encryption_name).is_some()
        && Hash::named(request.sig_algo, Hash::signature_name).is_some()
}
