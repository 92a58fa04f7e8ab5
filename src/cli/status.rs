//! `saltgate status` and `saltgate events`, which ask the running daemon. `top` shares the wording.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use saltgate_core::mirror::MirrorStatus;
use saltgate_core::state::{Disk, Layout};
use saltgate_core::store::PendingKey;
use saltgate_core::telemetry::activity::{Latency, RECENT_SECONDS, Source};
use saltgate_postgres::masters::ListedMaster;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::front::Shadow;

use super::print::{counts, joined, roughly};
use super::{Common, Location, print_json};
use crate::daemon::admin::control;
use crate::daemon::admin::status::{Master, Status};
use crate::history::LockedOut;

/// How many sources and pending keys the text names.
const NAMED: usize = 5;

pub(super) fn run(arguments: &Common) -> anyhow::Result<()> {
    let status = ask(&arguments.location.resolve()?.state_dir())?;
    if arguments.json {
        print_json(&status)?;
    } else {
        let sources = status.sources.iter().take(NAMED).map(|source| {
            let Source { sign_ins, unaccepted, .. } = source;
            format!("{}: {sign_ins} lately, {unaccepted} not accepted", source_name(source))
        });
        let pending =
            status.pending.iter().take(NAMED).map(|PendingKey { id, address, .. }| {
                address.map_or_else(|| id.to_string(), |address| format!("{id} from {address}"))
            });
        let mut rows = summary(&status);
        rows.extend(["Noisiest", "", "", "", ""].into_iter().zip(sources));
        rows.extend(["Pending", "", "", "", ""].into_iter().zip(pending));
        rows.iter().try_for_each(|(name, text)| writeln!(io::stdout(), "{name:<12}{text}"))?;
    }
    if let Some(obstacle) = &status.obstacle {
        bail!("not ready: {}", shown(obstacle));
    }
    let faults = Vec::from_iter(status.faults.iter().map(|fault| shown(&fault.what).to_string()));
    ensure!(faults.is_empty(), "{}", faults.join("; "));
    let lease = status.master.and_then(|master| master.lease);
    if let Some(lease) = lease.filter(|lease| lease.locks_minions_out()) {
        bail!("port {} is held closed, since it has no lease; run `saltgate doctor`", lease.port);
    }
    Ok(())
}

pub(super) fn ask(state_dir: &Path) -> anyhow::Result<Status> {
    control::ask_status(&Disk::open_as_it_is(state_dir, Layout::Hashed)?)?
        .with_context(|| not_served(state_dir))
}

fn not_served(state_dir: &Path) -> String {
    format!(
        "no saltgate is serving the state folder {}; a program built on the library has no control \
         socket to ask",
        state_dir.display()
    )
}

