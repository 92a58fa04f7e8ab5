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
//! | Change the master's key | [`Gate::key_change`] |
//! | Follow what happens | [`Gate::events`], [`Builder::metrics`], and a `tracing` subscriber |
//!
//! The default feature `server` builds the `saltgate` command. A library needs none of it:
//! turn default features off, and add `websocket` if [`Gate::serve`] should speak that transport.

pub use api::{
    Admission, Answer, Applicant, Builder, Error, ErrorKind, Event, Events, Gate, Key, KeyChange,
    KeyState, MinionId, Outcome, Peer, Publication, Received, Reply, Request, Transport,
};
/// The release of `prometheus-client` whose registry [`Builder::metrics`] takes.
pub use prometheus_client;
pub use saltgate_proto::refusal::Refusal;

// The library.
#[warn(missing_docs)]
mod api;
mod config;
mod hook;

// The command.
#[cfg(feature = "server")]
mod cli;
#[cfg(feature = "server")]
mod daemon;
#[cfg(feature = "server")]
mod deployment;
#[cfg(feature = "server")]
mod history;
#[cfg(feature = "server")]
mod host;
#[cfg(feature = "server")]
mod ops;
#[cfg(feature = "server")]
mod redirect;
#[cfg(feature = "server")]
mod setup;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;

/// What the project's own binaries, tests and benchmarks share. It changes without notice.
#[cfg(feature = "server")]
#[doc(hidden)]
pub mod internal {
    pub use crate::cli::{main, write_manuals_if_asked};
    pub use crate::config::{Config, Limits, RelayTable};
    pub use crate::daemon::Server;

    pub mod history {
        pub use crate::history::{check_copy, copy_in, copy_out, copy_to};
    }
}
