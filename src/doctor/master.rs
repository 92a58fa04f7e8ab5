//! The master behind saltgate: its engine, and the port that only saltgate should reach.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::Context;

use super::Notes;
use crate::salt::Engine;
use crate::salt::settings::MasterSettings;
use crate::salt::setup::Plan;
use crate::sockets::PortUse;
use crate::text::{Escaped, shell_word};

/// Says whether `salt-setup` has moved the master's request port.
pub(super) fn engine(
    notes: &mut Notes,
    etc: &Path,
    state_dir: &Path,
    settings: &MasterSettings,
) -> bool {
    let set_up = format!(
        "run `saltgate salt-setup --salt-config {}`, and restart the master",
        shell_word(&etc.to_string_lossy())
    );
    match Engine::connect(&settings.sock_dir) {
        Err(error) => notes.problem(
            format_args!("it does not answer ({error}), so sign-ins are left to the master"),
            format_args!("start the master; if it is running, {set_up}"),
        ),
        Ok(engine) => match settings.differences(&engine.hello.settings).join(", ") {
            same if same.is_empty() => {
                notes.ok(format_args!(
                    "it answers, in Salt {}",
                    Escaped(engine.hello.salt.as_bytes())
                ));
            }
            differing => notes.problem(
                format_args!(
                    "the master runs with other settings than its files hold: {differing}"
                ),
                "restart the master",
            ),
        },
    }
    for obstacle in &settings.obstacles {
        notes.warn(obstacle, "remove that setting, or sign-ins stay with the master");
    }
    match Plan::install(etc, None, Some(state_dir)) {
        Ok((plan, installation)) => {
            if !plan.is_empty() {
                notes.warn("its files are missing or out of date", set_up);
            }
            installation.moved_to.is_some()
        }
        Err(error) => {
            notes.warn(format_args!("its files cannot be checked: {error:#}"), set_up);
            false
        }
    }
}

pub(super) fn stock_port(
    notes: &mut Notes,
    settings: &MasterSettings,
    is_moved: bool,
) -> anyhow::Result<()> {
    let mut usage = PortUse::of(settings.ret_port)?;
    // A master that is not running is judged by where it will listen.
    if usage.listeners.is_empty() {
        usage.listeners.extend(settings.interface.trim_matches(['[', ']']).parse::<IpAddr>());
    }
    judge(notes, settings.ret_port, &usage, is_moved);
    Ok(())
}

pub(super) fn upstream_port(notes: &mut Notes, address: &str) -> anyhow::Result<()> {
    let port = address.rsplit(':').next().and_then(|port| port.parse().ok());
    let port = port.context("upstream is not HOST:PORT")?;
    let mut usage = PortUse::of(port)?;
    usage.listeners.extend(address.parse::<SocketAddr>().map(|address| address.ip()));
    judge(notes, port, &usage, true);
    Ok(())
}

/// While a master keeps the port that minions know, some may be meant to reach it.
fn judge(notes: &mut Notes, port: u16, usage: &PortUse, is_private: bool) {
    let close = format!(
        "close it to other hosts: in the master's input chain, put \
         `iifname != \"lo\" tcp dport {port} drop`"
    );
    let close = match is_private {
        true => close,
        false => {
            format!("once no minion needs it (see `saltgate salt-setup --master-port`), {close}")
        }
    };
    let open = usage.listeners.iter().find(|address| !address.is_loopback());
    if let Some((count, example)) = usage.strangers {
        let what = format!(
            "port {port} has connections from other hosts, which go round saltgate: {count}, one from {example}"
        );
        if is_private { notes.problem(what, close) } else { notes.warn(what, close) }
    } else if let Some(address) = open {
        let what = format!(
            "port {port} is on {address}, so only a firewall keeps others from going round saltgate, and none is checked here"
        );
        notes.warn(what, close);
    } else if usage.listeners.is_empty() {
        notes.warn(format_args!("nothing on this host listens on port {port}"), close);
    } else {
        notes.ok(format_args!("port {port} is on loopback only"));
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Level, Report};
    use super::*;

    #[test]
    fn a_connection_from_elsewhere_is_a_problem_once_the_port_is_saltgates_alone() {
        let usage = PortUse { listeners: Vec::new(), strangers: Some((2, [192, 0, 2, 7].into())) };
        for (is_private, level) in [(true, Level::Problem), (false, Level::Warning)] {
            let mut report = Report::default();
            report.check("back_port", |notes| {
                judge(notes, 4516, &usage, is_private);
                Ok(())
            });
            assert_eq!(report.0[0].level, level);
            assert!(report.0[0].what.ends_with("2, one from 192.0.2.7"));
        }
    }
}
