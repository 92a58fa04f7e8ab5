//! All that knows a stock Salt master: how to stand before one, and how to take its keys over.

mod bus;
mod bus_backlog;
mod bus_queue;
mod engine;
mod export;
pub mod front;
mod identity;
mod import;
mod key_admin;
pub mod key_folder;
mod ledger;
mod local_client;
mod master_keys;
mod minion_keys;
mod release;
mod rotation;
mod session_holders;
mod session_memory;
mod sessions;
pub mod settings;
pub mod setup;
mod terms;
pub mod user;

pub use engine::Engine;
pub use export::export;
pub use import::{Observer, Summary, import};
pub use key_admin::KeyAdmin;
#[cfg(feature = "postgres")]
pub use ledger::MAX_BYTES as MAX_LEDGER_BYTES;
pub use terms::Terms;
