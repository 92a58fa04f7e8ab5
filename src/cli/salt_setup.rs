//! `saltgate salt-setup`.

use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;

use super::{note, say};
use crate::config::Config;
use crate::salt::settings::MasterSettings;
use crate::salt::setup::{Installation, Plan};
use crate::text::shell_word;

const MAX_ANSWER_BYTES: u64 = 1024;

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder of the master's settings, usually /etc/salt
    #[arg(long, value_name = "DIR")]
    salt_config: PathBuf,
    /// Move the master's request port here, so that saltgate can take its place [default: leave
    /// the port where it is]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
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
        let plan = Plan::undo(etc, state_dir.as_deref())?;
        if plan.is_empty() {
            say(format_args!("Nothing to undo: salt-setup has not changed {}.", etc.display()));
        } else if carry_out(&plan, arguments)? {
            say("\nNext, stop saltgate and restart the master, which takes its own port again:");
            say("  systemctl restart salt-master");
        }
        return Ok(());
    }
    let (plan, installation) = Plan::install(etc, arguments.master_port, state_dir.as_deref())?;
    warn(&installation);
    if plan.is_empty() {
        say("Nothing to change: the master is set up already.");
    } else {
        carry_out(&plan, arguments)?;
    }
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
    for folder in plan.apply()? {
        say(format_args!("Kept {}, which is not empty.", folder.display()));
    }
    say("Done.");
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
    for obstacle in &installation.own.obstacles {
        note(format_args!("warning: saltgate will pass sign-ins to the master: {obstacle}"));
    }
    if let Some(folder) = &installation.closed_folder {
        let (user, folder) = (&installation.own.user, folder.display());
        note(format_args!("warning: {user} must be able to enter {folder} to load the engine"));
    }
}

fn next_steps(Installation { etc, own, moved_to, .. }: &Installation) -> String {
    let public = own.ret_port;
    let (listen, firewall) = match moved_to {
        Some(back) => (
            public,
            format!(
                "In the firewall, close port {back} to other hosts, or they can go round \
                 saltgate.\n     Leave {public} and {} open.",
                own.publish_port
            ),
        ),
        None => {
            let spare = if [public, own.publish_port].contains(&4516) { 14516 } else { 4516 };
            let redirect = format!(
                "The master keeps port {public}. In the firewall, open port {spare} and redirect \
                 {public} to it,\n     or run this again with --master-port to move the master."
            );
            (spare, redirect)
        }
    };
    let host = own.interface.trim_matches(['[', ']']);
    let address =
        if host.contains(':') { format!("[{host}]:{listen}") } else { format!("{host}:{listen}") };
    format!(
        "\nNext:\n  \
         1. Restart the master, or start it:\n       systemctl restart salt-master\n  \
         2. Start saltgate:\n       saltgate serve --salt-config {} --listen {}\n  \
         3. {firewall}\n\n\
         Run salt-setup again after you change `engines` or `engines_dirs`.",
        shell_word(&etc.to_string_lossy()),
        shell_word(&address),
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
