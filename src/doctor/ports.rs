//! The request ports: that minions find saltgate, and that no other host goes round it.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Context;

use super::Notes;
use crate::admin::status::Status;
use crate::config::Config;
use crate::firewall::block_on;
use crate::redirect;
use crate::salt::settings::OtherTransport;
use crate::salt::setup::{BootUnit, Closer, Ports, is_loopback};
use crate::sockets::PortUse;
use crate::text::shell_word;

/// The port that minions use, in front of the stock master in `etc`.
pub(super) fn front(
    notes: &mut Notes,
    config: &Config,
    etc: &Path,
    daemon: Option<&Status>,
) -> anyhow::Result<()> {
    let ports = Ports::read(etc)?;
    let Some(moved) = ports.moved_to else {
        redirected(notes, etc, &ports, daemon);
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
fn redirected(notes: &mut Notes, etc: &Path, ports: &Ports, daemon: Option<&Status>) {
    let port = ports.masters();
    let on = daemon.map_or("is not running".into(), |it| format!("is on {}", listed(&it.listen)));
    if !redirect::is_running(port) {
        let what = format!("saltgate {on}, and `saltgate redirect` is not running for port {port}");
        if is_loopback(&ports.own.interface) {
            return notes.ok(format_args!("the master keeps port {port}; saltgate {on}"));
        }
        let remedy = format!("start it, or move the master with `{} --master-port`", set_up(etc));
        return notes.warn(what, remedy);
    }
    match block_on(redirect::has_lease(port)) {
        Ok(true) => {
            notes.ok(format_args!("the redirect of port {port} has its lease; saltgate {on}"))
        }
        Ok(false) => notes.warn(
            format_args!(
                "the redirect of port {port} has no lease, so all minions go to the master"
            ),
            format_args!("see the log of `saltgate redirect`; saltgate {on}"),
        ),
        Err(_) => {
            notes.ok(format_args!("port {port} has a redirect, whose lease only root can see"))
        }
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
    let what = format!("{subject}, so minions that are not redirected go round saltgate's rules");
    if redirect::is_running(port) {
        notes.ok(format_args!("{what}; it must stay open while minions use it"));
    } else {
        let remedy = "leave it open while minions use it. To send them all through saltgate, run";
        notes.warn(what, format_args!("{remedy} `{} --master-port PORT`", set_up(etc)));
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
    let (port, closer, set_up) = (ports.masters(), Closer::of(etc)?, set_up(etc));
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
            format_args!("{subject} and is open to other hosts, which can go round saltgate"),
            remedy,
        ),
        Err(error) => notes.problem(
            format_args!(
                "{subject} and may be open to other hosts, which could go round saltgate: {error:#}"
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
            "port {port} is on {address}, so only a firewall keeps others from going round saltgate, and none is checked here"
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
        "port {port} has connections from other hosts, which go round saltgate: {count}, one from {example}"
    ))
}

fn listed(addresses: &[SocketAddr]) -> String {
    addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn set_up(etc: &Path) -> String {
    format!("saltgate salt-setup --salt-config {}", shell_word(&etc.to_string_lossy()))
}
