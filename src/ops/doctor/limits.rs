//! Whether the kernel lets the whole fleet connect at once.

use anyhow::Context;
use rustix::process::{Resource, getrlimit};

use super::Notes;
use crate::config::{Config, RESERVED_DESCRIPTORS};
use crate::daemon::admin::status::Status;

/// However few the keys, there should be room for this many minions.
const SMALLEST_FLEET: usize = 1024;
/// The longest backlog that saltgate asks for.
const LONGEST_BACKLOG: usize = 65_535;

pub(super) fn descriptors(
    notes: &mut Notes,
    config: &Config,
    status: Option<&Status>,
    fleet: usize,
) -> anyhow::Result<()> {
    let (whose, limit) = match status {
        Some(status) => ("the daemon", status.descriptor_limit),
        None => ("a daemon started from here", getrlimit(Resource::Nofile).maximum),
    };
    let limit = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    let needed = fleet.max(SMALLEST_FLEET) + RESERVED_DESCRIPTORS;
    let cap = status.map_or(config.limits.connections, |status| status.max_connections);
    if limit < needed {
        let advised = (2 * needed).next_power_of_two();
        notes.warn(
            format_args!("{whose} may open {limit} files, and should have at least {needed}"),
            format_args!(
                "set LimitNOFILE={advised} in its unit, or `ulimit -Hn {advised}`, and restart it"
            ),
        );
    } else if cap < fleet {
        notes.warn(
            format_args!("{whose} holds {cap} connections at most, for {fleet} minions"),
            "raise limits.connections, and restart it",
        );
    }
    notes.ok_if_silent(format_args!("{whose} may open {limit} files, for {fleet} minions"));
    Ok(())
}

pub(super) fn backlog(notes: &mut Notes, fleet: usize) -> anyhow::Result<()> {
    let read = |name: &str| {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        anyhow::Ok(text.trim().parse()?)
    };
    judge_backlog(notes, fleet, read)
}

fn judge_backlog(
    notes: &mut Notes,
    fleet: usize,
    read: impl Fn(&str) -> anyhow::Result<usize>,
) -> anyhow::Result<()> {
    // With SYN cookies, the queue of half-open connections cannot overflow.
    let has_cookies = read("net.ipv4.tcp_syncookies").is_ok_and(|value| value > 0);
    let half_open = (!has_cookies).then_some("net.ipv4.tcp_max_syn_backlog");
    for name in ["net.core.somaxconn"].into_iter().chain(half_open) {
        let value = read(name)?;
        if value < fleet.clamp(SMALLEST_FLEET, LONGEST_BACKLOG) {
            notes.warn(
                format_args!("{name} is {value}, so in a storm some minions have to dial again"),
                format_args!("`sysctl -w {name}={LONGEST_BACKLOG}`, keep that in /etc/sysctl.d, and restart saltgate"),
            );
        } else {
            notes.ok(format_args!("{name} is {value}"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::{Level, Report};
    use super::*;

    #[test]
    fn a_backlog_is_judged_by_the_fleet_and_the_half_open_one_only_without_cookies() {
        let cases: [(_, _, _, &[Level]); 5] = [
            (10, 128, 1, &[Level::Warning]),
            (4096, 4096, 1, &[Level::Ok]),
            (4097, 4096, 1, &[Level::Warning]),
            (100_000, 65_535, 1, &[Level::Ok]),
            (10, 4096, 0, &[Level::Ok, Level::Warning]),
        ];
        for (fleet, backlog, cookies, expected) in cases {
            let read = |name: &str| match name {
                "net.core.somaxconn" => Ok(backlog),
                "net.ipv4.tcp_syncookies" => Ok(cookies),
                _ => Ok(128),
            };
            let mut report = Report::default();
            report.check("backlog", |notes| judge_backlog(notes, fleet, read));
            assert_eq!(report.0.iter().map(|it| it.level).collect::<Vec<_>>(), expected);
        }
    }
}