/// A name and a line of text for each fact.
pub(super) fn summary(status: &Status) -> Vec<(&'static str, String)> {
    let Status { release, pid, connections, max_connections, queue, .. } = status;
    let locked_out = status.locked_out.as_ref().filter(|found| found.count > 0);
    let ready = match &status.shadow {
        _ if !status.faults.is_empty() => "FAULTY",
        _ if locked_out.is_some() => "ready, but accepted minions are LOCKED OUT",
        Some(shadow) if shadow.disagreed > 0 => "ready, but the master DISAGREES",
        _ => "ready",
    };
    let ready = (status.obstacle.as_deref())
        .map_or(ready.into(), |obstacle| format!("NOT READY: {}", shown(obstacle)));
    let (release, uptime) =
        (shown(release), roughly(Duration::from_secs(status.uptime_seconds as u64)));
    let listen = joined(&status.listen);
    let rate: f64 = status.per_second.values().sum();
    let latency = status.latency_seconds.map(|Latency { p50, p90, p99, max }| {
        let named = [("p50", p50), ("p90", p90), ("p99", p99), ("max", max)];
        joined(named.map(|(name, seconds)| format!("{name} {:.1} ms", seconds * 1000.0)))
    });
    let mut rows = vec![
        ("saltgate", format!("{ready}; release {release}, process {pid}, up {uptime}")),
        ("Port", format!("{listen}; {connections} of {max_connections} connections")),
        ("Rate", format!("{rate:.1} sign-ins a second{}", shares(&status.per_second, 1))),
        ("Latency", latency.unwrap_or(format!("no reply in the last {RECENT_SECONDS} s"))),
        ("Queue", format!("{queue} waiting")),
        ("Total", {
            let counts = status.sign_ins.iter().map(|(name, &n)| (name.clone(), n as f64));
            format!("{}{}", status.sign_ins.values().sum::<u64>(), shares(&counts.collect(), 0))
        }),
        ("Keys", status.keys.as_ref().map_or("cannot be counted".into(), counts)),
    ];
    if let Some(Master { address, unreachable, requests, passing, left, .. }) = &status.master {
        let reach = if *unreachable { ", UNREACHABLE" } else { "" };
        rows.push(("Master", format!("{address}{reach}; {requests} requests under way")));
        rows.extend(passing.iter().map(|why| ("", format!("it gets sign-ins: {}", shown(why)))));
        let some = left.iter().filter(|_| passing.is_none());
        rows.extend(some.map(|it| ("", format!("it gets some sign-ins: {}", shown(&it.what)))));
    }
    if let Some(MirrorStatus { master, unsent, behind, .. }) = &status.mirror {
        let text = format!(
            "{unsent} local changes are not sent yet, and {behind} ids are not compared yet"
        );
        rows.push(("Mirror", format!("this is {}; {text}", shown(master))));
    }
    for (place, master) in status.masters.iter().enumerate() {
        let ListedMaster { name, connected, unseen_seconds, missing } = master;
        let away =
            || format!("NOT CONNECTED for {}", roughly(Duration::from_secs(*unseen_seconds)));
        let missing = (*missing > 0).then(|| format!("; {missing} key files are MISSING there"));
        let state = if *connected { "connected".into() } else { away() };
        let text = format!("{}: {state}{}", shown(name), missing.unwrap_or_default());
        rows.push((if place == 0 { "Masters" } else { "" }, text));
    }
    let backlog = status.master.as_ref().and_then(|master| master.event_backlog);
    rows.extend(backlog.map(|count| ("Events", format!("{count} waiting for the master's bus"))));
    if let Some(Shadow { compared, disagreed, disagreements, .. }) = &status.shadow {
        rows.push(("Shadow", format!("{compared} sign-ins compared, {disagreed} disagreed")));
        rows.extend(disagreements.iter().map(|it| ("", it.to_string())));
    }
    if let Some(LockedOut { count, minions }) = locked_out {
        let text = format!("{count} of the accepted minions; see `saltgate minions --locked-out`");
        rows.push(("Locked out", text));
        rows.extend(minions.iter().take(NAMED).map(|it| ("", it.to_string())));
    }
    let lease = status.master.as_ref().and_then(|master| master.lease);
    rows.extend(lease.map(|lease| ("Lease", lease.to_string())));
    rows.extend(status.faults.iter().map(|fault| ("Fault", shown(&fault.what).to_string())));
    rows
}

/// The outcomes that have occurred, the commonest first.
fn shares(outcomes: &BTreeMap<String, f64>, decimals: usize) -> String {
    let mut shares: Vec<_> = outcomes.iter().filter(|(_, amount)| **amount > 0.0).collect();
    shares.sort_by(|a, b| b.1.total_cmp(a.1));
    let text = joined(shares.iter().map(|(name, n)| format!("{n:.decimals$} {}", shown(name))));
    if text.is_empty() { text } else { format!(" ({text})") }
}

pub(super) fn source_name(source: &Source) -> String {
    format!("{}{}", source.address, if source.address.is_ipv6() { "/64" } else { "" })
}

fn shown(text: &str) -> Escaped<'_> {
    Escaped(text.as_bytes())
}

pub(super) fn events(location: &Location) -> anyhow::Result<()> {
    let state_dir = location.resolve()?.state_dir();
    let events = control::subscribe(&Disk::open_state(&state_dir)?)?;
    let (mut events, mut line) = (events.with_context(|| not_served(&state_dir))?, String::new());
    // A daemon that stops may cut the last line short.
    while events.read_line(&mut line)? > 0 && line.ends_with('\n') {
        io::stdout().write_all(line.as_bytes())?;
        line.clear();
    }
    bail!("the daemon stopped")
}
