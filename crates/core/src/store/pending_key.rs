//! A pending key, as a daemon's status shows it.

use std::net::IpAddr;

use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct PendingKey {
    pub id: MinionId,
    pub age_seconds: u64,
    pub address: Option<IpAddr>,
    pub fingerprint: Option<Fingerprint>,
}
