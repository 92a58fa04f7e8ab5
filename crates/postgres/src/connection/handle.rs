//! The open database: a small pool, a thread that drives its connections, and ways to use them.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use deadpool_postgres::{Client, Manager, ManagerConfig, Pool, PoolError, Transaction};
use saltgate_core::state::{Member, StoreError};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Row};

use super::connector::{Connector, FIRST_CONNECTION, SESSION_CHECK};
use super::remedy::{NoHost, SETTINGS_LOST, explain};
use super::{DatabaseSettings, StoreUrl, schema};

/// How long ordinary work may take, with its wait for a connection.
pub const PATIENCE: Duration = Duration::from_secs(5);
const SLOW_PATIENCE: Duration = Duration::from_secs(3600);
/// How many rows of a long result are in memory at once.
const PAGE: i32 = 4096;
/// The most pooled connections. A node has one more, which listens.
const CONNECTIONS: usize = 6;
/// The class of the advisory locks that the view `serving` shows.
const SERVING: i32 = i32::from_be_bytes(*b"salt");
pub const NO_ANSWER: &str = "the database does not answer";

/// A database whose schema is this release's.
pub struct Database {
    url: StoreUrl,
    /// The random name that it got with its schema. A dump carries it along.
    pub(crate) identity: String,
    /// The random number under which this handle is in the view `serving`, while it listens.
    pub(crate) node: i32,
    /// The master that this host's state folder is in front of, if that shares the database.
    pub(crate) member: OnceLock<Member>,
    connector: Connector,
    pool: Pool,
    _driver: Driver,
}

/// A connection of its own, since a pooled one would discard notifications.
pub struct Listener {
    pub client: tokio_postgres::Client,
    /// Rung at each notification, and when the connection ends.
    pub bell: Arc<Notify>,
    _connection: JoinSet<()>,
}

struct Driver(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Database {
    /// Connects, and makes or migrates the schema. It blocks.
    pub fn open(settings: &DatabaseSettings) -> anyhow::Result<Arc<Self>> {
        Self::open_as_of(settings, &[])
    }

    /// The same, but a database without the schema is an error, and stays empty for a restore.
    pub fn open_existing(settings: &DatabaseSettings) -> anyhow::Result<Arc<Self>> {
        Self::connect(settings, &[], false)
    }

    /// As [`Database::open`] in a release whose schema has these `later` steps. Tests are that release.
    pub fn open_as_of(settings: &DatabaseSettings, later: &[&[&str]]) -> anyhow::Result<Arc<Self>> {
        Self::connect(settings, later, true)
    }

    /// The database that has `identity`. Nothing is asked of it yet, so it may be down. Call
    /// [`Database::greet`] before it is used.
    pub(crate) fn expecting(
        settings: &DatabaseSettings,
        identity: String,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { identity, ..Self::unconnected(settings)? }))
    }

    fn connect(
        settings: &DatabaseSettings,
        later: &[&[&str]],
        may_make: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let database = Self::unconnected(settings)?;
        let identity = database.greet(later, may_make)?;
        Ok(Arc::new(Self { identity, ..database }))
    }

    fn unconnected(settings: &DatabaseSettings) -> anyhow::Result<Self> {
        let url = settings.url.clone();
        let (driver, runtime) = Driver::start().context("cannot start the database's thread")?;
        let connector = Connector::new(settings, runtime).with_context(|| url.to_string())?;
        let config = connector.hosts[0].clone();
        let manager = Manager::from_connect(config, connector.clone(), ManagerConfig::default());
        let pool = Pool::builder(manager).max_size(CONNECTIONS).build()?;
        let (node, (identity, member)) = (rand::random_range(1..=i32::MAX), Default::default());
        Ok(Self { url, identity, node, member, connector, pool, _driver: driver })
    }

    /// Whether the database has saltgate's schema. It makes none.
    pub fn is_set_up(settings: &DatabaseSettings) -> anyhow::Result<bool> {
        let database = Self::unconnected(settings)?;
        let look = database.within(FIRST_CONNECTION, async |client| schema::version(client).await);
        Ok(database.block_on(look)?.is_some_and(|version| version > 0))
    }

    /// Checks a first connection, brings the schema up to date, and gives the identity. It blocks.
    pub(crate) fn greet(&self, later: &[&[&str]], may_make: bool) -> Result<String, StoreError> {
        self.block_on(self.within(FIRST_CONNECTION, async |client| {
            let has_settings: bool =
                client.query_typed_one(SESSION_CHECK, &[]).await?.try_get(0)?;
            ensure!(has_settings, SETTINGS_LOST);
            Ok(())
        }))?;
        self.run_slow(async |client| schema::bring_up_to_date(client, later, may_make).await)
    }

    /// The name of this host's master, if that shares the database.
    pub fn master_name(&self) -> Option<&str> {
        self.member.get().map(|member| member.name.as_str())
    }

    pub fn url(&self) -> &StoreUrl {
        &self.url
    }

    /// Does `work` on a connection, within [`PATIENCE`]. After an error, a commit may still stand.
    pub async fn call<T>(
        &self,
        work: impl AsyncFnOnce(&mut Client) -> anyhow::Result<T>,
    ) -> Result<T, StoreError> {
        self.within(PATIENCE, work).await
    }

    /// The same, for a thread that may block.
    pub fn run<T>(
        &self,
        work: impl AsyncFnOnce(&mut Client) -> anyhow::Result<T>,
    ) -> Result<T, StoreError> {
        self.block_on(self.call(work))
    }

    /// The same, for work that grows with the fleet, and may pause inside a transaction.
    pub fn run_slow<T>(
        &self,
        work: impl AsyncFnOnce(&mut Client) -> anyhow::Result<T>,
    ) -> Result<T, StoreError> {
        self.block_on(self.within(SLOW_PATIENCE, async |client| {
            let unhurried = "SET lock_timeout = 0; SET idle_in_transaction_session_timeout = '60s'";
            timeout(PATIENCE, client.batch_execute(unhurried)).await.map_err(no_answer)??;
            let result = work(client).await?;
            client.batch_execute("RESET ALL").await?;
            Ok(result)
        }))
    }

    /// Waits for a future on any thread, even one of another runtime.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let _timers = self.runtime().enter();
        pollster::block_on(tokio::task::unconstrained(future))
    }

    /// For tasks that live as long as the database is open. They must not block.
    pub fn runtime(&self) -> &Handle {
        &self.connector.runtime
    }

    /// Connects, and listens for the notice that each change to the keys gives.
    pub async fn listen(&self) -> anyhow::Result<Listener> {
        // If the last listener was cut off, so were these, and each would cost someone a wait.
        self.pool.retain(|_, _| false);
        let connecting = timeout(FIRST_CONNECTION, self.connector.open());
        let connected = connecting.await.map_err(no_answer).and_then(|open| Ok(open?));
        let (client, mut connection) = connected.map_err(|error| self.connector.blame(error))?;
        let (bell, mut task) = (Arc::new(Notify::new()), JoinSet::new());
        let ringer = Arc::clone(&bell);
        let drive = async move {
            while let Some(Ok(message)) =
                std::future::poll_fn(|context| connection.poll_message(context)).await
            {
                if matches!(message, AsyncMessage::Notification(_)) {
                    ringer.notify_one();
                }
            }
            ringer.notify_one();
        };
        task.spawn_on(drive, self.runtime());
        // Its few queries are planned once, perhaps while the tables are still small. The server
        // must notice a host that has vanished, or that would count as serving for hours.
        let setup = format!(
            "SET enable_seqscan = off; SET plan_cache_mode = auto;
            SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 5; SET tcp_user_timeout = '15s';
            SELECT pg_advisory_lock_shared({SERVING}, {}); LISTEN saltgate",
            self.node
        );
        timeout(PATIENCE, client.batch_execute(&setup)).await.map_err(no_answer)??;
        // One that was in use meanwhile may still lead to a primary that has been retired.
        self.pool.retain(|_, _| false);
        Ok(Listener { client, bell, _connection: task })
    }

    /// An error that names this database, with a remedy if one is known.
    pub fn error(&self, cause: impl Into<anyhow::Error>) -> StoreError {
        let cause = cause.into();
        let hosts = cause.downcast_ref::<NoHost>().map(NoHost::to_string);
        let message = hosts.unwrap_or_else(|| explain(cause.as_ref()));
        StoreError::at(self.url.to_string(), io::Error::other(message))
    }

    /// As [`Database::call`], with another limit.
    pub async fn within<T>(
        &self,
        patience: Duration,
        work: impl AsyncFnOnce(&mut Client) -> anyhow::Result<T>,
    ) -> Result<T, StoreError> {
        let (mut held, attempts) = (None, self.connector.attempts.load(Relaxed));
        let attempt = async {
            let client = timeout(FIRST_CONNECTION, self.pool.get()).await.map_err(no_answer)?;
            let client = client.map_err(|error| match error {
                PoolError::Backend(error) => error.into(),
                error => anyhow!(error),
            })?;
            work(held.insert(client)).await
        };
        let result = timeout(patience, attempt).await.map_err(no_answer).and_then(|result| result);
        result.map_err(|error| {
            let is_connecting = held.is_none() && self.connector.attempts.load(Relaxed) != attempts;
            let error = if is_connecting { self.connector.blame(error) } else { error };
            // It may be stuck, or inside a transaction.
            drop(held.map(Client::take));
            self.error(error)
        })
    }
}

