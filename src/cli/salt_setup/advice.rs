//! What salt-setup says at its end: the request ports, and the exact commands to run next.

use std::fmt;
use std::net::SocketAddr;
use std::path::Path;

use saltgate_proto::text::{Escaped, shell_word};
use saltgate_stock_master::Conflict;
use saltgate_stock_master::front::Mode;

use super::Arguments;
use crate::cli::print::{flag, word};
use crate::config::{Config, DEFAULT_FILE};
use crate::setup::{BootUnit, Installation, PortCloser, Ports, is_loopback};

/// Some lines of text, and the commands that go with them.
struct Step(String, Vec<String>);

fn step(text: &str, commands: &[&str]) -> Step {
    Step(text.into(), commands.iter().map(|it| it.to_string()).collect())
}

fn restart_master() -> Step {
    step("Restart the master, or start it:", &["systemctl restart salt-master"])
}

pub(super) struct Advice<'a> {
    etc: &'a Path,
    ports: &'a Ports,
    config: &'a Config,
    arguments: &'a Arguments,
    /// Where saltgate will listen.
    listen: SocketAddr,
    was_moved: bool,
}

impl<'a> Advice<'a> {
    /// Call it before the plan is applied.
    pub(super) fn new(
        Installation { etc, ports, .. }: &'a Installation,
        config: &'a Config,
        arguments: &'a Arguments,
    ) -> anyhow::Result<Self> {
        let set = ports.listen(config).unwrap_or_default();
        let listen = set.into_iter().find(|it| it.port() != ports.masters());
        let listen = listen.map_or_else(|| ports.default_listen(), Ok)?;
        let was_moved = Ports::read(etc).is_ok_and(|before| before.moved_to.is_some());
        Ok(Self { etc, ports, config, arguments, listen, was_moved })
    }

    /// The flags that name the master's settings, and saltgate's if they were named.
    fn settings(&self) -> String {
        format!("--salt-config {}", word(self.etc))
            + &flag("config", self.arguments.config.as_deref())
    }

    fn places(&self) -> String {
        self.settings() + &flag("state-dir", self.arguments.state_dir.as_deref())
    }

    fn serve(&self) -> String {
        let listen = shell_word(&self.listen.to_string());
        format!("saltgate serve {} --listen {listen}", self.places())
    }

    /// Whether the packaged units, which name no other files, serve this set-up.
    fn fits_units(&self) -> bool {
        self.etc == Path::new("/etc/salt")
            && self.arguments.config.as_deref().is_none_or(|it| it == Path::new(DEFAULT_FILE))
            && self.arguments.state_dir.is_none()
            && self.has_systemd()
    }

    fn has_systemd(&self) -> bool {
        PortCloser::of(self.etc).is_ok_and(|closer| BootUnit::of(&closer).is_some())
    }

    fn moved_steps(&self) -> Vec<Step> {
        let start = "Start saltgate, with `systemctl enable --now saltgate` or with this command. If \
                     it is\nrunning on another port, stop it first:";
        let clients = "Restart salt-api, salt-syndic and any other program that uses Salt's client, \
                       unless\nthat was done above. They keep the old port, where saltgate passes \
                       on jobs but no logins.";
        let mut steps = vec![restart_master(), step(start, &[&self.serve()]), step(clients, &[])];
        if self.ports.to_close().is_some() && !self.has_systemd() {
            let text = "This host does not run systemd. saltgate closes the master's port each \
                        time it starts.\nIf the master can start first, have root run this before \
                        it at each boot:";
            let close = format!("saltgate close-port --salt-config {}", word(self.etc));
            steps.push(step(text, &[&close]));
        }
        steps
    }

