//! One sign-in from start to finish, and what a master asks about keys between sign-ins.

mod custody;
mod faults;
mod fleet_policy;
mod forecast;
mod host_rule;
mod joining;
mod key_changes;
mod leaving;
mod pending_room;
mod preview;
mod proof;
mod recall;
mod replier;
mod screening;
mod settings;
mod start;
mod steps;
mod verdict;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Context;
use arc_swap::ArcSwap;
use saltgate_proto::crypto::MasterKey;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use tokio::sync::watch;

pub use custody::Credentials;
use faults::RecentFault;
pub use faults::unwritable;
pub use forecast::{Forecast, ForecastAction};
pub use host_rule::{HostRule, Offer, PolicyHook, TextGrains};
pub use key_changes::KeyFault;
pub use leaving::MasterFallback;
use pending_room::PendingRoom;
pub use preview::Preview;
use proof::FailedProofs;
use replier::Replier;
pub use settings::{AuthSettings, Rules, TestHooks, WorkHook};
pub use start::{KeyLocation, StateFolder};

use crate::autosign::{Autosign, Stub};
use crate::instances::InstanceStore;
use crate::limits::pool::Pool;
use crate::limits::{FixedTable, Offload, Rate, WorkQueue};
use crate::os::files::FileLock;
use crate::rekey::MasterKeys;
use crate::revoker::Revoker;
use crate::secrets::Secrets;
use crate::store::{Committer, NodeStore, Store};
use crate::telemetry::Telemetry;
use crate::telemetry::metrics::Metrics;
use crate::tokens::Tokens;

const THROTTLE_SLOTS: usize = 16_384;
/// How many ids a program can be changing the keys of at once.
const CHANGE_SLOTS: usize = 256;
/// How many seconds' worth of new keys may come at once.
const NEW_KEY_BURST_SECONDS: u32 = 20;

/// Is told what has happened to an id and its key, which is PEM text.
pub type Announce = Arc<dyn Fn(&MinionId, &[u8], BusNews) + Send + Sync>;

/// What the reactors of the master behind this node may want to hear of.
pub enum BusNews {
    /// A sign-in with a usable key was answered. A held key must wait for a person.
    SignIn { outcome: Outcome, is_held: bool },
    /// A join token has put this key in place of another.
    Replacement,
}

/// What [`Auth`] works on: this node's own, or those of the master behind this node.
pub struct Parts {
    pub keys: Arc<dyn NodeStore>,
    pub master: Arc<MasterKeys>,
    pub secrets: Arc<dyn Secrets>,
    /// Who else is told of sign-ins.
    pub announce: Option<Announce>,
    /// What watches the key files, if that should stop when [`Auth`] is dropped.
    pub revoker: Option<Revoker>,
}

/// The rules in force, and the state that goes with them.
pub(crate) struct Policy {
    pub rules: Rules,
    autosign: Autosign,
    new_keys: Rate,
    host_rule: Option<HostRule>,
}

/// Decides who gets in, and hands out keys.
pub struct Auth {
    this: Weak<Self>,
    /// Judges sign-ins, which reads files.
    lookups: Offload,
    policy: ArcSwap<Policy>,
    state_dir: PathBuf,
    replier: Arc<Replier>,
    telemetry: Arc<Telemetry>,
    throttled: FixedTable<Arc<Rate>>,
    failed_proofs: FailedProofs,
    /// An id's slot is held while a program changes its keys.
    changing: FixedTable<()>,
    announce: Option<Announce>,
    tokens: Tokens,
    instances: Box<dyn InstanceStore>,
    pending_room: Arc<PendingRoom>,
    reads: RecentFault,
    writes: RecentFault,
    hook_calls: RecentFault,
    committer: Committer,
    _pool: Pool,
    /// There if the keys are in its own files.
    _revoker: Option<Revoker>,
    /// After those, so that the folder stays ours until the threads have stopped.
    _claim: Option<FileLock>,
    alive: watch::Sender<()>,
}

