//! `saltgate restore`.

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;

use super::backup::with_site;
use super::export::counts;
use super::salt_setup::confirmed;
use super::{Location, print_json, say};
use crate::backup::{Restore, Review};
use crate::id::MinionId;

/// How many of the ids that change are named.
const EXAMPLES: usize = 10;

#[derive(Args)]
pub(super) struct Arguments {
    /// A file from `saltgate backup`
    file: PathBuf,
    #[command(flatten)]
    location: Location,
    /// Do not ask before replacing the state
    #[arg(short, long)]
    yes: bool,
    /// Only check the backup, and show what would change. The daemon may be serving
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Print JSON. It never asks, and replaces state only with -y
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let Arguments { file, location, yes, dry_run, json } = arguments;
    let restore = with_site(&location.resolve()?, |site| Restore::prepare(site, file, *dry_run))?;
    if !json {
        show(&restore.review);
    }
    let goes_on = !dry_run && (*yes || !restore.review.replaces_state || (!json && confirmed()?));
    let kept = if goes_on { restore.apply()? } else { Vec::new() };
    if *json {
        let mut report = serde_json::to_value(&restore.review)?;
        report["restored"] = goes_on.into();
        report["kept_at"] = kept.iter().map(|path| path.to_string_lossy()).collect();
        print_json(&report)?;
    } else if goes_on {
        kept.iter().for_each(|path| say(format_args!("What was there is in {}.", path.display())));
        say("Restored.");
    } else if *dry_run {
        say("The backup is sound. This is a dry run, so nothing changed.");
    }
    ensure!(goes_on || *dry_run, "nothing changed; -y answers yes");
    Ok(())
}

fn show(review: &Review) {
    say(format_args!("Taken at {}. Keys: {}.", review.manifest.taken, counts(&review.keys)));
    if review.changes_master_key {
        say("The master key changes. Minions that know the current one will refuse this one.");
    }
    match &review.reversals {
        Some(reversals) => {
            name("Keys that are not accepted now, and will be again", &reversals.accepted_again);
            name("Keys that will no longer be accepted", &reversals.no_longer_accepted);
            name("Ids that will no longer be rejected", &reversals.no_longer_rejected);
        }
        None => say(
            "There are no keys here to compare with. Any that were deleted or rejected since then \
             are accepted again: revoke them before you start the daemon.",
        ),
    }
    let live = review.live_tokens.len();
    match review.withheld_tokens {
        Some(withheld) => say(format_args!(
            "Join tokens: {live} live. Uses spent since then stay spent, {withheld} removed since \
             stay removed, and any made since are lost."
        )),
        None if live > 0 => say(format_args!(
            "Join tokens: {live} live. Any that were spent or revoked since then work again: see \
             `saltgate token list` before you start the daemon."
        )),
        None => {}
    }
}

fn name(what: &str, ids: &[MinionId]) {
    if !ids.is_empty() {
        say(format_args!("{what}: {}", ids.len()));
        ids.iter().take(EXAMPLES).for_each(|id| say(format_args!("  {id}")));
    }
    if ids.len() > EXAMPLES {
        say("  ... (--dry-run --json names them all)");
    }
}
