//! The sign-in exchange, and the decisions in it.

pub mod autosign;
pub mod batches;
pub mod exchange;
pub mod flood;
pub mod key_states;
pub mod master_key;
pub mod overload;
pub mod rotation;
