//! Changes to keys, and what a disk or a crash does to them.

pub mod changes;
pub mod command;
pub mod crashes;
pub mod disk_faults;
pub mod generation;
pub mod revocation;
pub mod store_races;
pub mod stored_formats;
