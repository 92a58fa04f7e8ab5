//! `saltgate salt-setup`.

use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;

use super::{note, say};
use crate::config::Config;
use crate::salt::settings::MasterSettings;
use crate::salt::setup::{BootUnit, Closer, Firewall, Installation, Plan, is_loopback};
use crate::text::{Escaped, shell_word};

const MAX_ANSWER_BYTES: u64 = 1024;

/// The port that is suggested for saltgate behind a redirect, unless the master uses it.
const SPARE_PORTS: [u16; 3] = [4507, 4508, 4509];

const AFTER_UNDO: &str = "
Next:
  1. If saltgate still runs, stop it while the master is up, so that it delivers its job returns:
       systemctl disable --now saltgate.socket saltgate.service
  2. Restart the master, which takes its own port again. If its port was moved, `salt` commands
     time out until then:
       systemctl restart salt-master
  3. If its port was moved, restart salt-api and any other program that uses Salt's client.";

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder of the master's settings, usually /etc/salt
    #[arg(long, value_name = "DIR")]
    salt_config: PathBuf,
    /// Move the master's request port here, so that saltgate can take its place [default: leave
    /// the port where it is]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// Who closes the moved port to other hosts [default: saltgate, or the last choice for this
    /// port]
    #[arg(long, value_name = "WHO")]
    firewall: Option<Firewall>,
    /// saltgate's state folder, which records this master for every later command [default: the
    /// setting state_dir, or else var/lib/saltgate under the master's root_dir]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// saltgate's settings file [default: /etc/saltgate/saltgate.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Show the change and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Take the change back
    #[arg(long)]
    undo: bool,
    /// Compare the settings with an engine's first line, for the tests against Salt
    #[arg(long, hide = true, value_name = "JSON")]
    compare: Option<String>,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let etc = &arguments.salt_config;
    if let Some(hello) = &arguments.compare {
        return compare(etc, hello);
    }
    let state_dir = match &arguments.state_dir {
        Some(named) => Some(named.clone()),
        None => Config::load(arguments.config.as_deref())?.state_dir,
    };
    if arguments.undo {
        let plan = Plan::undo(etc, state_dir.as_deref())?.with_firewall(None)?;
        if plan.is_empty() {
            say(format_args!("Nothing to undo: salt-setup has not changed {}.", etc.display()));
        } else if carry_out(&plan, arguments)? {
            say(AFTER_UNDO);
        }
        return Ok(());
    }
    let (plan, installation) =
        Plan::install(etc, arguments.master_port, arguments.firewall, state_dir.as_deref())?;
    let plan = plan.with_firewall(Some(&installation.ports))?;
    warn(&installation);
    if plan.is_empty() {
        say("Nothing to change: the master is set up already.");
    } else {
        carry_out(&plan, arguments)?;
    }
    say(request_ports(&installation));
    say(next_steps(&installation));
    Ok(())
}

/// Shows the plan, and says whether it was then applied.
fn carry_out(plan: &Plan, arguments: &Arguments) -> anyhow::Result<bool> {
    say(format_args!("Changes:\n{plan}"));
    if arguments.dry_run {
        say("This is a dry run, so nothing changed.");
        return Ok(false);
    }
    ensure!(arguments.yes || confirmed()?, "nothing changed; -y answers yes");
    let applied = plan.apply()?;
    for folder in applied.kept {
        say(format_args!("Kept {}, which is not empty.", folder.display()));
    }
    match applied.firewall_fault {
        Some(fault) => note(format_args!("warning: {fault:#}")),
        None => say("Done."),
    }
    Ok(true)
}

pub(super) fn confirmed() -> io::Result<bool> {
    let _ = write!(io::stdout(), "Proceed? [N/y] ").and_then(|()| io::stdout().flush());
    let mut answer = Vec::new();
    if io::stdin().lock().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut answer)? == 0 {
        say("");
    }
    Ok(matches!(answer.to_ascii_lowercase().trim_ascii(), b"y" | b"yes"))
}

