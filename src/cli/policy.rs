//! `saltgate policy`.

use std::io::{self, Write};
use std::net::IpAddr;

use clap::Subcommand;
use serde_json::json;

use super::{Location, print_json};
use crate::autosign::Autosign;
use crate::id::MinionId;
use crate::policy::Rule;
use crate::policy::ordered::Ruling;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Say which rule would decide a new minion. Nothing is changed, and the hook is not called
    Test {
        /// The minion's id
        #[arg(value_parser = |text: &str| MinionId::offered(text.as_bytes()))]
        id: MinionId,
        /// The address that it signs in from
        #[arg(long, value_name = "ADDRESS")]
        from: IpAddr,
        #[command(flatten)]
        location: Location,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub(super) fn run(Command::Test { id, from, location, json }: &Command) -> anyhow::Result<()> {
    let deployment = location.resolve()?;
    let config = &deployment.config;
    let (rules, keys) = match deployment.master()? {
        Some(master) => (master.rules(&config.rules()), master.pki_dir.clone()),
        None => (config.rules(), config.state_dir()),
    };
    let owner = crate::files::owner_of(&keys);
    let autosign = Autosign::new(&rules.autosign, owner, &config.state_dir());
    let ruling = Ruling::first(&rules.ordered, id, *from);
    let (action, decider) = match (autosign.rule(id, true), ruling) {
        _ if rules.open_mode => (Rule::Accept, "open_mode"),
        (refusal @ (Rule::Reject | Rule::Hold), _) => (refusal, "autoreject_file"),
        (_, Some(ruling)) => (ruling.action, "rule"),
        _ if rules.autosign.auto_accept => (Rule::Accept, "auto_accept"),
        _ if autosign.rule(id, false) == Rule::Accept => (Rule::Accept, "autosign_file"),
        _ => (Rule::Hold, "default"),
    };
    let ruling = ruling.filter(|_| decider == "rule");
    let asks_hook = rules.hook.is_some() && (action == Rule::Accept || decider == "default");
    if *json {
        return print_json(&json!({
            "id": id.as_str(),
            "address": from,
            "action": action.name(),
            "decided_by": decider,
            "rule": ruling.map(|ruling| ruling.number),
            "asks_hook": asks_hook,
        }));
    }
    let mut out = io::stdout().lock();
    let cause = match (ruling, decider) {
        (Some(ruling), _) => format!("by rule {}", ruling.number),
        (_, "default") => "since no rule matches; a token, a grain or a stub could admit it".into(),
        (_, setting) => format!("by {setting}"),
    };
    writeln!(out, "{id} from {from}: {}, {cause}", action.name())?;
    if action == Rule::Reject && ruling.is_some_and(|ruling| ruling.by_address) {
        writeln!(out, "That depends on the address, so the key is refused and not stored.")?;
    }
    if asks_hook {
        writeln!(out, "The hook is asked first, and may decide otherwise.")?;
    }
    Ok(())
}
