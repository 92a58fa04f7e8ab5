//! The request ports: that minions find saltgate, and that no other host bypasses it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Context;
use saltgate_proto::text::{Escaped, shell_path};
use saltgate_stock_master::front::Mode;
use saltgate_stock_master::settings::OtherTransport;
use saltgate_stock_master::settings::paths::is_set_up;
use saltgate_stock_master::{Conflict, Engine};

use super::Notes;
use crate::config::Config;
use crate::daemon::admin::status::Status;
use crate::host::runtime::block_on;
use crate::host::sockets::PortUse;
use crate::redirect::{self, Lease, LeaseState};
use crate::setup::{BootUnit, PortCloser, Ports, is_loopback};

/// Whether a master is on this host, or is named, and `salt-setup` has yet to prepare it.
pub(super) fn awaits_set_up(notes: &mut Notes, config: &Config) -> bool {
    let usual = Path::new("/etc/salt");
    let is_alone = config.store.is_some() || config.upstream.is_some();
    let found = (!is_alone && usual.join("master").exists()).then_some(usual);
    let etc = config.salt_config.as_deref().or(found);
    let Some(etc) = etc.filter(|etc| !is_set_up(etc)) else { return false };
    let alone = match config.salt_config {
        Some(_) => "",
        None => "; for saltgate alone, check --state-dir, or run `saltgate serve` once",
    };
    notes.problem(
        format_args!("the master in {} is not set up for saltgate", Escaped::path(etc)),
        format_args!("run `{}`{alone}", set_up(etc)),
    );
    true
}

/// The port that minions use, in front of the stock master in `etc`.
pub(super) fn front(
    notes: &mut Notes,
    config: &Config,
    etc: &Path,
    daemon: Option<&Status>,
) -> anyhow::Result<()> {
    let ports = Ports::read(etc)?;
    let Some(moved) = ports.moved_to else {
        redirected(notes, config, etc, &ports, daemon);
        return Ok(());
    };
    let public = ports.public();
    let Some(daemon) = daemon else {
        notes.problem(
            format_args!(
                "the master has moved to port {moved} and saltgate is not running, so no minion \
                 can sign in or return a job on port {public}"
            ),
            format_args!(
                "start saltgate (`systemctl start saltgate`), or run `{} --undo` and restart the \
                 master",
                set_up(etc)
            ),
        );
        return Ok(());
    };
    let listen = listed(&daemon.listen);
    if daemon.listen.iter().any(|address| address.port() == public) {
        notes.ok(format_args!("minions use port {public}, and saltgate listens on {listen}"));
    } else if !config.proxy_protocol_from.is_empty() || !PortUse::of(public)?.listeners.is_empty() {
        notes.warn(
            format_args!("minions use port {public}, but saltgate listens on {listen}"),
            format_args!("unless a load balancer sends them on, have saltgate listen on {public}"),
        );
    } else {
        notes.problem(
            format_args!(
                "minions use port {public}, where nothing listens; saltgate is on {listen}"
            ),
            "correct --listen, the setting `listen`, or ListenStream in saltgate.socket",
        );
    }
    Ok(())
}

/// While the master keeps the minions' port, only a redirect brings them to saltgate.
fn redirected(
    notes: &mut Notes,
    config: &Config,
    etc: &Path,
    ports: &Ports,
    daemon: Option<&Status>,
) {
    let port = ports.masters();
    let on = daemon.map_or("is not running".into(), |it| format!("is on {}", listed(&it.listen)));
    if is_loopback(&ports.own.interface) && !redirect::is_running(port) {
        return notes.ok(format_args!("the master keeps port {port}; saltgate {on}"));
    }
    let (lease, engine) = (Lease::of(port), Engine::connect(&ports.own.sock_dir).ok());
    let conflict = Conflict::find(&config.rules(), &ports.own, engine.as_ref());
    let (what, remedy) = match lease.state {
        LeaseState::Active => (format!("the redirect of port {port} has its lease"), String::new()),
        LeaseState::Lapsed => (
            format!("the redirect of port {port} has no lease"),
            match daemon {
                Some(_) => "see the log of `saltgate redirect`".into(),
                None => "start saltgate (`systemctl start saltgate`)".into(),
            },
        ),
        LeaseState::Stopped => (
            format!("`saltgate redirect` is not running for port {port}"),
            format!(
                "start it with `systemctl enable --now saltgate-redirect`, or as root with \
                 `saltgate redirect --salt-config {}`",
                shell_path(etc)
            ),
        ),
    };
    if lease.state == LeaseState::Active {
        notes.ok(format_args!("{what}; saltgate {on}"));
    } else if lease.locks_minions_out() {
        let fate = "so the port is held closed, and no minion can sign in or return a job";
        notes.problem(format_args!("{what}, {fate}; saltgate {on}"), remedy);
    } else {
        notes.warn(format_args!("{what}, so all minions go to the master; saltgate {on}"), remedy);
    }
    let why = conflict.map(|it| (it.to_string(), it.remedy())).or_else(|| {
        let unnamed = "saltgate could stop a key that the master would accept by itself";
        let remedy = "move the master's own accepts, and those of its reactor, into saltgate";
        lease.lapse_closes_port.then(|| (unnamed.into(), remedy))
    });
    if let Some((why, remedy)) = why {
        let is_now = lease.lapse_closes_port
            || config.mode == Mode::Answer && lease.state == LeaseState::Stopped;
        let when = if is_now { "" } else { "once saltgate answers sign-ins, " };
        let what = format!("{when}a lapsed lease holds port {port} closed, because {why}");
        notes.warn(what, remedy);
    }
}

