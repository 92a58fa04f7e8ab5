//! How each connection is made: the password, TLS, and what every session is set to.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use rustls::RootCertStore;
use saltgate_core::os::files;
use saltgate_core::tls::{self, BadCertificate};
use saltgate_proto::text;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, Config, Connection, Error, Socket};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::remedy::{NoHost, explain};
use super::{DatabaseSettings, PASSWORD_VARIABLE};

const MAX_CA_BYTES: usize = 4 << 20;
/// Long enough to pass over a few hosts that do not answer.
pub(super) const FIRST_CONNECTION: Duration = Duration::from_secs(10);
/// The wait for one host, unless the URL has a `connect_timeout`.
const HOST_PATIENCE: Duration = Duration::from_secs(2);
/// If the server's host acknowledges no packet for this long, even slow work is given up.
const DEAD_PEER: Duration = Duration::from_secs(15);
/// With these, a commit is on disk whatever the server's default is, and a frozen node loses its
/// locks. No query plan is reused, since one that suits an empty table would scan a full one.
const SESSION: &str = "-c search_path=saltgate -c synchronous_commit=on -c lock_timeout=5s \
    -c idle_in_transaction_session_timeout=3s -c statement_timeout=0 -c jit=off \
    -c default_transaction_isolation=read\\ committed -c client_min_messages=warning \
    -c plan_cache_mode=force_custom_plan";
/// Whether those settings are in force. A pooler may drop them in silence.
pub(super) const SESSION_CHECK: &str = "SELECT current_setting('search_path') = 'saltgate' \
    AND current_setting('plan_cache_mode') = 'force_custom_plan'";

type Connecting<'a> =
    Pin<Box<dyn Future<Output = Result<(Client, JoinHandle<()>), Error>> + Send + 'a>>;

type Tls = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;

#[derive(Clone)]
pub(super) struct Connector {
    /// Never empty.
    pub hosts: Vec<Config>,
    /// The one that last took a connection, and is tried first.
    favourite: Arc<AtomicUsize>,
    /// Why each host last failed, unless it said nothing.
    failures: Arc<Mutex<Vec<Option<String>>>>,
    /// How often a connection has been asked for.
    pub attempts: Arc<AtomicUsize>,
    tls: MakeRustlsConnect,
    /// Drives every connection, so that none depends on a thread that may be waiting for it.
    pub runtime: Handle,
}

impl Connector {
    pub(super) fn new(settings: &DatabaseSettings, runtime: Handle) -> anyhow::Result<Self> {
        let file = settings.password_file.as_deref();
        let password = files::secret("store_password_file", file, PASSWORD_VARIABLE)?;
        let urls = &settings.url.for_driver;
        // However long the URL would wait, every host must get its turn.
        let longest = FIRST_CONNECTION / u32::try_from(urls.len().max(1))?;
        let hosts = urls.iter().map(|url| host(url, password.as_ref(), longest));
        let hosts = hosts.collect::<Result<Vec<_>, _>>()?;
        let ssl_mode = hosts.first().context("its URL names no host")?.get_ssl_mode();
        let roots = match settings.ca_file.as_ref().or(settings.url.ca_file.as_ref()) {
            _ if ssl_mode == SslMode::Disable => RootCertStore::empty(),
            Some(path) => {
                let load = || {
                    tls::authorities(&files::read(path, MAX_CA_BYTES)?.bytes, BadCertificate::Fail)
                };
                load().with_context(|| format!("store_ca_file {}", path.display()))?
            }
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                roots
            }
        };
        Ok(Self {
            favourite: Arc::default(),
            failures: Arc::new(vec![None; hosts.len()].into()),
            attempts: Arc::default(),
            tls: MakeRustlsConnect::new(tls::client::trusting(roots)?.with_no_client_auth()),
            hosts,
            runtime,
        })
    }

    /// Names why each host took no connection. The driver's error is only about the last host.
    pub(super) fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        if self.hosts.len() == 1 {
            return error;
        }
        let failures = self.failures.lock();
        let each = self.hosts.iter().zip(failures.iter()).map(|(host, failure)| {
            format!("{}: {}", name(host), failure.as_deref().unwrap_or("it does not answer"))
        });
        NoHost(each.collect()).into()
    }

    /// Connects to the first host that takes writes. The caller limits the wait for the last.
    pub(super) async fn open(&self) -> Result<(Client, Connection<Socket, Tls>), Error> {
        let mut connecting = pin!(async {
            let (first, count) = (self.favourite.load(Relaxed), self.hosts.len());
            self.attempts.fetch_add(1, Relaxed);
            let connect = async |turn: usize| {
                let place = (first + turn) % count;
                self.failures.lock()[place] = None;
                let open = self.hosts[place].connect(self.tls.clone()).await;
                self.failures.lock()[place] = open.as_ref().err().map(|error| explain(error));
                open.inspect(|_| self.favourite.store(place, Relaxed))
            };
            // The driver's own timeout would not pass over a host that connects and says nothing.
            for turn in 0..count - 1 {
                let patience = self.hosts[(first + turn) % count].get_connect_timeout();
                if let Ok(Ok(open)) =
                    timeout(*patience.unwrap_or(&HOST_PATIENCE), connect(turn)).await
                {
                    return Ok(open);
                }
            }
            connect(count - 1).await
        });
        std::future::poll_fn(|context| {
            let _sockets_and_timers = self.runtime.enter();
            connecting.as_mut().poll(context)
        })
        .await
    }
}

impl deadpool_postgres::Connect for Connector {
    fn connect(&self, _: &Config) -> Connecting<'_> {
        Box::pin(async {
            let (client, connection) = self.open().await?;
            Ok((client, self.runtime.spawn(async { drop(connection.await) })))
        })
    }
}

fn name(config: &Config) -> String {
    let host = match config.get_hosts().first() {
        Some(Host::Tcp(name)) => name.clone(),
        Some(Host::Unix(folder)) => folder.display().to_string(),
        None => config.get_hostaddrs().iter().map(ToString::to_string).collect(),
    };
    let port = config.get_ports().first().unwrap_or(&5432);
    format!("{} port {port}", text::Escaped(host.as_bytes()))
}

fn host(url: &str, password: Option<&files::Secret>, longest: Duration) -> anyhow::Result<Config> {
    let mut config: Config =
        url.parse().map_err(|_| anyhow!("a value in its URL cannot be used"))?;
    if let Some(password) = password {
        config.password(&*password.bytes);
    }
    if config.get_application_name().is_none() {
        config.application_name("saltgate");
    }
    let patience = config.get_connect_timeout().map_or(HOST_PATIENCE, |&asked| asked.min(longest));
    config
        .options(SESSION)
        // A standby may be behind, and so may still show a revoked key as accepted.
        .target_session_attrs(TargetSessionAttrs::ReadWrite)
        .connect_timeout(patience)
        .keepalives_idle(DEAD_PEER / 3)
        .keepalives_interval(DEAD_PEER / 3)
        .tcp_user_timeout(DEAD_PEER);
    Ok(config)
}
