//! `saltgate salt-setup`.

mod advice;
mod follow_up;

use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;
use saltgate_stock_master::key_folder::lists_keys_slowly;
use saltgate_stock_master::settings::MasterSettings;

use advice::Advice;
use follow_up::FollowUp;

use super::print::confirmed;
use super::{note, say};
use crate::config::Config;
use crate::setup::{Firewall, Installation, KeyListing, SetupPlan};

const AFTER_UNDO: &str = "
Next:
  1. If saltgate still runs, stop it while the master is up, so that it delivers its job returns:
       systemctl disable --now saltgate-redirect saltgate.socket saltgate.service
  2. Restart the master, which then runs without the engine and on its own port:
       systemctl restart salt-master
  3. If its port was moved, restart salt-api and any other program that uses Salt's client.
  4. If it shares a database with other masters, it no longer hears of their revocations. Run:
       saltgate store move-out --salt-config ETC";

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder of the master's settings, usually /etc/salt
    #[arg(long, value_name = "DIR")]
    salt_config: PathBuf,
    /// Move the master's request port here, so that saltgate can take its place [default: leave
    /// the port where it is, for `saltgate redirect`]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    master_port: Option<u16>,
    /// Who closes the moved port to other hosts [default: saltgate, or the last choice for this
    /// port]
    #[arg(long, value_name = "WHO")]
    firewall: Option<Firewall>,
    /// How a Salt 3008 master lists its minion keys [default: stock, or the last choice]
    #[arg(long, value_name = "HOW")]
    key_listing: Option<KeyListing>,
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
    /// Be the forwarder: pass `salt` commands on to the master's old port, until that master ends
    #[arg(long, hide = true)]
    bridge: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let etc = &arguments.salt_config;
    if let Some(hello) = &arguments.compare {
        return compare(etc, hello);
    }
    if arguments.bridge {
        return follow_up::serve_forwarder(etc);
    }
    // With --state-dir, saltgate's settings are only for the advice at the end.
    let config = match Config::load(arguments.config.as_deref()) {
        Err(_) if arguments.state_dir.is_some() => Config::default(),
        config => config?,
    };
    let state_dir = arguments.state_dir.clone().or(config.state_dir.clone());
    if arguments.undo {
        let plan = SetupPlan::undo(etc, state_dir.as_deref())?.with_firewall(None)?;
        if plan.is_empty() {
            say(format!("Nothing to undo: salt-setup has not changed {}.", etc.display()));
        } else if carry_out(&plan, &FollowUp::new(etc, None)?, arguments)? {
            say(AFTER_UNDO);
        }
        return Ok(());
    }
    let (plan, installation) = SetupPlan::install(
        etc,
        arguments.master_port,
        arguments.firewall,
        arguments.key_listing,
        state_dir.as_deref(),
    )?;
    let plan = plan.with_firewall(Some(&installation.ports))?;
    warn(&installation);
    let advice = Advice::new(&installation, &config, arguments)?;
    if plan.is_empty() {
        say("Nothing to change: the master is set up already.");
    } else {
        carry_out(&plan, &FollowUp::new(etc, Some(&installation.ports))?, arguments)?;
    }
    say(advice);
    Ok(())
}

/// Shows the plan, and says whether it was then applied.
fn carry_out(
    plan: &SetupPlan,
    follow_up: &FollowUp,
    arguments: &Arguments,
) -> anyhow::Result<bool> {
    say(format!("Changes:\n{plan}{follow_up}"));
    if arguments.dry_run {
        say("This is a dry run, so nothing changed.");
        return Ok(false);
    }
    ensure!(arguments.yes || confirmed()?, "nothing changed; -y answers yes");
    let applied = plan.apply()?;
    for folder in applied.kept {
        say(format!("Kept {}, which is not empty.", folder.display()));
    }
    let mut faults = follow_up.apply();
    faults.extend(applied.firewall_fault);
    faults.iter().for_each(|fault| note(format!("warning: {fault:#}")));
    if faults.is_empty() {
        say("Done.");
    }
    Ok(true)
}

fn warn(installation: &Installation) {
    for obstacle in &installation.ports.own.obstacles {
        note(format!("warning: saltgate will pass sign-ins to the master: {obstacle}"));
    }
    if !installation.lists_fast && lists_keys_slowly(&installation.ports.own) {
        note(
            "note: before Salt 3008.7, a 3008 master with this many keys takes seconds to start \
             each job. To fix that, run this again with `--key-listing fast`",
        );
    }
    if let Some(path) = &installation.exposed_drop_in {
        note(format!(
            "warning: a state that cleans its folder, such as salt-formula's, would remove {}. \
             It cannot have a name that starts with `_` while a later drop-in overrides it; move \
             `ret_port` and `engines` to the main file, and run this again",
            path.display()
        ));
    }
    if let Some(folder) = &installation.closed_folder {
        let (user, folder) = (&installation.ports.own.user, folder.display());
        note(format!("warning: {user} must be able to enter {folder} to load the engine"));
    }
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
