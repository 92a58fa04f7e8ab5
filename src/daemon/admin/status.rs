//! What a daemon says of itself. `docs/operating.md` describes the fields.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use saltgate_core::mirror::MirrorStatus;
use saltgate_core::store::PendingKey;
use saltgate_core::telemetry::activity::{Latency, Source};
use saltgate_postgres::masters::ListedMaster;
use saltgate_proto::fault::{Fault, PassReason};
use saltgate_stock_master::front::Shadow;
use serde::{Deserialize, Serialize};

use crate::history::LockedOut;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub release: String,
    pub pid: u32,
    pub uptime_seconds: usize,
    pub listen: Vec<SocketAddr>,
    /// Why no minion can be served, if that is so.
    pub obstacle: Option<String>,
    /// Why some cannot sign in, enrol or return jobs.
    pub faults: Vec<Fault>,
    pub master: Option<Master>,
    pub connections: usize,
    pub max_connections: usize,
    pub descriptor_limit: Option<u64>,
    pub queue: usize,
    /// By outcome, since the start.
    pub sign_ins: BTreeMap<String, u64>,
    /// By outcome, over the last few seconds.
    pub per_second: BTreeMap<String, f64>,
    pub last_minute: Vec<u32>,
    pub latency_seconds: Option<Latency>,
    pub sources: Vec<Source>,
    /// By state. Absent if they cannot be read.
    pub keys: Option<BTreeMap<String, usize>>,
    pub pending: Vec<PendingKey>,
    /// Absent if no history is kept, or if it cannot be read.
    pub locked_out: Option<LockedOut>,
    /// Only in shadow mode.
    pub shadow: Option<Shadow>,
    /// Only in front of a master that shares a database.
    pub mirror: Option<MirrorStatus>,
    /// All masters that share the database, if it answers.
    #[serde(default)]
    pub masters: Vec<ListedMaster>,
}

/// The master that requests are relayed to.
#[derive(Debug, Serialize, Deserialize)]
pub struct Master {
    pub address: SocketAddr,
    /// The folder of its settings, if it is a stock one.
    pub salt_config: Option<String>,
    /// Whether the latest attempt to connect failed.
    pub unreachable: bool,
    /// Requests that wait for it or are with it.
    pub requests: i64,
    /// Why sign-ins are left to it, if they are.
    pub passing: Option<String>,
    /// Why it gets some or all of them although the mode is `answer`.
    pub left: Vec<PassReason>,
    /// The redirect, if the master has kept the port that minions use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease: Option<crate::redirect::Lease>,
    /// Events that wait for its bus, if it is a stock one.
    pub event_backlog: Option<i64>,
}
