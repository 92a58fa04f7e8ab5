//! `saltgate prune`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::Args;
use saltgate_core::audit::Actor;
use saltgate_core::os::clock::Time;
use saltgate_core::state::Folder;
use saltgate_core::store::{OperatorPlan, Selection, Verb};
use saltgate_postgres::InDatabase;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;
use saltgate_proto::text::shell_word;
use serde::Serialize;
use serde_json::json;

use super::fleet::Fleet;
use super::key::{ask, carry_out};
use super::print::{cell, print_json, print_table_by_master, roughly, timestamp};
use super::{Location, say};
use crate::history::{KeyFile, SightingsExport, key_files, map_attempts};
use crate::ops::import::sign_of_other_masters;

#[derive(Args)]
pub(super) struct Arguments {
    /// Only these ids: a glob, or a comma-separated list
    #[arg(default_value = "*", hide_default_value = true)]
    glob: String,
    #[command(flatten)]
    location: Location,
    /// How long saltgate must have been running without seeing a minion, such as 90d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    #[arg(required_unless_present = "export")]
    unseen: Option<Duration>,
    /// The minions use no other master. Nodes or masters that share a database count as one
    #[arg(long, conflicts_with = "other_master")]
    only_master: bool,
    /// What `saltgate prune --export` printed on another master of these minions, in the last
    /// hour. Give it once for each other master
    #[arg(long, value_name = "FILE")]
    other_master: Vec<PathBuf>,
    /// Print what this master has seen, for --other-master on another. Nothing is deleted
    #[arg(long, conflicts_with_all = ["glob", "unseen", "yes", "only_master", "other_master"])]
    export: bool,
    /// Also take minions that saltgate has never seen. They may be reaching the master directly
    #[arg(long)]
    include_never_seen: bool,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    /// Only show what would be deleted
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
    master: Option<String>,
}

