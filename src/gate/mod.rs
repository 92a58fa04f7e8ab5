//! One sign-in from start to finish. Only this layer puts the parts below it in order.

mod crowd;
mod custody;
mod faults;
mod fleet_policy;
mod forecast;
mod host_rule;
mod joining;
mod journal;
mod key_changes;
mod leaving;
mod opener;
mod own_secrets;
mod preview;
mod replier;
mod screening;
mod service;
mod settings;
#[cfg(feature = "postgres")]
mod shared_secrets;
mod sign_in;
mod start;
mod verdict;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::RwLock;

use crowd::Crowd;
pub use custody::Credentials;
use custody::Custodian;
use faults::Lately;
pub use faults::unwritable;
pub use forecast::Forecast;
pub use host_rule::{HostRule, Offer, TextGrains};
pub use journal::{Entry, Journal, Witness};
pub use key_changes::KeyFault;
pub use leaving::Referee;
#[cfg(feature = "server")]
pub use opener::load_of;
pub use opener::{Opened, Opener, Unsealed};

pub use preview::Preview;
use replier::{Jobs, Replier, Task};
pub use service::{Answering, Peer, Received, Service};
pub use settings::{GateSettings, Hooks, Rules, WorkHook};

use crate::admission::{FixedTable, Rate, WorkQueue};

use crate::autosign::{Autosign, Stub};
use crate::crypto::MasterKey;
use crate::enrolment::Tokens;
use crate::id::MinionId;
use crate::metrics::Metrics;
use crate::outcome::Outcome;
use crate::pool::Pool;
use crate::revoker::Revoker;
use crate::secrets::SecretSource;
use crate::store::{Committer, KeyCache, Store};
use crate::wire::reply::BAD_LOAD;
use crate::wire::request::Request;

/// Slots in the table of minions whose token did not decrypt.
const THROTTLE_SLOTS: usize = 16_384;
/// How many ids a program can be changing the keys of at once.
const CHANGE_SLOTS: usize = 256;
/// How many seconds' worth of new keys may come at once.
const NEW_KEY_BURST_SECONDS: u32 = 20;

/// Hears news of an id and a key text.
pub type Announce = Arc<dyn Fn(&MinionId, &[u8], News) + Send + Sync>;

/// What a stock master's reactors may want to hear of.
#[cfg_attr(not(feature = "server"), allow(dead_code, reason = "only a stock master hears it"))]
pub enum News {
    /// A sign-in with a usable key was answered. A held key must wait for a person.
    SignIn { outcome: Outcome, is_held: bool },
    /// A join token has put this key in place of another.
    Replacement,
}

/// What a gate works on. Alone these are its own; before a stock master they are the master's.
pub struct Parts {
    /// The minion keys.
    pub keys: Arc<KeyCache>,
    /// The key that signs replies.
    pub master: MasterKey,
    /// The keys to hand out.
    pub secrets: Arc<dyn SecretSource>,
    /// Who else is told of sign-ins.
    pub announce: Option<Announce>,
}

/// The rules in force, and the state that goes with them.
struct Policy {
    rules: Rules,
    autosign: Autosign,
    new_keys: Rate,
    host_rule: Option<HostRule>,
}

/// Decides who gets in, and hands out keys.
pub struct Gate {
    policy: RwLock<Arc<Policy>>,
    state_dir: PathBuf,
    replier: Arc<Replier>,
    /// The replier's secrets, if they are the gate's own.
    own: Option<Arc<dyn Custodian>>,
    queue: Arc<WorkQueue<Box<Task>>>,
    journal: Arc<Journal>,
    throttled: FixedTable<Arc<Rate>>,
    /// An id's slot is held while a program changes its keys.
    changing: FixedTable<()>,
    announce: Option<Announce>,
    tokens: Tokens,
    crowd: Arc<Crowd>,
    reads: Lately,
    writes: Lately,
    hook_calls: Lately,
    committer: Committer,
    _pool: Pool,
    /// There if the keys are in its own files.
    _revoker: Option<Revoker>,
    /// Last, so that the folder stays ours until the threads have stopped.
    _claim: Option<Claim>,
}

/// The lock on the state folder.
struct Claim(File);

impl Drop for Claim {
    /// Closing is not enough while a child that is being started holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Gate {
    /// Starts the threads on parts that are open already.
    pub fn assemble(
        parts: Parts,
        settings: &GateSettings,
        rules: Rules,
        journal: Arc<Journal>,
        hook: Option<WorkHook>,
    ) -> anyhow::Result<Self> {
        let Parts { keys, master, secrets, announce } = parts;
        let policy = Policy::new(rules, keys.store().disk().owner(), &settings.state_dir);
        let replier = Arc::new(Replier {
            master,
            secrets,
            keys: Arc::clone(&keys),
            journal: Arc::clone(&journal),
            hook,
        });
        replier.master.key.self_test();
        replier.report_backend();
        let queue = Arc::new(WorkQueue::new(settings.queue));
        queue.set_pace(policy.rules.sign_ins_per_second);
        let (changes, panics) = (Arc::clone(&journal), Arc::clone(&journal));
        let crowd = Crowd::new(keys.store().clone(), journal.metrics.pushed_out.clone());
        let committer = Committer::start(
            Arc::clone(&keys),
            settings.queue.known,
            move |change| {
                if change.action.revokes() {
                    changes.revoked_here(&keys, &change.id);
                }
                changes.key_changed(change);
                if let Err(error) = Stub::spend_after(change, keys.store().disk()) {
                    changes.trouble("cannot remove a used file in minions_autosign", &error);
                }
            },
            move || _ = panics.metrics.key_writer_restarts.inc(),
        );
        let jobs = Jobs { queue: Arc::clone(&queue), replier: Arc::clone(&replier) };
        Ok(Self {
            policy: RwLock::new(policy.into()),
            state_dir: settings.state_dir.clone(),
            replier,
            own: None,
            queue,
            tokens: Tokens::new(Arc::clone(&journal.audit)),
            journal,
            throttled: FixedTable::new(THROTTLE_SLOTS),
            changing: FixedTable::new(CHANGE_SLOTS),
            announce,
            crowd,
            reads: Lately::default(),
            writes: Lately::default(),
            hook_calls: Lately::default(),
            committer: committer.context("cannot start the key writer")?,
            _pool: Pool::start(settings.rsa_threads, jobs)
                .context("cannot start the RSA threads")?,
            _revoker: None,
            _claim: None,
        })
    }

