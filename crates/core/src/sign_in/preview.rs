//! What saltgate would do with a sign-in that the master behind this node is going to answer.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use parking_lot::Mutex;
use saltgate_proto::crypto::{MAX_KEY_FILE_BYTES, Pem, PublicKey, is_other_key};
use saltgate_proto::fault::{Cause, Fault};
use saltgate_proto::id::{IdError, MinionId};
use saltgate_proto::outcome::Outcome;
use saltgate_proto::policy::DecidedBy;
use saltgate_proto::wire::request::SignIn;
use saltgate_proto::wire::value::Map;

use super::pending_room::PendingRoom;
use super::screening::Advice;
use super::verdict::{Applicant, Next, Verdict};
use super::{Auth, AuthSettings, Forecast, Parts, Policy, Rules};
use crate::audit::Actor;
use crate::limits::Class;
use crate::state::{Folder, StoreError};
use crate::store::NodeStore;
use crate::telemetry::Telemetry;

/// The rules and keys of an [`Auth`], without its secrets or threads.
pub struct Preview {
    keys: Option<Arc<dyn NodeStore>>,
    policy: Arc<Policy>,
    /// The master is in open mode, and the rules are not.
    overrules_open_mode: bool,
    pending_room: Option<Arc<PendingRoom>>,
    /// Whether the pending keys, and the rejected ones, have reached `max_pending_keys`.
    crowded: [AtomicBool; 2],
    /// Where the latest key came from that there was no room for.
    wants_room: Mutex<Option<IpAddr>>,
}

impl Preview {
    /// `keys` is `None` where the master keeps them in a form that saltgate cannot read.
    pub fn new(
        keys: Option<Arc<dyn NodeStore>>,
        rules: Rules,
        master_is_open: bool,
        telemetry: &Telemetry,
    ) -> Self {
        let owner = keys.as_ref().map_or(0, |keys| keys.store().disk().owner());
        let pending_room = keys.as_ref().map(|keys| PendingRoom::new(keys, telemetry));
        let overrules_open_mode = master_is_open && !rules.open_mode;
        let policy = Policy::start(rules, None, owner, telemetry.audit.disk().path());
        let (crowded, wants_room) = Default::default();
        Self { keys, policy, overrules_open_mode, pending_room, crowded, wants_room }
    }

    /// Starts to answer sign-ins, by the same rules. `parts` must hold the same keys.
    pub fn start_auth(
        &self,
        parts: Parts,
        settings: &AuthSettings,
        telemetry: Arc<Telemetry>,
    ) -> anyhow::Result<Arc<Auth>> {
        let pending_room = self.pending_room.clone().context("there are no keys to answer from")?;
        let rules = (Arc::clone(&self.policy), pending_room);
        Auth::assemble(parts, settings, rules, telemetry, (None, None))
    }

    /// The outcome that [`Auth`] would give, apart from its caps, rates, tokens and hook. There is
    /// none if it would leave the sign-in to the master.
    pub fn foresee(&self, request: &SignIn<'_>, address: IpAddr) -> Option<Outcome> {
        let keys = self.keys.as_ref()?;
        let rules = &self.policy.rules;
        if request.version < rules.minimum_version {
            return Some(Outcome::TooOld);
        }
        let id = MinionId::offered(request.id);
        let refusal = rules.algorithms.as_ref().and_then(|it| it.refusal(request));
        if matches!(id, Err(IdError::Nul | IdError::NotText)) || refusal.is_some() {
            return Some(Outcome::Malformed);
        }
        Some(match Applicant::new(id, request, &self.policy) {
            Ok(applicant) => match self.first_step(
                &applicant.check_grains(request.grains.as_ref(), &self.policy),
                address,
                &**keys,
            ) {
                Err(error) if error.is_of_layout() => return None,
                step => step.unwrap_or(Some(Outcome::Retry))?,
            },
            Err(_) if self.has_other_key(request) => return None,
            Err(_) => Outcome::Refused,
        })
    }

