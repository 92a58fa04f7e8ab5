//! What knows a stock Salt master's key folder, and how to take it over.

mod import;
mod ledger;
mod master_keys;
mod minion_keys;
pub mod settings;
pub mod setup;
pub mod user;

pub use import::{Observer, Summary, import};