    fn redirect_steps(&self) -> Vec<Step> {
        let (port, to) = (self.ports.masters(), shell_word(&self.listen.to_string()));
        let shadow = "Start saltgate in shadow mode. The master still answers, and saltgate \
                      reports where it\nwould differ:";
        let check = "When minions have signed in, see whether saltgate agreed with the master:";
        let mut steps = Vec::new();
        if self.was_moved {
            let stop = "systemctl stop saltgate.socket saltgate.service";
            steps.push(step("Stop saltgate, so that the master can have its port back:", &[stop]));
        }
        steps.push(restart_master());
        let is_local = is_loopback(&self.ports.own.interface);
        if self.fits_units() && !is_local {
            let start = "systemctl enable --now saltgate saltgate-redirect";
            let answer = format!("sed -i 's/^ *mode *=.*/mode = \"answer\"/' {DEFAULT_FILE}");
            let mut commands = Vec::from_iter(self.shadow_setting());
            commands.push(start.into());
            steps.extend([
                Step(shadow.into(), commands),
                step(check, &["saltgate doctor"]),
                step("Let saltgate answer:", &[&answer, "systemctl reload saltgate"]),
            ]);
            return steps;
        }
        steps.push(step(shadow, &[&format!("{} --mode shadow", self.serve())]));
        if !is_local {
            steps.push(step(
                "As root, send the minions to saltgate; --subnet CIDR sends only some. For \
                 /etc/salt, the\nunits saltgate and saltgate-redirect run this command and the \
                 one above:",
                &[&format!("saltgate redirect --port {port} --to {to} {}", self.settings())],
            ));
        }
        steps.extend([
            step(check, &[&format!("saltgate doctor {}", self.places())]),
            step(
                "Stop saltgate, and start it again to let it answer:",
                &[&format!("{} --mode answer", self.serve())],
            ),
        ]);
        steps
    }

    /// The command that sets shadow mode, unless it is set. The line must come before any table.
    fn shadow_setting(&self) -> Option<String> {
        let line = "mode = \"shadow\"";
        match std::fs::read(DEFAULT_FILE).unwrap_or_default().as_slice() {
            _ if self.config.mode == Mode::Shadow => None,
            [] => Some(format!("echo '{line}' | install -D -m 644 /dev/stdin {DEFAULT_FILE}")),
            text => {
                let has_bom = text.starts_with(b"\xEF\xBB\xBF");
                let bom = if has_bom { r"-e '1s/^\xEF\xBB\xBF//' " } else { "" };
                Some(format!("sed -i {bom}-e '1i {line}' -e '/^ *mode *=/d' {DEFAULT_FILE}"))
            }
        }
    }

    fn write_ports(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ports, own) = (self.ports, &self.ports.own);
        let (interface, public) = (Escaped(own.interface.as_bytes()), own.ret_port);
        let Some(moved) = ports.moved_to else {
            writeln!(f, "\nThe master keeps port {public} on {interface}, its only request port.")?;
            return match Conflict::find(&self.config.rules(), own, None) {
                _ if is_loopback(&own.interface) => Ok(()),
                None => {
                    writeln!(f, "If saltgate dies, minions go back to the master by themselves.")
                }
                Some(conflict) => writeln!(
                    f,
                    "\nIf saltgate dies while it answers sign-ins, the lapsed lease holds port \
                     {public} closed, and no\njob returns until saltgate is back. That is because \
                     {conflict}.\nTo let minions fall back to the master, {}.",
                    conflict.remedy()
                ),
            };
        };
        let protection = match ports.exposed() {
            None => "It is on loopback, so no other host reaches it",
            Some(_) if ports.has_own_firewall => "Your own firewall must close it to other hosts",
            Some(_) => "It must stay closed to other hosts, which `saltgate doctor` checks",
        };
        writeln!(
            f,
            "\nRequest ports, on {interface}:\n  \
             {public:<6}saltgate's. Minions connect here.\n  \
             {moved:<6}The master's. {protection}."
        )
    }
}

impl fmt::Display for Advice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_ports(f)?;
        writeln!(f, "\nNext:")?;
        let steps = match self.ports.moved_to {
            Some(_) => self.moved_steps(),
            None => self.redirect_steps(),
        };
        for (number, Step(text, commands)) in (1..).zip(steps) {
            writeln!(f, "  {number}. {}", text.replace('\n', "\n     "))?;
            commands.iter().try_for_each(|command| writeln!(f, "       {command}"))?;
        }
        write!(
            f,
            "\nRun salt-setup again after you change `engines`, `engines_dirs` or `interface`."
        )
    }
}
