//! `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, getrlimit};
use saltgate_core::net::Port;
use saltgate_core::node::Node;
use saltgate_core::state::Folder;
use saltgate_core::store::KeyCount;
use tokio::net::{TcpListener, TcpStream};

const MAX_CLIENTS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 * 1024;
/// The time allowed for a connection, which carries one request.
const DEADLINE: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What the routes report on.
pub struct Monitor {
    registry: Registry,
    node: Node,
    port: Arc<Port>,
    key_counts: Mutex<[KeyCount; 4]>,
}

impl Monitor {
    /// Reports `registry`, which holds the node's metrics, and those of the process.
    pub fn new(mut registry: Registry, node: Node, port: Arc<Port>) -> Arc<Self> {
        let started = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        registry.register_collector(Box::new(Process { started }));
        let key_counts = Mutex::new(Folder::ALL.map(KeyCount::new));
        Arc::new(Self { registry, node, port, key_counts })
    }

    /// Answers requests until this future is dropped.
    pub async fn serve(self: Arc<Self>, listener: Arc<TcpListener>) {
        let serve = |(stream, _)| Arc::clone(&self).connection(stream);
        super::serve_bounded(MAX_CLIENTS, || listener.accept(), serve).await;
    }

    async fn connection(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|request| {
            let response = self.respond(request.method(), request.uri().path());
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let mut server = http1::Builder::new();
        server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
        let serving = server.serve_connection(TokioIo::new(stream), service);
        let _ = tokio::time::timeout(DEADLINE, serving).await;
    }

    fn respond(&self, method: &Method, path: &str) -> Response<String> {
        const PLAIN: &str = "text/plain; charset=utf-8";
        let plain = |status, body: &str| (status, PLAIN, format!("{body}\n"));
        let (status, kind, body) = match path {
            _ if ![Method::GET, Method::HEAD].contains(method) => {
                plain(StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            "/metrics" => (StatusCode::OK, OPEN_METRICS, self.metrics()),
            "/healthz" => plain(StatusCode::OK, "ok"),
            "/readyz" => match self.obstacle() {
                None => plain(StatusCode::OK, "ready"),
                Some(obstacle) => plain(StatusCode::SERVICE_UNAVAILABLE, obstacle),
            },
            _ => plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }

    fn obstacle(&self) -> Option<&'static str> {
        if self.port.connections().is_draining() {
            return Some("stopping");
        }
        self.node.holder.obstacle()
    }

    fn metrics(&self) -> String {
        self.node.set_gauges([self.port.connections()].into_iter(), &mut self.key_counts.lock());
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}

/// A static, because the log starts before there is a registry of metrics.
pub static LOG_LINES_DROPPED: AtomicU64 = AtomicU64::new(0);

/// The standard `process_*` metrics, read from `/proc` at each scrape, and dropped log lines.
#[derive(Debug)]
struct Process {
    /// Seconds since 1970.
    started: f64,
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let stat = Stat::from_file("/proc/self/stat").ok();
        // The listing's own descriptor is not counted.
        let open = std::fs::read_dir("/proc/self/fd").ok().map(|all| all.count() as f64 - 1.0);
        let most = getrlimit(Resource::Nofile).current.map(|limit| limit as f64);
        let resident = stat.as_ref().map(|it| it.rss as f64 * rustix::param::page_size() as f64);
        let gauges = [
            ("process_open_fds", "Open file descriptors.", open),
            ("process_max_fds", "The limit on open file descriptors.", most),
            ("process_resident_memory_bytes", "Resident memory.", resident),
            ("process_threads", "Threads.", stat.as_ref().map(|it| it.num_threads as f64)),
            ("process_start_time_seconds", "When serving began, since 1970.", Some(self.started)),
        ];
        for (name, help, value) in gauges {
            value.map(|value| put(&mut encoder, name, help, ConstGauge::new(value))).transpose()?;
        }
        if let Some(Stat { utime, stime, .. }) = stat {
            let seconds = (utime + stime) as f64 / rustix::param::clock_ticks_per_second() as f64;
            put(&mut encoder, "process_cpu_seconds", "CPU time used.", ConstCounter::new(seconds))?;
        }
        let dropped = ConstCounter::new(LOG_LINES_DROPPED.load(Ordering::Relaxed));
        put(&mut encoder, "saltgate_log_lines_dropped", "Log lines that nothing read.", dropped)
    }
}

fn put(
    encoder: &mut DescriptorEncoder<'_>,
    name: &str,
    help: &str,
    metric: impl EncodeMetric,
) -> fmt::Result {
    metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
}
