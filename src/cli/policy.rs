//! `saltgate policy`.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Subcommand;
use saltgate_core::sign_in::Forecast;
use saltgate_core::state::{Disk, FORMAT_FILE, Layout};
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::DecidedBy;
use saltgate_stock_master::front::Mode;
use serde_json::{Value, json};

use super::{Common, note, print_json};
use crate::daemon::admin::control;
use crate::deployment::Deployment;
use crate::ops::proof_trial::try_proof;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Say what the daemon would do with a minion, and why. Nothing is changed, and the hook is not called
    Test {
        /// The minion's id
        #[arg(value_parser = |text: &str| MinionId::offered(text.as_bytes()))]
        id: MinionId,
        /// The address that it signs in from
        #[arg(long, value_name = "ADDRESS")]
        from: IpAddr,
        /// Try the proof in this file against the [[join]] tables of the settings file
        #[arg(long, value_name = "FILE", requires = "key")]
        proof: Option<PathBuf>,
        /// With --proof: the minion's public key
        #[arg(long, value_name = "FILE", requires = "proof")]
        key: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
    /// Record this node's admission settings as the ones that all nodes on its database must have
    Adopt(Common),
}

pub(super) fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::Test { id, from, proof, key, common } => {
            test(id, *from, proof.as_deref().zip(key.as_deref()), common)
        }
        Command::Adopt(common) => adopt(common),
    }
}

fn test(
    id: &MinionId,
    from: IpAddr,
    proof: Option<(&Path, &Path)>,
    common: &Common,
) -> anyhow::Result<()> {
    let deployment = &common.location.resolve()?;
    let state = Disk::open_as_it_is(&deployment.state_dir(), Layout::Hashed).ok();
    let answer = state.map(|state| control::test_policy(&state, id, from)).transpose()?.flatten();
    let is_daemons = answer.is_some();
    let mut forecast = answer.map_or_else(|| by_settings(deployment, id, from), Ok)?;
    if let Some(files) = proof {
        forecast = try_proof(deployment, id, files.into(), forecast)?;
    }
    let Forecast { action, decided_by, rule, asks_hook, note: remark } = forecast;
    if common.json {
        return print_json(&json!({
            "id": id.as_str(),
            "address": from,
            "action": action,
            "decided_by": decided_by,
            "rule": rule,
            "asks_hook": asks_hook,
            "note": remark,
        }));
    }
    let name = |value: Value| value.as_str().unwrap_or_default().to_owned();
    let cause = match (rule, decided_by) {
        (Some(number), _) => format!("by rule {number}"),
        (_, DecidedBy::Default) => {
            "since no rule matches; a token, a grain or a stub could admit it".into()
        }
        (_, DecidedBy::AcceptedKey) => "since the id is accepted".into(),
        (_, DecidedBy::RejectedKey) => "since the id is rejected".into(),
        (_, setting) => format!("by {}", name(json!(setting))),
    };
    let action = name(json!(action));
    let hook = asks_hook.then(|| "The hook is asked first, and may decide otherwise.".into());
    writeln!(io::stdout(), "{id} from {from}: {action}, {cause}")?;
    remark.into_iter().chain(hook).try_for_each(|line| writeln!(io::stdout(), "{line}"))?;
    if !is_daemons {
        note("No daemon is running, so this is what one would do with these settings.");
    }
    Ok(())
}

fn by_settings(deployment: &Deployment, id: &MinionId, from: IpAddr) -> anyhow::Result<Forecast> {
    let (config, state_dir) = (&deployment.config, deployment.state_dir());
    let Some(master) = deployment.master()? else {
        // Rules are tried out before the first start, too.
        let is_set_up = config.store.is_some() || state_dir.join(FORMAT_FILE).exists();
        let keys = is_set_up.then(|| deployment.open_state()).transpose()?;
        return Ok(Forecast::of_rules(config.rules(), keys.as_ref(), &state_dir, id, from)?);
    };
    let keys = Disk::open_shared(master.minion_key_dir()).ok().filter(|_| master.plain_key_files);
    let keys = keys.map(Store::in_files);
    let forecast = |rules| Forecast::of_rules(rules, keys.as_ref(), &state_dir, id, from);
    Ok(match config.mode {
        Mode::Answer => forecast(master.rules(&config.rules()))?,
        mode => forecast(master.own_rules(&config.rules()))?
            .by_master(&format!("the mode is {}", mode.name())),
    })
}

fn adopt(common: &Common) -> anyhow::Result<()> {
    let deployment = common.location.resolve()?;
    ensure!(
        deployment.config.salt_config.is_none() || deployment.config.store.is_some(),
        "policy adopt is for nodes or masters that share a database; this master's settings decide"
    );
    let state = Disk::open_as_it_is(&deployment.state_dir(), Layout::Hashed)?;
    ensure!(
        control::adopt_policy(&state)?,
        "no saltgate is serving {}; start this node with the new settings first",
        state.path().display()
    );
    if common.json {
        return print_json(&json!({ "adopted": true }));
    }
    let done = "This node's admission policy is now the fleet's. Give each other node the same \
        settings, and reload it.";
    Ok(writeln!(io::stdout(), "{done}")?)
}
