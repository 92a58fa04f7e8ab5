//! What this machine allows, and what a process has used of it. Figures come from `/proc`.

use std::fs;
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::{Stat, Status};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::units::{self, count};

/// Linux's own range, for when the setting cannot be read.
const DEFAULT_PORTS: usize = 28_232;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    descriptors: usize,
    ports: usize,
}

impl Limits {
    /// Raises the descriptor limit as far as it goes without privilege.
    pub fn raise() -> Self {
        let hard = getrlimit(Resource::Nofile).maximum;
        // If this is refused, the limit read below is the old one, and `explain` says so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: hard, maximum: hard });
        let soft = getrlimit(Resource::Nofile).current.and_then(|soft| soft.try_into().ok());
        Self { descriptors: soft.unwrap_or(usize::MAX), ports: ports().unwrap_or(DEFAULT_PORTS) }
    }

    /// How many connections can be open at once.
    pub fn connections(self) -> usize {
        self.by_descriptors().min(self.by_ports()).max(1)
    }

    /// How many ports of one parity can be taken before the kernel's search for one slows down.
    pub fn ports_of_one_parity(self) -> usize {
        self.ports * 2 / 5
    }

    /// Why `wanted` connections at once are too many, if they are.
    pub fn explain(self, wanted: usize) -> Option<String> {
        let (limit, size, remedy) = if self.by_descriptors() <= self.by_ports() {
            ("descriptor limit", self.descriptors, "raise the hard limit (ulimit -Hn)")
        } else {
            ("local port range", self.ports, "widen net.ipv4.ip_local_port_range")
        };
        (wanted > self.connections()).then(|| {
            format!(
                "the {limit} of {} leaves room for {} connections at once, so minions arrive in \
                 waves; for {} at once, {remedy}",
                count(size),
                count(self.connections()),
                count(wanted),
            )
        })
    }

    /// A throwaway server inherits the limit and needs files too, hence the margin.
    fn by_descriptors(self) -> usize {
        self.descriptors.saturating_sub((self.descriptors / 10).max(64))
    }

    fn by_ports(self) -> usize {
        2 * self.ports_of_one_parity()
    }
}

fn ports() -> Option<usize> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().map(|end| end.parse::<usize>().ok());
    let (low, high) = (ends.next()??, ends.next()??);
    (high + 1).checked_sub(low)
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Usage {
    /// While the meter ran.
    pub cpu_seconds: f64,
    /// Resident, since the process started.
    pub peak_memory_bytes: u64,
}

/// Measures a process from now on.
pub struct Meter {
    pid: u32,
    cpu_before: Duration,
}

impl Meter {
    pub fn start(pid: u32) -> Option<Self> {
        Some(Self { pid, cpu_before: cpu_time(pid)? })
    }

    pub fn read(self) -> Option<Usage> {
        let cpu = cpu_time(self.pid)?.saturating_sub(self.cpu_before);
        let peak_kib = Status::from_file(format!("/proc/{}/status", self.pid)).ok()?.vmhwm?;
        Some(Usage { cpu_seconds: units::seconds(cpu), peak_memory_bytes: peak_kib * 1024 })
    }
}

/// User and system time of all of a process's threads.
fn cpu_time(pid: u32) -> Option<Duration> {
    let Stat { utime, stime, .. } = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    Some(Duration::from_millis((utime + stime) * 1000 / rustix::param::clock_ticks_per_second()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tighter_limit_is_the_one_explained() {
        let few_descriptors = Limits { descriptors: 20_000, ports: DEFAULT_PORTS };
        assert_eq!(few_descriptors.explain(18_000), None);
        assert!(few_descriptors.explain(18_001).unwrap().contains("ulimit"));
        let few_ports = Limits { descriptors: 1 << 20, ports: 1000 };
        assert_eq!(few_ports.connections(), 800);
        assert!(few_ports.explain(801).unwrap().contains("ip_local_port_range"));
        assert_eq!(Limits { descriptors: 20, ports: 1000 }.connections(), 1);
    }
}