fn warn(installation: &Installation) {
    for obstacle in &installation.ports.own.obstacles {
        note(format_args!("warning: saltgate will pass sign-ins to the master: {obstacle}"));
    }
    if let Some(folder) = &installation.closed_folder {
        let (user, folder) = (&installation.ports.own.user, folder.display());
        note(format_args!("warning: {user} must be able to enter {folder} to load the engine"));
    }
}

fn request_ports(Installation { ports, .. }: &Installation) -> String {
    let (interface, public) = (Escaped(ports.own.interface.as_bytes()), ports.own.ret_port);
    let Some(moved) = ports.moved_to else {
        return format!("\nThe master keeps port {public} on {interface}, its only request port.");
    };
    let protection = match ports.exposed() {
        None => "It is on loopback, so no other host reaches it",
        Some(_) if ports.has_own_firewall => "Your own firewall must close it to other hosts",
        Some(_) => "It must stay closed to other hosts, which `saltgate doctor` checks",
    };
    format!(
        "\nRequest ports, on {interface}:\n  \
         {public:<6}saltgate's. Minions connect here.\n  \
         {moved:<6}The master's. {protection}."
    )
}

fn next_steps(Installation { etc, ports, .. }: &Installation) -> String {
    let (own, public) = (&ports.own, ports.own.ret_port);
    let address = |port| {
        let host = own.interface.trim_matches(['[', ']']);
        shell_word(&if host.contains(':') {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        })
    };
    let etc_flag = format!("--salt-config {}", shell_word(&etc.to_string_lossy()));
    let serve = |port| format!("saltgate serve {etc_flag} --listen {}", address(port));
    let mut steps = Vec::new();
    if ports.moved_to.is_some() {
        steps.push(
            "Restart the master now, or start it. `salt` commands use the new port at once, so \
             they\n     time out until then:\n       systemctl restart salt-master"
                .into(),
        );
        steps.push(format!(
            "Start saltgate, with `systemctl enable --now saltgate` or with:\n       {}",
            serve(public)
        ));
        steps.push(
            "Restart salt-api, salt-syndic and any other program that uses Salt's client.\n     \
             They keep the old port, and their commands fail until then."
                .into(),
        );
        let has_unit = Closer::of(etc).is_ok_and(|closer| BootUnit::of(&closer).is_some());
        if ports.to_close().is_some() && !has_unit {
            steps.push(format!(
                "This host does not run systemd. saltgate closes the master's port each time it \
                 starts.\n     If the master can start first, have root run this before it at each \
                 boot:\n       saltgate close-port {etc_flag}"
            ));
        }
    } else {
        let is_free = |port: &u16| ![public, own.publish_port].contains(port);
        let spare = SPARE_PORTS.into_iter().find(is_free).unwrap_or_default();
        steps.push("Restart the master, or start it:\n       systemctl restart salt-master".into());
        steps.push(format!(
            "Start saltgate on a port of its own. In shadow mode the master still answers, and\n     \
             saltgate reports where it would differ. Leave out --mode to let saltgate answer:\n       \
             {} --mode shadow",
            serve(spare)
        ));
        if !is_loopback(&own.interface) {
            steps.push(format!(
                "As root, send a subnet's minions to saltgate, and allow port {spare} in your \
                 firewall:\n       saltgate redirect --port {public} --to {} --subnet 10.1.0.0/16",
                address(spare)
            ));
        }
        steps.push(
            "To send all minions to saltgate, run salt-setup again with --master-port.".into(),
        );
    }
    let steps: Vec<_> =
        (1..).zip(steps).map(|(n, step): (u8, String)| format!("  {n}. {step}")).collect();
    format!(
        "\nNext:\n{}\n\nRun salt-setup again after you change `engines`, `engines_dirs` or `interface`.",
        steps.join("\n")
    )
}

fn compare(etc: &Path, hello: &str) -> anyhow::Result<()> {
    let settings = MasterSettings::load(etc)?;
    let mut hello: serde_json::Map<_, _> = serde_json::from_str(hello)?;
    let running = serde_json::from_value(hello.remove("settings").unwrap_or_default())?;
    say(serde_json::json!({
        "differences": settings.differences(&running),
        "obstacles": settings.obstacles,
        "id": settings.id,
        "worker_threads": settings.worker_threads,
    }));
    Ok(())
}
