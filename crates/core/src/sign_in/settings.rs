//! The settings of sign-ins.

use std::path::PathBuf;
use std::sync::Arc;

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::NewKeyRule;
use saltgate_proto::policy::ordered::OrderedRule;

use super::PolicyHook;
use crate::autosign::AutosignSettings;
use crate::joins::Joins;
use crate::limits::QueueLimits;
use crate::secrets::RotationSettings;
use crate::secrets::master_files::MasterKeySettings;
use crate::state::DiskHook;
use crate::store::Caps;

/// Settings that change only with a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthSettings {
    pub state_dir: PathBuf,
    pub master_key: MasterKeySettings,
    pub rsa_threads: usize,
    pub queue: QueueLimits,
    pub cached_keys: u64,
}

/// Settings that can change while a node runs.
#[derive(Clone)]
pub struct Rules {
    pub minimum_version: u8,
    /// Those that the master behind this node takes. `None` allows all that saltgate has.
    pub algorithms: Option<saltgate_proto::handshake::Algorithms>,
    /// Accept any key for any id.
    pub open_mode: bool,
    pub autosign: AutosignSettings,
    /// The `[[rule]]` tables.
    pub ordered: Vec<OrderedRule>,
    pub hook: Option<PolicyHook>,
    pub joins: Arc<Joins>,
    pub new_keys: NewKeyRule,
    pub caps: Caps,
    /// The port that accepted minions are sent to for jobs.
    pub publish_port: u16,
    pub rotation: RotationSettings,
    /// How long a sign-in may wait for its turn, if its minion stays.
    pub sign_in_wait: std::time::Duration,
    /// The most replies built in a second; 0 is no limit.
    pub sign_ins_per_second: u32,
    /// The most changes to the store in a second, after a burst; 0 is no limit.
    pub new_keys_per_second: u32,
}

/// Runs on an RSA thread before it builds a reply for an id.
pub type WorkHook = Arc<dyn Fn(Option<&MinionId>) + Send + Sync>;

#[derive(Clone, Default)]
pub struct TestHooks {
    /// Sees each step on the disk.
    pub disk: Option<DiskHook>,
    pub work: Option<WorkHook>,
    /// Spoils a result of the start-up test of vector RSA.
    pub rsa_fault: bool,
}
