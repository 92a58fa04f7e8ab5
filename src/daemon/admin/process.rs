//! The standard `process_*` metrics, read from `/proc` at each scrape, and dropped log lines.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use procfs_core::FromRead;
use procfs_core::process::Stat;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use rustix::process::{Resource, getrlimit};

/// A static, because the log starts before there is a registry of metrics.
pub static LOG_LINES_DROPPED: AtomicU64 = AtomicU64::new(0);

#[derive(Debug)]
pub(super) struct Process {
    /// Seconds since 1970.
    pub started: f64,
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