    /// Why a rule that is saltgate's own, and that the master would not apply, stops this sign-in.
    pub fn objection(&self, request: &SignIn<'_>, address: IpAddr) -> Option<(Outcome, String)> {
        // An unknown algorithm can stop one of the master's workers for good.
        let unchecked = self.policy.rules.algorithms.as_ref().filter(|it| !it.are_checked);
        if let Some((_, reason)) = unchecked.and_then(|it| it.refusal(request)) {
            return Some((Outcome::Malformed, reason));
        }
        let id = MinionId::offered(request.id);
        let (id, key, text, token) = match (Applicant::new(id.clone(), request, &self.policy), id) {
            (Ok(Applicant { id, key, text, token, .. }), _) => (id, Some(key), text, token),
            (_, Ok(id)) if self.has_other_key(request) => {
                (id, None, request.public_key.into(), None)
            }
            (Err(reason), _) => return Some((Outcome::Refused, reason)),
        };
        let found = self.keys.as_ref().and_then(|keys| keys.lookup(&id).ok().flatten());
        let is_new = found.is_none();
        // The master would store the whole text, and might read another block than we do.
        if Pem::has_several(request.public_key) && !self.is_stored(&id, request.public_key) {
            return Some((Outcome::Refused, "pub holds more than one PEM block".into()));
        }
        if let Some(folder) = self.overlooked_link(&id, key.as_ref(), request.public_key) {
            let reason =
                format!("not passed to the master: it might overlook the link in {folder}");
            return Some((Outcome::Retry, reason));
        }
        let same = found.filter(|found| match &key {
            Some(key) => matches!(&found.key, Some(Ok(stored)) if stored == key),
            None => self.is_stored(&id, request.public_key),
        });
        let (rules, folder) = (&self.policy.rules, same.map(|found| found.seen.folder));
        if let (None, Some(Err(fault))) = (folder, key.map(|key| rules.new_keys.check(&key))) {
            return Some((Outcome::Refused, fault.to_string()));
        }
        // An open master stores whatever is offered, and might read another key in the rest of it.
        let is_key_alone = || {
            let offered = request.public_key.trim_ascii().iter().filter(|&&byte| byte != b'\r');
            offered.eq(text.trim_ascii())
        };
        let held = match folder {
            Some(Folder::Accepted) if !self.overrules_open_mode || is_key_alone() => return None,
            _ => {
                let is_rival_with_token = folder.is_none()
                    && !is_new
                    && (token.is_some()
                        || rules.joins.evidence(request.grains.as_ref(), None).is_some());
                self.why_held(&id, address, request.grains.as_ref())
                    .or(is_rival_with_token
                        .then_some("the master would deny it despite its join token or proof"))
                    .or_else(|| {
                        (is_new && self.lacks_room(request, address))
                            .then_some("max_pending_keys is reached")
                    })?
            }
        };
        Some((Outcome::Retry, format!("not passed to the master: {held}")))
    }

    /// Why the master must not judge this sign-in by its files, if they mirror a database. They may
    /// lack the id's key, and the master might then accept anyone's. Its polls block.
    pub async fn mirror_objection(&self, request: &SignIn<'_>) -> Option<(Outcome, String)> {
        let keys = self.keys.as_deref().filter(|keys| keys.records().is_shared())?;
        let id = MinionId::offered(request.id).ok()?;
        let why = match keys.find_for(&id, request.public_key).await {
            Err(error) => error.to_string(),
            Ok(Some(found)) if found.seen.folder != Folder::Pending => return None,
            Ok(_) => self.policy.disagreement(keys)?,
        };
        Some((Outcome::Retry, format!("not passed to the master: {why}")))
    }

    /// Records the admission policy if the masters that share the keys have none yet, and logs if
    /// theirs is another. It blocks.
    pub fn offer_policy(&self, telemetry: &Telemetry) {
        if let Some(keys) = self.keys.as_deref() {
            self.policy.offer(keys, telemetry);
            self.policy.log_disagreement(keys, telemetry);
        }
    }

    /// Makes this master's policy the fleet's. It blocks.
    pub fn adopt_policy(&self, actor: &Actor) -> anyhow::Result<()> {
        let keys = self.keys.as_deref().context("the master's keys cannot be read")?;
        self.policy.store(keys, Some(actor))
    }

    /// Why a key of `id` that is not accepted must not reach the master, if that is so.
    fn why_held(&self, id: &MinionId, address: IpAddr, grains: Option<&Map<'_>>) -> Option<&str> {
        let (policy, disk) = (&self.policy, self.keys.as_ref().map(|keys| keys.store().disk()));
        Some(match &policy.rules {
            _ if self.overrules_open_mode => "the master's open_mode would accept any key",
            _ if policy.rule_stops(id, address) => "a rule rejects or holds it",
            Rules { hook: Some(_), .. } => "the master would not ask the policy hook",
            rules if rules.caps.accepted.is_some() => {
                "the master would not keep to max_accepted_keys"
            }
            _ if !policy.autosign.master_can_screen(id) => "the autoreject file cannot be used",
            _ if policy.autosign.master_is_wider(disk, id, grains) => {
                "the master reads the autosign files more widely"
            }
            _ => return None,
        })
    }

    /// Whether [`Preview::objection`] stops a minion with no grains, for which `own` is foreseen.
    pub fn holds_back(&self, id: &MinionId, address: IpAddr, own: &Forecast) -> bool {
        own.decided_by == DecidedBy::MaxPendingKeys || self.why_held(id, address, None).is_some()
    }

    /// Counts the keys that `max_pending_keys` caps, for [`Preview::objection`], and makes room
    /// among them if a flood has taken it. It blocks.
    pub fn count_waiting(&self) {
        let Some(room) = &self.pending_room else { return };
        let (cap, address) = (self.policy.rules.caps.waiting, self.wants_room.lock().take());
        if let Some(address) = address.filter(|_| room.count(Folder::Pending) >= cap) {
            // After an error there is still no room, and `faults` reports that.
            let _ = room.push_out(address, cap);
        }
        for (crowded, folder) in self.crowded.iter().zip([Folder::Pending, Folder::Rejected]) {
            crowded.store(room.count(folder) >= cap, Ordering::Relaxed);
        }
    }

