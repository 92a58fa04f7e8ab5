//! A sign-in server for Salt minions.
//!
//! The product is the `saltgate` command. This crate has no stable library interface.

// Layer 0: no sockets, files, tasks or clock.
mod crypto;
mod handshake;
mod id;
mod outcome;
mod policy;
mod subnet;
mod text;
mod wire;

// Layer 1: each owns one resource.
mod admission;
mod audit;
mod autosign;
mod events;
mod files;
mod metrics;
mod pool;
mod secrets;
mod store;

// Layer 2: one sign-in or check, from start to finish.
mod fsck;
mod gate;

// Layer 3: sockets, and a stock master.
mod admin;
mod redirect;
mod relay;
mod salt;
mod transport;
mod upstream;

// Layer 4: assembly.
mod cli;
mod config;
mod server;

/// What the project's own binaries, tests and benchmarks share. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::cli::main;
    pub use crate::config::{Config, Limits, RelayTable};
    pub use crate::gate::{Gate, Hooks, Peer, Received};
    pub use crate::id::MinionId;
    pub use crate::metrics::Metrics;
    pub use crate::outcome::{Outcome, ShedCause};
    pub use crate::server::Server;
    pub use crate::text::Escaped;

    pub mod audit {
        pub use crate::audit::*;
    }
    pub mod crypto {
        pub use crate::crypto::*;
    }
    pub mod policy {
        pub use crate::policy::*;
    }
    pub mod salt {
        pub use crate::salt::settings::*;
    }
    pub mod store {
        pub use crate::store::*;
    }
    pub mod wire {
        pub use crate::wire::*;
    }
}
