//! A [`node::Node`]: it signs minions in, checks their other requests, and sends those on.
//!
//! A node is made from a store, a source of secrets and a destination. This crate has the traits for
//! the first two, and the implementations that need only files. It has no stable interface of its
//! own: use the crate `saltgate`.

// A module uses only modules of the groups above its own, and of its own group.

// Tools.
pub mod answering;
pub mod limits;
pub mod os;
pub mod tls;

// What is stored.
pub mod audit;
pub mod autosign;
pub mod file_store;
pub mod instances;
pub mod state;
pub mod store;
pub mod tokens;

// What a running node keeps up.
pub mod history;
pub mod joins;
pub mod mirror;
pub mod rekey;
pub mod revoker;
pub mod secrets;
pub mod telemetry;

// The path of a request.
pub mod net;
pub mod node;
pub mod relay;
pub mod requests;
pub mod sign_in;
