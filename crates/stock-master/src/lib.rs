//! All that knows a stock Salt master: its settings, its engine, its event bus, its session files,
//! and how a node stands in front of it. It has no stable interface of its own: use the crate
//! `saltgate`.

pub mod bus;
mod bus_backlog;
mod bus_listener;
mod bus_queue;
mod cluster_membership;
mod cluster_rotation;
mod engine;
pub mod front;
mod key_admin;
pub mod key_folder;
mod lapse;
mod local_client;
mod minion_cache;
mod mirroring;
mod own_key;
mod release;
mod rotation;
mod session_holders;
mod sessions;
pub mod settings;
mod terms;
pub mod user;

pub use engine::Engine;
pub use key_admin::KeyAdmin;
pub use lapse::Conflict;
pub use mirroring::catch_up_once;
pub use own_key::MasterKeyHome;
pub use terms::Terms;
