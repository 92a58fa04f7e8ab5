//! Keys, tokens, the audit log and the seeds of the secrets in one PostgreSQL database, which
//! several nodes share. It has no stable interface of its own: use the crate `saltgate`.

pub mod audit;
mod connection;
pub mod keys;
mod location;
mod replays;
mod secrets;
pub mod tables;
pub mod tokens;

pub use connection::{
    Database, DatabaseSettings, Listener, PASSWORD_VARIABLE, PATIENCE, StoreUrl, VERSION,
};
pub use location::InDatabase;