pub fn no_answer(_: tokio::time::error::Elapsed) -> anyhow::Error {
    anyhow!(NO_ANSWER)
}

impl Driver {
    fn start() -> io::Result<(Self, Handle)> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(2)
            .enable_all()
            .build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = std::thread::Builder::new().name("database".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
            // A lookup of a name cannot be cancelled.
            runtime.shutdown_background();
        })?;
        Ok((Self(Some((stop, thread))), handle))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // One of the thread's own tasks may hold the last handle.
            if thread.thread().id() != std::thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}

/// Calls `visit` with each row of a query, in order.
pub async fn each_result(
    transaction: &Transaction<'_>,
    query: &str,
    values: &[&(dyn ToSql + Sync)],
    mut visit: impl FnMut(&Row) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let portal = transaction.bind(query, values).await?;
    loop {
        let page = transaction.query_portal(&portal, PAGE).await?;
        if page.is_empty() {
            return Ok(());
        }
        page.iter().try_for_each(&mut visit)?;
    }
}

/// Wraps `work` in a transaction, which is committed only if `work` succeeds.
pub fn in_transaction<T>(
    work: impl AsyncFnOnce(&Transaction<'_>) -> anyhow::Result<T>,
) -> impl AsyncFnOnce(&mut Client) -> anyhow::Result<T> {
    async move |client: &mut Client| {
        let transaction = client.transaction().await?;
        let result = work(&transaction).await?;
        transaction.commit().await?;
        Ok(result)
    }
}

/// Puts `question` to the task that reads `inbox`. `None` if no answer comes within `patience`.
pub async fn ask_task<Q, A>(
    inbox: &mpsc::Sender<(Q, oneshot::Sender<A>)>,
    question: Q,
    patience: Duration,
) -> Option<A> {
    let (answer, answered) = oneshot::channel();
    let asking = async {
        inbox.send((question, answer)).await.ok()?;
        answered.await.ok()
    };
    timeout(patience, asking).await.ok().flatten()
}
