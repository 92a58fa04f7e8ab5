//! `saltgate store`.

use anyhow::Context;
use clap::Subcommand;

use super::print::counts;
use super::{Common, print_json, say};
use crate::ops::moving;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Move a state folder's keys, tokens, history and audit log into an empty database
    MoveIn(Common),
    /// Copy them from the database into a state folder, which then does without it
    MoveOut(Common),
}

pub(super) fn run(command: &Command) -> anyhow::Result<()> {
    let (Command::MoveIn(common) | Command::MoveOut(common)) = command;
    let deployment = common.location.resolve()?;
    deployment.ensure_alone("`saltgate store`")?;
    let config = deployment.config;
    let database = config.database().context("name the database with --store")?;
    let is_inward = matches!(command, Command::MoveIn(_));
    let move_it = if is_inward { moving::move_in } else { moving::move_out };
    let moved = move_it(&config.state_dir(), &database, &config.master_key())?;
    if common.json {
        return print_json(&moved);
    }
    let (keys, tokens) = (&moved.copied.keys, moved.copied.tokens);
    match keys.is_empty() {
        true => say("An earlier run has copied everything."),
        false => say(format!("Keys: {}. Join tokens: {tokens}.", counts(keys))),
    }
    if let Some(path) = &moved.kept_at {
        say(format!("The folder's old files are in {}.", path.display()));
    }
    say(match is_inward {
        true => {
            "Moved in. From now on, name the database with --store or in the settings file. Other \
             nodes need a copy of master.pem and master.pub."
        }
        false => {
            "Moved out. Take `store` out of this host's settings. The database is left as it was: \
             do not start its other nodes, since neither side hears of a key that the other revokes."
        }
    });
    Ok(())
}