    /// What keeps new minions out while the master answers sign-ins. It blocks.
    pub fn faults(&self) -> Vec<Fault> {
        let files = self.keys.as_deref().zip(self.pending_room.as_deref());
        let mut faults = files.map_or(Vec::new(), |(keys, room)| self.policy.faults(keys, room));
        if self.keeps_new_keys_back() {
            faults.push(Cause::Hook.because(
                "no new minion gets in, since the master answers sign-ins and would not apply \
                 saltgate's hook, rules or max_accepted_keys",
            ));
        }
        faults
    }

    /// The lines of rule files that only the master can apply.
    pub fn foreign_lines(&self) -> Vec<String> {
        self.policy.autosign.foreign_lines()
    }

    /// Whether the last count found no room for another key.
    pub fn is_crowded(&self) -> bool {
        self.crowded.iter().any(|crowded| crowded.load(Ordering::Relaxed))
    }

    /// Whether [`Preview::objection`] stops every key that is not accepted.
    pub fn keeps_new_keys_back(&self) -> bool {
        self.policy.needs_saltgate() || self.overrules_open_mode
    }

    pub fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        let keys = self.keys.as_deref();
        let disagreement = keys.and_then(|keys| self.policy.disagreement(keys));
        self.policy.forecast(keys.map(NodeStore::store), disagreement, id, address)
    }

    /// A key that is not RSA, for a master that takes those. It can only be compared as text.
    fn has_other_key(&self, request: &SignIn<'_>) -> bool {
        self.policy.rules.algorithms.as_ref().is_some_and(|it| it.take_other_keys())
            && is_other_key(request.public_key)
    }

    /// The folder in which a link bars this key. Salt takes a broken link for no key, and from 3008
    /// on any link, so it might accept the key as new. Without the engine its release is unknown.
    fn overlooked_link(&self, id: &MinionId, key: Option<&PublicKey>, text: &[u8]) -> Option<&str> {
        let disk = self.keys.as_ref().filter(|_| !self.policy.rules.open_mode)?.store().disk();
        let is_offered = |stored: Vec<u8>| match key {
            Some(key) => PublicKey::from_pem(&stored).as_ref() == Ok(key),
            None => stored.trim_ascii() == text.trim_ascii(),
        };
        let bars = |&folder: &Folder| {
            let path = disk.layout().shard(id).file(folder, id);
            disk.is_no_plain_file(&path)
                && (folder == Folder::Rejected
                    || !disk.read_behind_link(&path, MAX_KEY_FILE_BYTES).is_some_and(is_offered))
        };
        [Folder::Rejected, Folder::Accepted].into_iter().find(bars).map(Folder::salt_name)
    }

    fn is_stored(&self, id: &MinionId, text: &[u8]) -> bool {
        let file =
            self.keys.as_ref().and_then(|keys| keys.store().read(Folder::Accepted, id).ok()?);
        file.is_some_and(|(_, stored)| stored.trim_ascii() == text.trim_ascii())
    }

    fn lacks_room(&self, request: &SignIn<'_>, address: IpAddr) -> bool {
        match self.crowded.each_ref().map(|crowded| crowded.load(Ordering::Relaxed)) {
            [false, false] => false,
            [pending, rejected] => match self.foresee(request, address) {
                // With no outcome foreseen, the master may well make it pending.
                Some(Outcome::Pending) | None if pending => {
                    *self.wants_room.lock() = Some(address);
                    true
                }
                Some(Outcome::Rejected) | None => rejected,
                _ => false,
            },
        }
    }

    fn first_step(
        &self,
        applicant: &Applicant,
        address: IpAddr,
        keys: &dyn NodeStore,
    ) -> Result<Option<Outcome>, StoreError> {
        let (id, policy) = (&applicant.id, &*self.policy);
        let stub = policy.autosign.stub(keys.store().disk(), id)?;
        let vouched = applicant.grains_admit || stub.is_some_and(|stub| stub.valid);
        let found = keys.lookup(id)?;
        let facts = applicant.facts(found.as_deref(), vouched, address, policy);
        let mut advice = Advice::new(applicant, &facts, policy);
        let doubt = || policy.doubt(id, address, advice.judgement, applicant.odd_grain.as_deref());
        if advice.is_undecided && doubt().is_some() {
            return Ok(None);
        }
        let next = applicant.next(keys, found.as_deref(), &mut advice, Class::Other, policy)?;
        Ok(Some(match next {
            Next::Done(Verdict::Accept { .. }) => Outcome::Accepted,
            Next::Done(Verdict::Decline { outcome, .. }) => outcome,
            Next::Change(action) => match action.target() {
                // A change with no target only tidies up for a key that is accepted.
                Some(Folder::Accepted) | None => Outcome::Accepted,
                Some(Folder::Pending) => Outcome::Pending,
                Some(Folder::Rejected) => Outcome::Rejected,
                Some(Folder::Denied) => Outcome::Denied,
            },
        }))
    }
}
