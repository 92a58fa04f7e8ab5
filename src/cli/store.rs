//! `saltgate store`.

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use saltgate_core::mirror::MissingChoice;
use saltgate_core::os::files;
use saltgate_core::state::recorded_master;
use saltgate_postgres::InDatabase;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::user::become_master_user;
use serde_json::json;

use super::print::{cell, counts, print_table};
use super::{Common, note, print_json, say};
use crate::deployment::Deployment;
use crate::ops::masters::{self, Disagreement, Merged, Side};
use crate::ops::moving;

const NO_DATABASE: &str = "name the database with --store";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Move keys, tokens, history and audit log into a database. A master's keys are merged with
    /// those in the database. Without a master, the database must be empty
    MoveIn {
        #[command(flatten)]
        common: Common,
        /// With a master: only show what would happen
        #[arg(long)]
        dry_run: bool,
    },
    /// Copy keys, tokens, history and audit log from the database to this host, and stop using
    /// the database
    MoveOut(Common),
    /// List the key files that were removed at once on this master, and restore or revoke them
    Missing(Missing),
    /// Remove a master that no longer exists from the database's list
    Forget {
        /// Its name, as `saltgate status` shows it
        master: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub(super) struct Missing {
    #[command(flatten)]
    common: Common,
    /// Put the files back from the database
    #[arg(long, conflicts_with = "revoke")]
    restore: bool,
    /// Remove the keys from the database, and so from every master
    #[arg(long)]
    revoke: bool,
}

pub(super) fn run(command: &Command) -> anyhow::Result<()> {
    match command {
        Command::MoveIn { common, dry_run } => match resolve(common)? {
            (deployment, true) => merge(&deployment, common, *dry_run),
            (deployment, false) => {
                ensure!(!dry_run, "--dry-run is for a master's keys; name it with --salt-config");
                move_own_keys(&deployment, common, true)
            }
        },
        Command::MoveOut(common) => match resolve(common)? {
            (deployment, true) => leave(&deployment, common),
            (deployment, false) => move_own_keys(&deployment, common, false),
        },
        Command::Missing(arguments) => missing(arguments),
        Command::Forget { master, common } => {
            let store = common.location.resolve()?.open_state()?;
            store.database().context(NO_DATABASE)?.forget_master(master)?;
            match common.json {
                true => print_json(&json!({ "forgotten": master })),
                false => {
                    say("That master is off the list. If it comes back, it lists itself again.");
                    Ok(())
                }
            }
        }
    }
}

/// Also says whether there is a master. If so, this process becomes its user, as the daemon does.
fn resolve(common: &Common) -> anyhow::Result<(Deployment, bool)> {
    let mut config = common.location.config()?;
    ensure!(config.store.is_some(), NO_DATABASE);
    if config.salt_config.is_none() {
        config.salt_config = recorded_master(&config.state_dir())?;
        config.state_dir =
            config.salt_config.as_ref().map(|_| config.state_dir()).or(config.state_dir);
    }
    let deployment = Deployment::resolve(config)?;
    let Some(master) = deployment.master()? else { return Ok((deployment, false)) };
    become_master_user(&master.user)?;
    Ok((deployment, true))
}

fn move_own_keys(deployment: &Deployment, common: &Common, is_inward: bool) -> anyhow::Result<()> {
    let config = &deployment.config;
    let database = config.database().context(NO_DATABASE)?;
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

fn merge(deployment: &Deployment, common: &Common, is_dry_run: bool) -> anyhow::Result<()> {
    let pki_dir = deployment.master()?.map(|master| &master.pki_dir);
    if let Some(path) = pki_dir.filter(|path| matches!(files::is_local(path), Ok(false))) {
        note(format!(
            "warning: {} is on a network file system. If another master uses it too, first give \
             each its own copy on a local disk.",
            path.display()
        ));
    }
    let merged = masters::move_in(deployment, is_dry_run)?;
    if common.json {
        return print_json(&merged);
    }
    let Merged { master, keys, same, conflicts, revoked, unusable, tokens, kept_at, .. } = &merged;
    let name = master.as_deref().unwrap_or_default();
    if merged.was_done {
        say(format!("This master has moved in already, as {name}."));
        return Ok(());
    }
    say(format!("Keys that are new to the database: {}. The same in both: {same}.", counts(keys)));
    for id in unusable {
        say(format!("Left out, since its file is no key: {id}"));
    }
    list("Another master has revoked these keys, and they stay revoked:", revoked)?;
    let heading = "The masters disagree about these ids. Neither key gets in on any master:";
    list(heading, conflicts)?;
    if is_dry_run {
        if !conflicts.is_empty() {
            say("To keep the right minion running, delete the wrong key before the move.");
        }
        say("This was a dry run, and nothing has changed.");
        return Ok(());
    }
    if !conflicts.is_empty() {
        say(
            "For each, run `saltgate key -d ID`, and accept the right key when it is offered again.",
        );
    }
    if let Some(path) = kept_at {
        say(format!("The files that the move has replaced are in {}.", path.display()));
    }
    say(format!(
        "Moved in as {name}, with {tokens} join tokens. Put `store` in this host's settings file, \
         and start saltgate."
    ));
    Ok(())
}

fn list(heading: &str, ids: &[Disagreement]) -> anyhow::Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let row = |id: &Disagreement, place: &str, Side { state, fingerprint, .. }: &Side| {
        let state = state.map_or("deleted", |state| state.name());
        [id.id.to_string(), place.into(), state.into(), cell(*fingerprint)]
    };
    let rows =
        ids.iter().flat_map(|id| [row(id, "here", &id.here), row(id, "database", &id.in_database)]);
    say(heading);
    Ok(print_table(["ID", "WHERE", "STATE", "FINGERPRINT"], &Vec::from_iter(rows))?)
}

fn leave(deployment: &Deployment, common: &Common) -> anyhow::Result<()> {
    let left = masters::move_out(deployment)?;
    if common.json {
        return print_json(&left);
    }
    say(format!("Keys: {}. Join tokens: {}.", counts(&left.keys), left.tokens));
    if !left.other_masters.is_empty() {
        say(format!(
            "The join tokens stay with the other masters: {}.",
            Escaped(left.other_masters.join(", ").as_bytes())
        ));
    }
    say("Moved out. Take `store` out of this host's settings. From now on, this master does not \
         hear of a key that another revokes.");
    Ok(())
}

fn missing(arguments: &Missing) -> anyhow::Result<()> {
    let deployment = arguments.common.location.resolve()?;
    ensure!(
        deployment.shared_master()?.is_some(),
        "only a master that shares a database has a mirror; give --salt-config and --store"
    );
    let choice = (arguments.restore.then_some(MissingChoice::Restore))
        .or(arguments.revoke.then_some(MissingChoice::Revoke));
    let found = masters::catch_up(&deployment, choice)?;
    if arguments.common.json {
        return print_json(&found);
    }
    found.ids.iter().for_each(|id| say(id.to_string()));
    if let more @ 1.. = found.missing - found.ids.len() {
        say(format!("and {more} more"));
    }
    say(match (found.missing, choice) {
        (0, _) => "No key file is missing.".into(),
        (count, None) => format!(
            "These {count} key files were removed at once, and their minions stay out on this \
             master. Add --restore to put them back, or --revoke to remove them from every master."
        ),
        (count, Some(MissingChoice::Restore)) => format!("These {count} key files are put back."),
        (count, Some(MissingChoice::Revoke)) => {
            format!("These {count} keys are removed from every master.")
        }
    });
    if let Some(lag) = found.lag.filter(|_| choice.is_some()) {
        note(format!("That is not finished yet: {}", Escaped(lag.as_bytes())));
    }
    Ok(())
}
