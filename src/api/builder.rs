//! From settings to a running gate.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use prometheus_client::registry::Registry;
use saltgate_core::node::{Node, Timekeeper};
use saltgate_core::requests::Opener;
use saltgate_core::sign_in::{HostRule, TestHooks};
use saltgate_core::tls::Tls;
use tokio::sync::Semaphore;

use super::gate::{Shared, blocking};
use super::metrics::HostMetrics;
use super::{Admission, Applicant, Error, Gate};
use crate::config::{Config, StoreUrl};

const DEFAULT_REQUEST_AGE: Duration = Duration::from_secs(300);
const SHARED_REQUEST_AGE: Duration = Duration::from_secs(3600);
const REQUEST_AGES: std::ops::RangeInclusive<u64> = 1..=366 * 86_400;

/// Sets a [`Gate`] up. What is not set has the daemon's default.
#[must_use]
pub struct Builder {
    state_dir: PathBuf,
    store: Option<String>,
    settings: String,
    auto_accept: Option<bool>,
    publish_port: Option<u16>,
    max_request_age: Duration,
    admission: Option<HostRule>,
    metrics: Option<HostMetrics>,
}

impl Gate {
    /// Starts to set up a gate whose master key and minion keys are in `state_dir`.
    ///
    /// The folder is the daemon's kind, so `saltgate key`, `import` and `fsck` work on it.
    pub fn builder(state_dir: impl Into<PathBuf>) -> Builder {
        Builder {
            state_dir: state_dir.into(),
            store: None,
            settings: String::new(),
            auto_accept: None,
            publish_port: None,
            max_request_age: DEFAULT_REQUEST_AGE,
            admission: None,
            metrics: None,
        }
    }
}

impl Builder {
    /// Keeps the minion keys, tokens and audit log in the PostgreSQL database at `url`, which is
    /// `postgres://USER@HOST:PORT/DATABASE`. All gates and daemons on it act as one, and each needs
    /// the same `master.pem` in a state folder of its own. It takes the feature `postgres`.
    ///
    /// The password comes from `store_password_file` in the [settings](Builder::settings), from
    /// the variable `SALTGATE_STORE_PASSWORD`, or from the URL. TLS is required and verified,
    /// unless the URL says `?sslmode=disable`.
    pub fn store(self, url: impl Into<String>) -> Self {
        Self { store: Some(url.into()), ..self }
    }

    /// The port that minions are sent to for jobs. The default is 4505.
    pub fn publish_port(self, port: u16) -> Self {
        Self { publish_port: Some(port), ..self }
    }

    /// Whether anyone who reaches the gate gets in under any free id, even one that was just
    /// deleted. The default is no.
    pub fn auto_accept(self, accept: bool) -> Self {
        Self { auto_accept: Some(accept), ..self }
    }

    /// How far a request's time may be from this host's clock, from a second to a year, or to an
    /// hour with a [database](Builder::store). The default is five minutes. A minion whose clock
    /// is further off can sign in, and no more.
    pub fn max_request_age(self, age: Duration) -> Self {
        Self { max_request_age: age, ..self }
    }

    /// Any of the gate's other settings, as the text of a `saltgate.toml`: autosign files, key
    /// sizes, rotation, threads, `[limits]` and `[tls]`. The builder's own methods outrank it.
    ///
    /// Those that only a daemon has, such as `listen`, `history`, `[log]` and `[hook]`, make
    /// [`Builder::build`] fail.
    pub fn settings(self, toml: impl Into<String>) -> Self {
        Self { settings: toml.into(), ..self }
    }

