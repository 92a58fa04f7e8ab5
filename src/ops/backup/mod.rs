//! One file that holds all state: taking it while a daemon serves, and mending the state from it.

mod archive;
mod audit_log;
mod encryption;
mod keys;
mod later_changes;
mod master;
mod members;
mod plan;
mod records;
mod restore;
mod signing;
mod stale_store;
mod swap;
mod take;
mod unpack;

pub use keys::{FleetMatch, KeptOut, KeptOutReason};
pub use plan::{Request, Review};
pub use restore::Restore;
pub use take::take;
