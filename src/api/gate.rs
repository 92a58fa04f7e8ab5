//! The handle on a gate, and what lives as long as it does.

use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use saltgate_core::audit::Actor;
use saltgate_core::net::Port;
use saltgate_core::node::{Node, Timekeeper};
use saltgate_core::requests::Opener;
use saltgate_core::sign_in::Auth;
use saltgate_core::tls::Tls;
use saltgate_proto::crypto::Fingerprint;
use tokio::sync::Semaphore;

use super::Error;
use super::metrics::HostMetrics;
use crate::config::Config;

/// All of a Salt master's authentication: who gets in, who sent a request, and what only the
/// right minions can read.
///
/// Clones share one gate. Its futures need a Tokio runtime with timers, and
/// [`serve`](Gate::serve) needs I/O too. Any of them may be dropped at any point: a change that
/// has begun is finished, and one that has not is never made.
///
/// The gate has threads of its own, for RSA, for writing keys and for rotation. Dropping the last
/// clone stops them, and blocks until the work in their hands is done. To use the state folder again
/// at once, call [`close`](Gate::close): a cancelled request may hold it for a moment longer.
#[derive(Clone)]
pub struct Gate(pub(super) Arc<Shared>);

/// The fields are dropped in this order, which stops each thread before what it uses.
pub(super) struct Shared {
    pub(super) _timekeeper: Timekeeper,
    pub(super) node: Node,
    pub(super) auth: Arc<Auth>,
    pub(super) opener: Arc<Opener>,
    pub(super) config: Config,
    pub(super) tls: Option<Tls>,
    pub(super) metrics: HostMetrics,
    pub(super) ports: Mutex<Vec<Weak<Port>>>,
    /// Pillar is signed on the runtime's blocking threads, so that it never waits behind a storm.
    pub(super) pillar_turns: Arc<Semaphore>,
    /// The serial number of the last publication.
    pub(super) serial: Arc<tokio::sync::Mutex<u64>>,
}

impl Gate {
    /// What minions should have as `master_finger`, so that they trust no other master.
    ///
    /// During a [change](Gate::key_change) it is that of the key that minions are taken to.
    pub fn master_fingerprint(&self) -> String {
        let fingerprint = Fingerprint::of_file(self.auth().master().pub_key.as_bytes());
        fingerprint.map(|fingerprint| fingerprint.to_string()).unwrap_or_default()
    }

    /// Makes this gate's admission settings those of all gates and daemons on its database.
    ///
    /// The first to start records its own. One whose settings differ serves accepted minions, and
    /// leaves each new key pending. Without a database this is an error.
    pub async fn adopt_policy(&self) -> Result<(), Error> {
        let actor = Actor::this_user("library");
        self.blocking(move |auth| auth.adopt_policy(&actor).map_err(Error::unavailable)).await
    }

    /// Drops this clone without blocking, and waits until the gate has stopped and its state
    /// folder is free. That is once every other clone and [`Request`](crate::Request) is gone too.
    pub async fn close(self) {
        let stopped = self.auth().stopped();
        tokio::task::spawn_blocking(|| drop(self));
        stopped.await;
    }

    /// The part that signs minions in.
    pub(super) fn auth(&self) -> &Arc<Auth> {
        &self.0.auth
    }

    /// Runs `work` where it may block. Once begun, it ends whatever becomes of this future.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Auth) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let gate = self.clone();
        blocking(move || work(gate.auth())).await
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::unavailable)?
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state_dir = self.auth().store().disk().path();
        f.debug_struct("Gate").field("state_dir", &state_dir).finish_non_exhaustive()
    }
}