#[derive(Default)]
struct Survey {
    unseen: Vec<Unseen>,
    /// How many more would go with `--include-never-seen`.
    never_seen: usize,
    watched: Duration,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let mut fleet = Fleet::open(&arguments.location)?;
    if arguments.export {
        return export(&fleet);
    }
    ensure!(!arguments.unseen().is_zero(), "--unseen must be longer than zero");
    let others = other_masters(&fleet, arguments)?;
    let shown = arguments.survey(&fleet, &others)?;
    // If the output is closed, nobody saw the list. That must not end as a success.
    let asked = || -> std::io::Result<bool> {
        show(&shown, arguments)?;
        Ok(arguments.yes || (!shown.unseen.is_empty() && !arguments.dry_run && ask(Verb::Delete)?))
    };
    let confirmed = match arguments.json {
        true => arguments.yes,
        false => asked().map_err(|error| anyhow::anyhow!("nothing changed: {error}"))?,
    };
    let mut deleted = BTreeSet::new();
    let mut result = Ok(());
    if confirmed && !shown.unseen.is_empty() {
        let plan =
            arguments.plan(&fleet, &others, shown.ids())?.by(Actor::this_user("saltgate prune"));
        result = carry_out(&mut fleet, &plan, Verb::Delete, true, |id| {
            if deleted.insert(id.clone()) && !arguments.json {
                say(format!("Key for minion {id} deleted."));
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

fn export(fleet: &Fleet) -> anyhow::Result<()> {
    let mut export = SightingsExport::of(&*fleet.history()?)?;
    for (id, key) in key_files(&fleet.store, &Selection::patterns("*"), &[Folder::Accepted])? {
        export.note(&id, last_file_change(fleet, &id, &key)?);
    }
    print_json(&export)
}

/// The export of each other master. Only the operator can know which masters there are.
fn other_masters(fleet: &Fleet, arguments: &Arguments) -> anyhow::Result<Vec<SightingsExport>> {
    if arguments.only_master || !arguments.other_master.is_empty() {
        return arguments.other_master.iter().map(|path| SightingsExport::read(path)).collect();
    }
    let sharing = fleet.store.database().map(|database| database.masters()).transpose()?;
    let reason = match (&fleet.master, sharing.map_or(0, |masters| masters.len())) {
        (_, 2..) => None,
        (Some(_), _) | (_, 1) => Some("saltgate is in front of a Salt master"),
        (None, 0) => sign_of_other_masters(&fleet.store)?,
    };
    let Some(reason) = reason else { return Ok(Vec::new()) };
    let glob = (arguments.glob != "*").then(|| format!(" {}", shell_word(&arguments.glob)));
    let (glob, flags) = (glob.unwrap_or_default(), arguments.location.flags());
    let command = format!("saltgate prune{glob}{flags} --unseen {}", as_flag(arguments.unseen()));
    bail!(
        "nothing is pruned until you say which masters there are: {reason}, so a minion that is \
         silent here may be alive on another master.\n\
         If the minions use no other master, run:\n  {command} --only-master\n\
         Otherwise run this on each other master, and copy its file to this host:\n  \
         saltgate prune --export > salt2.json\n\
         Then give each of those files here:\n  {command} --other-master salt2.json"
    )
}

/// A length of time as one word. Whole days stay days, where `humantime` would write months.
fn as_flag(length: Duration) -> String {
    let days = length.as_secs() / 86_400;
    match length == Duration::from_secs(days * 86_400) {
        true => format!("{days}d"),
        false => humantime::format_duration(length).to_string().replace(' ', ""),
    }
}

/// When the key came to its folder, or the master renewed its session, whichever was later.
fn last_file_change(fleet: &Fleet, id: &MinionId, key: &KeyFile) -> anyhow::Result<Time> {
    let session = fleet.master.as_ref().map(|master| master.session_renewed(id)).transpose()?;
    Ok(session.flatten().map_or(key.placed, |renewed| renewed.max(key.placed)))
}

impl Arguments {
    fn unseen(&self) -> Duration {
        self.unseen.unwrap_or_default()
    }

    /// Time counts only since the key was accepted, and while saltgate recorded on every master.
    fn survey(&self, fleet: &Fleet, others: &[SightingsExport]) -> anyhow::Result<Survey> {
        let history = fleet.history().context("nothing is pruned without the history")?;
        // Read first: a later watch would cover sign-ins that were not read.
        let watch = SightingsExport::common_watch(&*history, others)?;
        let mut survey = Survey { watched: watch.since(0), ..Survey::default() };
        let keys = key_files(&fleet.store, &Selection::patterns(&self.glob), &[Folder::Accepted])?;
        let known = map_attempts(&*history, &keys, |key, attempts| {
            // A minion that tries and fails is alive. Only one with another key is someone else.
            let tried = attempts.iter().find(|attempt| !attempt.was(Outcome::Denied));
            let got_in = attempts.iter().find(|attempt| attempt.is_admitted() && key.made(attempt));
            (tried.map(|it| it.last), got_in.map(|it| (it.last, it.address, it.master.clone())))
        })?;
        for ((id, key), (tried, got_in)) in keys.into_iter().zip(known) {
            let signs = others.iter().filter_map(|other| other.last_seen(&id)).chain(tried);
            let last_sign = signs.fold(last_file_change(fleet, &id, &key)?, Ord::max);
            // A file that is no key reserves its id on purpose, so it stays.
            if watch.since(last_sign) < self.unseen() || key.fingerprint.is_none() {
                continue;
            }
            if got_in.is_none() && !self.include_never_seen {
                survey.never_seen += 1;
                continue;
            }
            survey.unseen.push(Unseen {
                id,
                fingerprint: key.fingerprint,
                last_seen: got_in.as_ref().map(|(last, ..)| timestamp(*last)),
                address: got_in.as_ref().map(|(_, address, _)| *address),
                master: got_in.and_then(|(.., master)| master),
            });
        }
        Ok(survey)
    }

    /// Leaves out each minion that came back while the question was open. The plan is made first
    /// and confirmed by a new survey, so it never names a key that was accepted after that survey.
    fn plan(
        &self,
        fleet: &Fleet,
        others: &[SightingsExport],
        mut agreed: BTreeSet<MinionId>,
    ) -> anyhow::Result<OperatorPlan> {
        loop {
            let (selection, folders) =
                (Selection::of(agreed.clone()), [Folder::Accepted, Folder::Denied]);
            let plan = OperatorPlan::new(&fleet.store, Verb::Delete, &selection, &folders)?;
            let unseen = self.survey(fleet, others)?.ids();
            if agreed.is_subset(&unseen) {
                return Ok(plan);
            }
            agreed.retain(|id| unseen.contains(id));
        }
    }
}

impl Survey {
    fn ids(&self) -> BTreeSet<MinionId> {
        self.unseen.iter().map(|minion| minion.id.clone()).collect()
    }
}

fn show(survey: &Survey, arguments: &Arguments) -> std::io::Result<()> {
    let (unseen, watched) = (roughly(arguments.unseen()), roughly(survey.watched));
    if survey.watched < arguments.unseen() {
        let on_all = if arguments.other_master.is_empty() { "" } else { " on all masters at once" };
        say(format!("Nothing to prune: saltgate has been watching for only {watched}{on_all}."));
    } else if survey.unseen.is_empty() {
        say(format!("Nothing to prune: no minion is known to be unseen for {unseen}."));
    } else {
        say(format!("These minions are unseen for {unseen}, and their keys would be deleted:"));
        let row = |minion: &Unseen| {
            [
                minion.id.to_string(),
                cell(minion.last_seen.as_ref()),
                cell(minion.address),
                cell(minion.fingerprint),
            ]
        };
        let rows = survey.unseen.iter().map(|minion| (row(minion), minion.master.clone()));
        print_table_by_master(["ID", "LAST SEEN", "ADDRESS", "FINGERPRINT"], rows)?;
    }
    if survey.never_seen > 0 {
        say(format!(
            "Kept, because never seen: {}. They may be reaching the master directly; --include-never-seen takes them too.",
            survey.never_seen
        ));
    }
    Ok(())
}
