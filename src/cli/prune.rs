//! `saltgate prune`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::fleet::Fleet;
use super::key::{ask, carry_out};
use super::minions::key_files;
use super::print::{cell, print_json, print_table, roughly, timestamp};
use super::{Location, say};
use crate::audit::Actor;
use crate::crypto::Fingerprint;
use crate::id::MinionId;
use crate::outcome::Outcome;
use crate::store::{Folder, Plan, Selection, Verb};

#[derive(Args)]
pub(super) struct Arguments {
    /// Only these ids: a glob, or a comma-separated list
    #[arg(default_value = "*", hide_default_value = true)]
    glob: String,
    #[command(flatten)]
    location: Location,
    /// How long saltgate must have been running without seeing a minion, such as 90d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    unseen: Duration,
    /// Also take minions that saltgate has never seen. They may be reaching the master directly
    #[arg(long)]
    include_never_seen: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Only show what would go
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Print JSON. It never asks, and deletes only with -y
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Unseen {
    id: MinionId,
    fingerprint: Option<Fingerprint>,
    last_seen: Option<String>,
    address: Option<IpAddr>,
}

#[derive(Default)]
struct Survey {
    unseen: Vec<Unseen>,
    /// How many more would go with `--include-never-seen`.
    never_seen: usize,
    watched: Duration,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    ensure!(!arguments.unseen.is_zero(), "--unseen must be longer than zero");
    let mut fleet = Fleet::open(&arguments.location)?;
    let shown = survey(&fleet, arguments)?;
    // A reader that has left saw no list, so that must not end as a success.
    let asked = || {
        show(&shown, arguments)?;
        std::io::Result::Ok(
            arguments.yes || (!shown.unseen.is_empty() && !arguments.dry_run && ask(Verb::Delete)?),
        )
    };
    let confirmed = match arguments.json {
        true => arguments.yes,
        false => asked().map_err(|error| anyhow::anyhow!("nothing changed: {error}"))?,
    };
    let mut deleted = BTreeSet::new();
    let mut result = Ok(());
    if confirmed && !shown.unseen.is_empty() {
        let plan = plan(&fleet, arguments, shown.ids())?.by(Actor::this_user("saltgate prune"));
        result = carry_out(&mut fleet, &plan, Verb::Delete, true, |id| {
            if deleted.insert(id.clone()) && !arguments.json {
                say(format_args!("Key for minion {id} deleted."));
            }
        });
    }
    if arguments.json {
        print_json(&json!({
            "unseen": shown.unseen,
            "deleted": deleted,
            "kept_never_seen": shown.never_seen,
            "watched_seconds": shown.watched.as_secs(),
        }))?;
    }
    result
}

impl Survey {
    fn ids(&self) -> BTreeSet<MinionId> {
        self.unseen.iter().map(|minion| minion.id.clone()).collect()
    }
}

/// A minion that came back while the question was open stays. The plan is made before the look
/// that confirms it, so it never names a key that was accepted after that look.
fn plan(
    fleet: &Fleet,
    arguments: &Arguments,
    mut agreed: BTreeSet<MinionId>,
) -> anyhow::Result<Plan> {
    loop {
        let (selection, folders) =
            (Selection::of(agreed.clone()), [Folder::Accepted, Folder::Denied]);
        let plan = Plan::new(&fleet.store, Verb::Delete, &selection, &folders)?;
        let unseen = survey(fleet, arguments)?.ids();
        if agreed.is_subset(&unseen) {
            return Ok(plan);
        }
        agreed.retain(|id| unseen.contains(id));
    }
}

/// Time counts only while saltgate was recording, and only since the key was accepted.
fn survey(fleet: &Fleet, arguments: &Arguments) -> anyhow::Result<Survey> {
    let history = fleet.history().context("nothing is pruned without the history")?;
    // Read first: a later watch would cover sign-ins that were not read.
    let watch = history.watch()?;
    let mut survey = Survey { watched: watch.since(0), ..Survey::default() };
    let keys = key_files(&fleet.store, &Selection::patterns(&arguments.glob), &[Folder::Accepted])?;
    let mut known = Vec::with_capacity(keys.len());
    history.each_of(&Vec::from_iter(keys.iter().map(|(id, _)| id)), |attempts| {
        let (_, key) = &keys[known.len()];
        // A minion that tries and fails is alive too. Only one with another key is someone else.
        let tried = attempts.iter().find(|attempt| !attempt.was(Outcome::Denied));
        let got_in = attempts.iter().find(|attempt| attempt.is_admitted() && key.made(attempt));
        known.push((tried.map(|it| it.last), got_in.map(|it| (it.last, it.address))));
    })?;
    for ((id, key), (tried, got_in)) in keys.into_iter().zip(known) {
        let session =
            fleet.master.as_ref().map(|master| master.session_renewed(&id)).transpose()?;
        let signs = [tried, session.flatten()];
        let last_sign = signs.into_iter().flatten().fold(key.placed, Ord::max);
        // A file that is no key holds its id against all comers, on purpose.
        if watch.since(last_sign) < arguments.unseen || key.fingerprint.is_none() {
            continue;
        }
        if got_in.is_none() && !arguments.include_never_seen {
            survey.never_seen += 1;
            continue;
        }
        survey.unseen.push(Unseen {
            id,
            fingerprint: key.fingerprint,
            last_seen: got_in.map(|(last, _)| timestamp(last)),
            address: got_in.map(|(_, address)| address),
        });
    }
    Ok(survey)
}

fn show(survey: &Survey, arguments: &Arguments) -> std::io::Result<()> {
    let (unseen, watched) = (roughly(arguments.unseen), roughly(survey.watched));
    if survey.watched < arguments.unseen {
        say(format_args!("Nothing to prune: saltgate has been watching for only {watched}."));
    } else if survey.unseen.is_empty() {
        say(format_args!("Nothing to prune: no minion is known to be unseen for {unseen}."));
    } else {
        say(format_args!(
            "These minions are unseen for {unseen}, and their keys would be deleted:"
        ));
        let row = |minion: &Unseen| {
            [
                minion.id.to_string(),
                cell(minion.last_seen.as_ref()),
                cell(minion.address),
                cell(minion.fingerprint),
            ]
        };
        let rows = Vec::from_iter(survey.unseen.iter().map(row));
        print_table(["ID", "LAST SEEN", "ADDRESS", "FINGERPRINT"], &rows)?;
    }
    if survey.never_seen > 0 {
        say(format_args!(
            "Kept, because never seen: {}. They may be reaching the master directly; --include-never-seen takes them too.",
            survey.never_seen
        ));
    }
    Ok(())
}
