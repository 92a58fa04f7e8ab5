//! A sign-in server for Salt minions, and all of a Salt master's authentication as a library.
//!
//! A [`Gate`] signs minions in, tells which of them really sent a request, and encrypts replies,
//! pillar and jobs. What goes in and out is msgpack, and no call takes or gives a secret key.
//!
//! ```no_run
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let gate = saltgate::Gate::builder("/var/lib/my-master").publish_port(4505).build().await?;
//! let listener = std::net::TcpListener::bind("0.0.0.0:4506")?;
//! gate.serve(listener, |request| async move {
//!     println!("{} asks for {:?}", request.id(), request.command());
//!     request.reply(b"\x80").await.ok() // An empty map.
//! })
//! .await?;
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! | --- | --- |
//! | Take requests | [`Gate::serve`], or [`Gate::receive`] with sockets of your own |
//! | Answer one, or send pillar | [`Request::reply`] |
//! | Publish jobs | [`Gate::publication`], [`Gate::check_greeting`], [`Gate::rotate`] |
//! | Decide who gets in | [`Builder::admission`], [`Gate::accept_key`], [`Gate::delete_key`] |
//! | Follow what happens | [`Gate::events`], [`Builder::metrics`], and a `tracing` subscriber |
//!
//! The default feature `server` builds the `saltgate` command. A library needs none of it:
//! turn default features off, and add `websocket` if [`Gate::serve`] should speak that transport.

// Much of the lower layers is there for the command or the database alone.
#![cfg_attr(not(all(feature = "server", feature = "postgres")), allow(dead_code, unused_imports))]

pub use api::{
    Admission, Answer, Applicant, Builder, Error, ErrorKind, Event, Events, Gate, Key, KeyState,
    MinionId, Outcome, Peer, Publication, Received, Reply, Request, Transport,
};
/// The release of `prometheus-client` whose registry [`Builder::metrics`] takes.
pub use prometheus_client;
pub use refusal::Refusal;

// Layer 0: no sockets, files, tasks or clock.
mod crypto;
mod dispatch;
mod fault;
mod handshake;
mod id;
mod outcome;
mod policy;
mod refusal;
mod subnet;
mod text;
mod wire;

// Layer 1: each owns one resource.
mod activity;
mod admission;
mod audit;
mod autosign;
mod core_dumps;
mod database;
#[cfg(feature = "server")]
mod draft;
mod enrolment;
mod events;
mod files;
mod metrics;
mod pool;
mod revoker;
mod secrets;
mod senders;
mod sightings;
#[cfg(feature = "server")]
mod sockets;
mod store;

// Layer 2: one sign-in, from start to finish.
mod gate;
#[cfg(feature = "server")]
mod history;

// Layer 3: sockets, and a stock master.
#[cfg(feature = "server")]
mod admin;
#[cfg(feature = "server")]
mod firewall;
#[cfg(feature = "server")]
mod redirect;
#[cfg(feature = "server")]
mod relay;
#[cfg(feature = "server")]
mod salt;
mod transport;
#[cfg(feature = "server")]
mod upstream;

// Layer 4: assembly.
mod api;
#[cfg(feature = "server")]
mod backup;
#[cfg(feature = "server")]
mod cli;
mod config;
#[cfg(feature = "server")]
mod doctor;
#[cfg(feature = "server")]
mod fsck;
#[cfg(all(feature = "postgres", feature = "server"))]
mod moving;
#[cfg(feature = "server")]
mod server;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;

/// What the project's own binaries, tests and benchmarks share. It changes without notice.
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod internal {
    pub use crate::cli::{main, write_manuals_if_asked};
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
    pub mod database {
        pub use crate::database::*;
    }
    pub mod history {
        pub use crate::history::{check_copy, copy_to};
        #[cfg(feature = "postgres")]
        pub use crate::history::{copy_in, copy_out};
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