impl Auth {
    /// Starts the threads on parts that are open already.
    fn assemble(
        parts: Parts,
        settings: &AuthSettings,
        (policy, pending_room): (Arc<Policy>, Arc<PendingRoom>),
        telemetry: Arc<Telemetry>,
        (hook, claim): (Option<WorkHook>, Option<FileLock>),
    ) -> anyhow::Result<Arc<Self>> {
        let Parts { keys, master, secrets, announce, revoker } = parts;
        let tokens = keys.records().tokens().context("there is no place for join tokens")?;
        let instances = keys.records().instances().context("there is no place for joins")?;
        let replier = Arc::new(Replier {
            queue: WorkQueue::new(settings.queue),
            master,
            secrets,
            keys: Arc::clone(&keys),
            telemetry: Arc::clone(&telemetry),
            hook,
        });
        replier.report_backend();
        replier.queue.set_pace(policy.rules.sign_ins_per_second);
        let (changes, panics) = (Arc::clone(&telemetry), Arc::clone(&telemetry));
        let committer = Committer::start(
            Arc::clone(&keys),
            settings.queue.known,
            move |change| {
                changes.key_changed(change);
                if let Err(error) = Stub::spend_after(change, keys.store().disk()) {
                    changes.trouble("cannot remove a used file in minions_autosign", &error);
                }
            },
            move || _ = panics.metrics.key_writer_restarts.inc(),
        );
        let committer = committer.context("cannot start the key writer")?;
        let pool = Pool::start(settings.rsa_threads, Arc::clone(&replier));
        let pool = pool.context("cannot start the RSA threads")?;
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            lookups: Offload::default(),
            policy: ArcSwap::new(policy),
            state_dir: settings.state_dir.clone(),
            replier,
            tokens,
            instances,
            telemetry,
            throttled: FixedTable::new(THROTTLE_SLOTS),
            failed_proofs: FailedProofs::new(),
            changing: FixedTable::new(CHANGE_SLOTS),
            announce,
            pending_room,
            reads: RecentFault::default(),
            writes: RecentFault::default(),
            hook_calls: RecentFault::default(),
            committer,
            _pool: pool,
            _revoker: revoker,
            _claim: claim,
            alive: watch::Sender::new(()),
        }))
    }

    /// Ends once this is dropped, and its state folder is free.
    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut alive = self.alive.subscribe();
        async move { _ = alive.changed().await }
    }

    /// Puts new rules in force. Sign-ins under way keep the old ones.
    pub fn set_rules(&self, rules: Rules) {
        self.replier.queue.set_pace(rules.sign_ins_per_second);
        let old = self.policy();
        let hosts_own = old.host_rule.clone().filter(|_| old.rules.hook.is_none());
        let owner = self.store().disk().owner();
        self.policy.store(Policy::start(rules, hosts_own, owner, &self.state_dir));
        self.log_disagreement();
    }

    /// Rotates the publish key if that is due. Call it a few times a second.
    pub fn tick(&self) {
        self.offer_policy();
        self.policy().rules.joins.keep_up();
        let (master, keys) = (self.master_keys(), &**self.keys());
        master.rekeying.follow_database(&master.records, keys);
        let served = self.replier.served();
        self.replier.secrets.keep_up(self.rotation());
        let change = served.change.as_ref().map(|(record, _)| record);
        master.rekeying.keep_up(change, &master.records, keys, keys.store());
    }

    pub fn store(&self) -> &Store {
        self.replier.keys.store()
    }

    /// The key that a minion with no pin gets.
    pub fn master(&self) -> Arc<MasterKey> {
        Arc::clone(&self.replier.master.known().wanted)
    }

    pub fn master_keys(&self) -> &MasterKeys {
        &self.replier.master
    }

    pub fn rules(&self) -> Rules {
        self.policy().rules.clone()
    }

    pub fn keys(&self) -> &Arc<dyn NodeStore> {
        &self.replier.keys
    }

    pub fn telemetry(&self) -> &Arc<Telemetry> {
        &self.telemetry
    }

    pub fn metrics(&self) -> &Metrics {
        &self.telemetry.metrics
    }

    pub fn queue_depth(&self) -> usize {
        self.replier.queue.depth()
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }
}

impl Policy {
    /// Reads the rule files, which blocks, and follows them from then on. A `host_rule` takes the
    /// place of the policy hook. `owner` is the user who owns the keys.
    fn start(rules: Rules, host_rule: Option<HostRule>, owner: u32, state_dir: &Path) -> Arc<Self> {
        rules.joins.keep_up();
        let autosign = Autosign::watch(&rules.autosign, owner, state_dir);
        let host_rule = host_rule.or_else(|| rules.hook.as_ref().map(|hook| (hook.start)(owner)));
        Arc::new(Self::new(rules, autosign, host_rule))
    }

    fn new(rules: Rules, autosign: Autosign, host_rule: Option<HostRule>) -> Self {
        let per_second = rules.new_keys_per_second;
        let new_keys = Rate::new(per_second, per_second.saturating_mul(NEW_KEY_BURST_SECONDS));
        Self { rules, autosign, new_keys, host_rule }
    }
}
