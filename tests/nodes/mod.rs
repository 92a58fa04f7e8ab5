//! Several nodes on one PostgreSQL.

mod audit;
mod checking;
mod connecting;
mod going_back;
mod history;
mod history_moving;
mod joining;
mod library;
mod moving;
mod outage;
mod policy;
mod rig;
mod sharing;
mod tokens;
mod turmoil;

/// How long the manual lets a node act on what it knows.
const TRUST: std::time::Duration = std::time::Duration::from_secs(1);
