//! One sign-in from start to finish. Only this layer puts the parts below it in order.

mod journal;
mod replier;
mod settings;
mod sign_in;
mod verdict;

use std::fs::File;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use parking_lot::{Mutex, RwLock};

use journal::{Entry, Journal};
use replier::Replier;
pub use settings::{GateSettings, Hooks, Rules, WorkHook};

use crate::admission::{FixedTable, Job, Rate, WorkQueue};
use crate::autosign::{Autosign, Stub};
use crate::crypto::MasterKey;
use crate::events::Events;
use crate::metrics::Metrics;
use crate::outcome::Outcome;
use crate::pool::{JobSource, Pool};
use crate::secrets::{PublishKeys, SessionKeys, master_files};
use crate::store::{Committer, Disk, KeyCache, Store};
use crate::wire::framing::Transport;
use crate::wire::reply::BAD_LOAD;
use crate::wire::request::Request;

/// Slots in the table of minions whose token did not decrypt.
const THROTTLE_SLOTS: usize = 16_384;
/// How many seconds' worth of new keys may come at once.
const NEW_KEY_BURST_SECONDS: u32 = 20;

/// Where a request came from.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The sender's address.
    pub address: IpAddr,
    /// The transport that it used.
    pub transport: Transport,
}

/// A sign-in under way. It gives the reply, or `None` if it was shed. Dropping it cancels it.
pub type Answering<'a> = Pin<Box<dyn Future<Output = Option<Vec<u8>>> + Send + 'a>>;

/// What a gate made of a request.
pub enum Received<'a> {
    /// The reply needed no work.
    Reply(Vec<u8>),
    /// The reply takes time.
    SignIn(Answering<'a>),
    /// It is not a sign-in.
    Other,
}

/// The rules in force, and the state that goes with them.
struct Policy {
    rules: Rules,
    autosign: Autosign,
    new_keys: Rate,
}

/// Decides who gets in, and hands out keys.
pub struct Gate {
    policy: RwLock<Arc<Policy>>,
    replier: Arc<Replier>,
    queue: Arc<WorkQueue>,
    journal: Arc<Journal>,
    throttled: FixedTable<Arc<Rate>>,
    committer: Committer,
    _pool: Pool,
    /// Last, so that the folder stays ours until the threads have stopped.
    _claim: File,
}

impl Gate {
    /// Opens the state folder, makes the master key if there is none, and starts the threads.
    pub fn start(
        settings: &GateSettings,
        rules: Rules,
        metrics: Arc<Metrics>,
        hooks: Hooks,
    ) -> anyhow::Result<Self> {
        let disk = Disk::create_state(&settings.state_dir, hooks.disk)?;
        let claim = disk.claim()?;
        disk.sweep_staging()?;
        // The key that is about to be made honours any request that is waiting.
        disk.take_rotation_request()?;
        let master = master_files::load(&disk, &settings.master_key)?;
        let policy = Policy::new(rules, &disk);

        let (hits, misses) = (metrics.cache_hits.clone(), metrics.cache_misses.clone());
        let keys = Arc::new(KeyCache::new(Store::new(disk), settings.cached_keys, hits, misses));
        let journal = Arc::new(Journal::new(metrics));
        let replier = Arc::new(Replier {
            publish: Mutex::new(PublishKeys::new(&master.key, Instant::now())?),
            sessions: SessionKeys::new()?,
            master,
            keys: Arc::clone(&keys),
            journal: Arc::clone(&journal),
            hook: hooks.work,
        });
        let queue = Arc::new(WorkQueue::new(settings.queue));
        queue.set_pace(policy.rules.sign_ins_per_second);
        let (changes, panics) = (Arc::clone(&journal), Arc::clone(&journal));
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
        let jobs = Jobs { queue: Arc::clone(&queue), journal: Arc::clone(&journal) };
        Ok(Self {
            policy: RwLock::new(policy),
            replier,
            queue,
            journal,
            throttled: FixedTable::new(THROTTLE_SLOTS),
            committer: committer.context("cannot start the key writer")?,
            _pool: Pool::start(settings.rsa_threads, jobs)
                .context("cannot start the RSA threads")?,
            _claim: claim,
        })
    }

    /// Takes one envelope. Each sign-in gets exactly one outcome, even if it is dropped unpolled.
    pub fn receive(&self, bytes: &[u8], peer: Peer) -> Received<'_> {
        let request = match Request::parse(bytes) {
            Ok(Request::SignIn(request)) => Ok(request),
            Ok(Request::Other) => {
                self.journal.other_request(peer);
                return Received::Other;
            }
            Err(fault) => Err(fault),
        };
        let entry = Entry::open(&self.journal, peer);
        match request {
            Ok(request) => self.begin(&request, entry),
            Err(fault) => {
                entry.close(Outcome::Malformed, Some(&fault));
                Received::Reply(BAD_LOAD.into())
            }
        }
    }

    /// Puts new rules in force. Sign-ins under way keep the old ones.
    pub fn set_rules(&self, rules: Rules) {
        self.queue.set_pace(rules.sign_ins_per_second);
        *self.policy.write() = Policy::new(rules, self.store().disk());
    }

    /// Rotates the publish key if that is due. Call it a few times a second.
    pub fn tick(&self) {
        // A failure is logged there, and the rotation stays due.
        let _ = self.replier.publish_key(self.policy().rules.rotation);
    }

    /// The key store.
    pub fn store(&self) -> &Store {
        self.replier.keys.store()
    }

    /// The master's key.
    pub fn master(&self) -> &MasterKey {
        &self.replier.master
    }

    /// The stream of events.
    pub fn events(&self) -> &Events {
        &self.journal.events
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
    fn new(rules: Rules, disk: &Disk) -> Arc<Self> {
        let per_second = rules.new_keys_per_second;
        Arc::new(Self {
            autosign: Autosign::new(&rules.autosign, disk.owner()),
            new_keys: Rate::new(per_second, per_second.saturating_mul(NEW_KEY_BURST_SECONDS)),
            rules,
        })
    }
}

struct Jobs {
    queue: Arc<WorkQueue>,
    journal: Arc<Journal>,
}

impl JobSource for Jobs {
    fn next(&self) -> Option<Job> {
        self.queue.next()
    }

    fn close(&self) {
        self.queue.close();
    }

    fn panicked(&self) {
        self.journal.metrics.rsa_restarts.inc();
    }
}