    /// Asks `rule` about each sign-in whose key is new or pending, or that brings a join token to
    /// replace another key. Unusable keys, and those that the settings stop, never reach it.
    ///
    /// Anyone who reaches the gate can cause a call, so it should be cheap. It may be asked
    /// several times about one key, and its future is dropped if the minion leaves or after
    /// 4.5 seconds; then nothing is stored. A rule that holds a clone of the gate keeps it alive.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// use saltgate::{Admission, Gate};
    ///
    /// let builder = Gate::builder(folder.path()).admission(|applicant| async move {
    ///     match applicant.grain("site") {
    ///         Some("lab") if applicant.address().is_loopback() => Admission::Accept,
    ///         _ => Admission::Abstain,
    ///     }
    /// });
    /// let gate = builder.build().await?;
    /// # Ok(()) }
    /// ```
    pub fn admission<F, A>(self, rule: F) -> Self
    where
        F: Fn(Applicant) -> A + Send + Sync + 'static,
        A: Future<Output = Admission> + Send + 'static,
    {
        let rule: HostRule = Arc::new(move |offer| {
            let admission = rule(Applicant::new(offer));
            Box::pin(async { Ok(admission.await.rule()) })
        });
        Self { admission: Some(rule), ..self }
    }

    /// Adds the gate's metrics to the host's registry, at once. Give each of several gates a
    /// sub-registry with a prefix of its own.
    pub fn metrics(self, registry: &mut Registry) -> Self {
        Self { metrics: Some(HostMetrics::register(registry)), ..self }
    }

    /// Opens the state folder, makes it and the master key if they are missing, and starts the
    /// gate's threads. It fails if another gate or a daemon has the folder.
    pub async fn build(self) -> Result<Gate, Error> {
        blocking(move || self.start()).await
    }

    /// The settings, under what the builder's own methods have set.
    fn config(&self) -> Result<Config, Error> {
        let mut config = Config::for_host(&self.settings).map_err(Error::invalid)?;
        config.state_dir = Some(self.state_dir.clone());
        let store = self.store.clone().map(StoreUrl::try_from).transpose();
        config.store = store.map_err(Error::invalid)?.or(config.store);
        config.auto_accept = self.auto_accept.unwrap_or(config.auto_accept);
        config.publish_port = self.publish_port.unwrap_or(config.publish_port);
        let faults = [
            (config.publish_port == 0, "publish_port: use 1 to 65535"),
            (
                !REQUEST_AGES.contains(&self.max_request_age.as_secs()),
                "max_request_age: use a second to a year",
            ),
            (
                config.store.is_some() && self.max_request_age > SHARED_REQUEST_AGE,
                "max_request_age: with a database, which keeps each request that long, use an hour at most",
            ),
            (
                config.open_mode && self.admission.is_some(),
                "open_mode would accept every key without asking the admission rule; remove one",
            ),
        ];
        let fault = faults.into_iter().find(|(applies, _)| *applies);
        fault.map_or(Ok(config), |(_, fault)| Err(Error::invalid(fault)))
    }

    fn start(self) -> Result<Gate, Error> {
        let config = self.config()?;
        config.joins().check_files().map_err(Error::invalid)?;
        let tls = config.tls.as_ref().map(Tls::load).transpose().map_err(Error::invalid)?;
        let metrics =
            self.metrics.unwrap_or_else(|| HostMetrics::register(&mut Registry::default()));
        let auth = config.start_auth(self.admission, metrics.common.clone(), TestHooks::default());
        let auth = auth.map_err(Error::unavailable)?;
        let opener = Opener::new(Arc::clone(&auth), self.max_request_age, metrics.requests.clone());
        let opener = Arc::new(opener);
        let node = Node::alone(auth.clone());
        let timekeeper = Timekeeper::start(&node, Some(Arc::clone(&opener)));
        let timekeeper = timekeeper.context("cannot start the thread that rotates keys");
        let shared = Arc::new(Shared {
            _timekeeper: timekeeper.map_err(Error::unavailable)?,
            node,
            auth,
            opener,
            pillar_turns: Semaphore::new(config.auth().rsa_threads).into(),
            config,
            tls,
            metrics,
            ports: Mutex::default(),
            serial: Arc::default(),
        });
        let _ = shared.metrics.gauges.gate.set(Arc::downgrade(&shared));
        Ok(Gate(shared))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("state_dir", &self.state_dir).finish_non_exhaustive()
    }
}
