//! Keys, tokens, the audit log, the history and the seeds of the secrets in one PostgreSQL
//! database, which several nodes share. It has no stable interface of its own: use the crate
//! `saltgate`.

mod audit;
pub mod checks;
mod connection;
pub mod history;
mod instances;
mod keys;
mod location;
pub mod masters;
pub mod moving;
mod overview;
mod rekey;
mod replays;
mod secrets;
mod tables;
mod tokens;

pub use connection::{
    Database, DatabaseSettings, Listener, PASSWORD_VARIABLE, PATIENCE, StoreUrl, VERSION,
};
/// For the part of a move that the caller makes. It only passes this on.
pub use deadpool_postgres::Transaction;
pub use location::{InDatabase, UNFINISHED_MOVE_IN};
pub use tables::fleet::{check_master, master_pin, pinned_master};