    /// Takes one envelope. Each sign-in gets exactly one outcome, even if it is dropped unpolled.
    pub fn receive(&self, bytes: &[u8], peer: Peer) -> Received<'_> {
        self.sign_in(bytes, peer, None).unwrap_or_else(|| {
            self.journal.other_request(peer);
            Received::Other
        })
    }

    /// The same, but a request that is no sign-in gives `None` and leaves no trace.
    pub fn sign_in(
        &self,
        bytes: &[u8],
        peer: Peer,
        witness: Option<Witness>,
    ) -> Option<Received<'_>> {
        let request = match Request::parse(bytes) {
            Ok(Request::SignIn(request)) => Ok(request),
            Ok(Request::Other) => return None,
            Err(fault) => Err(fault),
        };
        let mut entry = Entry::open(&self.journal, peer);
        entry.witness = witness;
        Some(match request {
            Ok(request) => match self.begin(&request, entry) {
                Ok(begun) => Received::SignIn(Box::pin(self.finish(begun))),
                Err(reply) => Received::Reply(reply),
            },
            Err(fault) => {
                entry.close(Outcome::Malformed, Some(&fault));
                Received::Reply(BAD_LOAD.into())
            }
        })
    }

    /// Gives the host a say in which new and pending keys are accepted.
    pub fn with_host_rule(self, host_rule: Option<HostRule>) -> Self {
        *self.policy.write() = self.renewed(self.policy().rules.clone(), host_rule);
        self
    }

    /// Puts new rules in force. Sign-ins under way keep the old ones.
    pub fn set_rules(&self, rules: Rules) {
        self.queue.set_pace(rules.sign_ins_per_second);
        let old = self.policy();
        let hosts_own = old.host_rule.clone().filter(|_| old.rules.hook.is_none());
        *self.policy.write() = self.renewed(rules, hosts_own);
        self.log_disagreement();
    }

    fn renewed(&self, rules: Rules, host_rule: Option<HostRule>) -> Arc<Policy> {
        let policy = Policy::new(rules, self.store().disk().owner(), &self.state_dir);
        Arc::new(Policy { host_rule: host_rule.or(policy.host_rule), ..policy })
    }

    /// Rotates the publish key if that is due. Call it a few times a second.
    pub fn tick(&self) {
        self.offer_policy();
        self.own
            .iter()
            .for_each(|own| own.keep_up(&self.master().key, self.policy().rules.rotation));
    }

    /// The key store.
    pub fn store(&self) -> &Store {
        self.replier.keys.store()
    }

    /// The master's key.
    pub fn master(&self) -> &MasterKey {
        &self.replier.master
    }

    /// The rules in force.
    pub fn rules(&self) -> Rules {
        self.policy().rules.clone()
    }

    /// The journal, for a part that writes to it too.
    pub fn shared_journal(&self) -> Arc<Journal> {
        Arc::clone(&self.journal)
    }

    /// The counters.
    pub fn metrics(&self) -> &Metrics {
        &self.journal.metrics
    }

    /// How many sign-ins wait for an RSA thread.
    pub fn queue_depth(&self) -> usize {
        self.queue.depth()
    }

    fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy.read())
    }
}

impl Policy {
    fn new(rules: Rules, state_owner: u32, state_dir: &Path) -> Self {
        let autosign = Autosign::watch(&rules.autosign, state_owner, state_dir);
        Self::with(rules, autosign, state_owner)
    }

    /// It writes nothing, and starts no thread.
    fn for_command(rules: Rules, state_owner: u32, state_dir: &Path) -> Self {
        let autosign = Autosign::new(&rules.autosign, state_owner, state_dir);
        Self::with(rules, autosign, state_owner)
    }

    #[cfg_attr(not(feature = "server"), allow(unused_variables, reason = "only the hook uses it"))]
    fn with(rules: Rules, autosign: Autosign, state_owner: u32) -> Self {
        let per_second = rules.new_keys_per_second;
        Self {
            autosign,
            new_keys: Rate::new(per_second, per_second.saturating_mul(NEW_KEY_BURST_SECONDS)),
            #[cfg(feature = "server")]
            host_rule: rules.hook.as_ref().map(|hook| host_rule::of_hook(hook, state_owner)),
            #[cfg(not(feature = "server"))]
            host_rule: None,
            rules,
        }
    }
}