/// Each request port of the stock master in `etc`.
pub(super) fn back(notes: &mut Notes, etc: &Path) -> anyhow::Result<()> {
    let ports = Ports::read(etc)?;
    for other in &ports.own.other_transports {
        match is_loopback(&other.interface) {
            true => notes.warn(other, OtherTransport::REMEDY),
            false => notes.problem(other, OtherTransport::REMEDY),
        }
    }
    let port = ports.masters();
    let mut usage = PortUse::of(port)?;
    // A master is judged by where it listens, and by where it will after its next start.
    let interface = ports.own.interface.trim_matches(['[', ']']);
    if !is_loopback(interface) {
        usage.listeners.push(interface.parse().unwrap_or(IpAddr::from([0; 4])));
    }
    let Some(address) = usage.listeners.iter().find(|address| !address.is_loopback()) else {
        notes.ok(format_args!("the master's port {port} is on loopback only"));
        return Ok(());
    };
    let subject = format!("the master's port {port} is on {address}");
    if ports.moved_to.is_some() {
        return moved(notes, etc, &ports, &usage, &subject);
    }
    let what = format!("{subject}, so minions that are not redirected bypass saltgate's rules");
    if redirect::is_running(port) {
        notes.ok(format_args!("{what}; it must stay open while minions use it"));
    } else {
        let remedy = "leave it open while minions use it, and start `saltgate redirect`";
        notes.warn(what, remedy);
    }
    Ok(())
}

fn moved(
    notes: &mut Notes,
    etc: &Path,
    ports: &Ports,
    usage: &PortUse,
    subject: &str,
) -> anyhow::Result<()> {
    let (port, closer, set_up) = (ports.masters(), PortCloser::of(etc)?, set_up(etc));
    if ports.has_own_firewall {
        match strangers(port, usage) {
            Some(what) => notes.problem(
                what,
                format_args!("close it in your firewall, or run `{set_up} --firewall saltgate`"),
            ),
            None => notes.ok(format_args!("{subject}; you have said that your firewall closes it")),
        }
        return Ok(());
    }
    let remedy = match ports.exposed() {
        Some(_) => format!(
            "as root and with nftables installed, run `{set_up}`; add `--firewall own` if a \
             firewall of yours closes the port"
        ),
        None => "restart the master, whose files put it on loopback".into(),
    };
    let ipv6_too = usage.listeners.iter().any(IpAddr::is_ipv6);
    match block_on(closer.closed_by(port, ipv6_too)) {
        Ok(Some(by)) => {
            notes.ok(format_args!("{subject}, and {by} closes it to other hosts"));
            if let Some(unit) = BootUnit::of(&closer).filter(|unit| !unit.is_enabled()) {
                let what = format!("{} is not set up to close it at the next boot", unit.name);
                notes.warn(what, remedy);
            }
        }
        Ok(None) => notes.problem(
            format_args!("{subject} and is open to other hosts, which can bypass saltgate"),
            remedy,
        ),
        Err(error) => notes.problem(
            format_args!(
                "{subject} and may be open to other hosts, which could bypass saltgate: {error:#}"
            ),
            format_args!("only root can read the rules; if they leave it open, then {remedy}"),
        ),
    }
    Ok(())
}

/// The port of a master that is not Salt's own.
pub(super) fn upstream(notes: &mut Notes, address: &str) -> anyhow::Result<()> {
    let port = address.rsplit(':').next().and_then(|port| port.parse().ok());
    let port = port.context("upstream is not HOST:PORT")?;
    let mut usage = PortUse::of(port)?;
    usage.listeners.extend(address.parse::<SocketAddr>().map(|address| address.ip()));
    let close = format!(
        "close it to other hosts: in the master's input chain, put \
         `iifname != \"lo\" tcp dport {port} drop`"
    );
    if let Some(what) = strangers(port, &usage) {
        notes.problem(what, close);
    } else if let Some(address) = usage.listeners.iter().find(|address| !address.is_loopback()) {
        let what = format!(
            "port {port} is on {address}, so only a firewall keeps others from bypassing \
             saltgate, and none is checked here"
        );
        notes.warn(what, close);
    } else if usage.listeners.is_empty() {
        notes.warn(format_args!("nothing on this host listens on port {port}"), close);
    } else {
        notes.ok(format_args!("port {port} is on loopback only"));
    }
    Ok(())
}

fn strangers(port: u16, usage: &PortUse) -> Option<String> {
    let (count, example) = usage.strangers?;
    Some(format!(
        "port {port} has connections from other hosts, which bypass saltgate: {count}, one from \
         {example}"
    ))
}

fn listed(addresses: &[SocketAddr]) -> String {
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// The command that prepares the master in `etc`.
pub(super) fn set_up(etc: &Path) -> String {
    format!("saltgate salt-setup --salt-config {}", shell_path(etc))
}
