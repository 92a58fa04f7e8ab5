//! Accept, reject and delete: show the plan, ask, and report.

use std::collections::BTreeSet;
use std::io::{self, Write};

use anyhow::{anyhow, bail, ensure};
use saltgate_core::audit::Actor;
use saltgate_core::state::Folder;
use saltgate_core::store::{Change, OperatorPlan, Selection, SkipReason, Store, Verb};
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;

use super::Arguments;
use super::finger::HashType;
use super::output::Group;
use crate::cli::fleet::Fleet;
use crate::cli::print::{ago, cell, read_answer};
use crate::cli::{note, say};
use crate::history::KeyFile;

pub(super) fn run(
    mut fleet: Fleet,
    arguments: &Arguments,
    verb: Verb,
    pattern: Option<&str>,
    hash_type: HashType,
) -> anyhow::Result<()> {
    fleet.store.ensure_in_use()?;
    let output = arguments.output.open()?;
    if let Some(master) = fleet.master.as_mut().filter(|_| arguments.preserve_minions) {
        master.preserve_minions();
    }
    let selection = arguments.selection(pattern, &fleet.store)?;
    let folders = arguments.folders(verb);
    let plan = OperatorPlan::new(&fleet.store, verb, &selection, &folders)?;
    let ids = BTreeSet::from_iter(plan.listed.values().flatten());
    ensure!(
        verb != Verb::Accept || !selection.is_ambiguous(&ids),
        "{} ids offer the key with that fingerprint; name the id in full",
        ids.len()
    );
    let plan = plan.by(Actor::this_user("saltgate key"));
    let silent = arguments.quiet && arguments.yes;
    if plan.listed.is_empty() && plan.refused.is_empty() && !silent {
        say(no_match(verb, pattern.unwrap_or("*"), &folders));
    }
    if verb == Verb::Reject && pattern.is_some() && !folders.contains(&Folder::Accepted) {
        note_still_accepted(&fleet.store, &selection)?;
    }
    let show = || {
        writeln!(io::stdout(), "The following keys are going to be {}:", past_tense(verb))?;
        let group = |folder| Some(Group::names(folder, plan.listed.get(&folder)?.iter().cloned()));
        output.print(&Vec::from_iter(folders.iter().copied().filter_map(group)))
    };
    let shown = if plan.listed.is_empty() || silent { Ok(()) } else { show() };
    plan.refused.iter().for_each(|(id, refusal)| explain(verb, id, refusal));
    for (id, folder) in plan.replacements() {
        note(format!("The denied key of {id} takes the place of its {} key.", folder.name()));
    }
    if plan.listed.is_empty() {
        return Ok(());
    }
    if verb == Verb::Accept && !arguments.yes {
        show_origins(&fleet, &plan, hash_type)?;
    }
    // With -y, a reader that has left must not stop a revocation. Without, nobody saw the list.
    let confirmed = arguments.yes
        || shown.and_then(|()| ask(verb)).map_err(|error| anyhow!("nothing changed: {error}"))?;
    if !confirmed {
        return Ok(());
    }
    carry_out(&mut fleet, &plan, verb, arguments.rotate_aes_key, |id| {
        if !silent {
            say(format!("Key for minion {id} {}.", past_tense(verb)));
        }
    })
}

/// Makes the changes, and tells a stock master. It then calls `done` for each that is on disk.
///
/// Nothing is printed until all that is over, since a reader may stop reading for any time.
pub(in crate::cli) fn carry_out(
    fleet: &mut Fleet,
    plan: &OperatorPlan,
    verb: Verb,
    may_rotate: bool,
    mut done: impl FnMut(&MinionId),
) -> anyhow::Result<()> {
    let store = &fleet.store.clone().rotating(may_rotate);
    ensure!(
        may_rotate || fleet.master.is_none() || !store.is_shared(),
        "--rotate-aes-key=false has no effect on masters that share a database: each rotates after a revocation"
    );
    if fleet.master.is_some() {
        store.disk().sweep_staging()?;
    }
    let (mut changed, mut notes) = (Vec::new(), Vec::new());
    plan.carry_out(store, |Change { id, .. }, result| match result {
        Ok(()) => changed.push(id.clone()),
        Err(error) => notes.push(format!("Key for minion {id} not {}: {error}", past_tense(verb))),
    });
    let failed = notes.len();
    let mirrored = fleet.update_mirror();
    let master = fleet.master.as_mut();
    let told = master.map(|it| it.after_changes(store, (plan, verb), &changed, &mut notes));
    changed.iter().for_each(&mut done);
    notes.into_iter().for_each(note);
    mirrored.and(told.transpose())?;
    ensure!(failed == 0, "keys that were not {}: {failed}", past_tense(verb));
    if let Some(missing) = store.audit().and_then(|audit| audit.take_unrecorded()) {
        bail!("the keys are {}, but {missing}", past_tense(verb));
    }
    Ok(())
}

/// `-r` leaves accepted keys alone, as in salt-key. Whoever names one must not think it revoked.
fn note_still_accepted(store: &Store, selection: &Selection) -> anyhow::Result<()> {
    let ids = selection.ids(store, Folder::Accepted)?;
    let Some(first) = ids.first() else { return Ok(()) };
    let who = match ids.len() {
        1 => format!("The key of {first} is accepted, and stays"),
        count => format!("{count} matching keys, such as that of {first}, are accepted, and stay"),
    };
    note(format!("{who} so. To reject accepted keys, add --include-accepted."));
    Ok(())
}

/// Each key's fingerprint, and who offered it. On standard error, so that the rest is salt-key's.
///
/// If a file is swapped after the plan saw it, the plan fails, whichever version is shown here.
fn show_origins(fleet: &Fleet, plan: &OperatorPlan, hash_type: HashType) -> anyhow::Result<()> {
    let history = fleet.history_at_hand();
    for (&folder, ids) in &plan.listed {
        let mut histories = Vec::new();
        let _ = history
            .each_of(&Vec::from_iter(ids), &mut |attempts| histories.push(attempts.to_vec()));
        let mut histories = histories.into_iter();
        fleet.store.each(&Vec::from_iter(ids.iter().cloned()), |store, id| {
            let attempts = histories.next().unwrap_or_default();
            let Some(key) = KeyFile::read(store, folder, id)? else { return Ok(()) };
            let (mut origins, mut listed) = (Vec::new(), BTreeSet::new());
            for attempt in attempts {
                if key.made(&attempt) && listed.insert(attempt.address) {
                    origins.push(format!("{} ({})", attempt.address, ago(attempt.last)));
                }
            }
            if origins.is_empty() {
                origins.push("an unknown address".into());
            }
            let file = store.read(folder, id).ok().flatten();
            let fingerprint = file.and_then(|(_, file)| hash_type.show(&file));
            note(format!("  {id}: {} from {}", cell(fingerprint), origins.join(" and ")));
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

/// An empty line takes the default. The end of the input is no answer, and so a no.
pub(in crate::cli) fn ask(verb: Verb) -> io::Result<bool> {
    let by_default = verb != Verb::Delete;
    let mut out = io::stdout();
    write!(out, "Proceed? [{}] ", if by_default { "n/Y" } else { "N/y" })?;
    out.flush()?;
    let answer = read_answer()?;
    if answer.is_empty() {
        note("\nNo answer, so nothing changed. -y answers yes.");
        return Ok(false);
    }
    Ok(answer.trim_ascii().first().map_or(by_default, |first| first.eq_ignore_ascii_case(&b'y')))
}

fn no_match(verb: Verb, pattern: &str, folders: &[Folder]) -> String {
    let word =
        |&folder: &Folder| if folder == Folder::Pending { "unaccepted" } else { folder.name() };
    let words: Vec<_> = folders.iter().map(word).collect();
    let states = match words.split_last() {
        Some((last, others)) if !others.is_empty() && verb != Verb::Delete => {
            format!("{} or {last}", others.join(", "))
        }
        // salt-key says this of a deletion too, and scripts look for it.
        _ => word(&Folder::Pending).to_owned(),
    };
    format!("The key glob '{}' does not match any {states} keys.", Escaped(pattern.as_bytes()))
}

fn explain(verb: Verb, id: &MinionId, refusal: &SkipReason) {
    note(match refusal {
        SkipReason::Invalid(cause) => format!("Unable to accept invalid key for {id}.\n  {cause}"),
        SkipReason::Changed => {
            format!("Key for minion {id} not {}: it changed meanwhile.", past_tense(verb))
        }
        SkipReason::Outranked(folder) => format!(
            "Key for minion {id} not {}: the id is also {}; run `saltgate fsck`.",
            past_tense(verb),
            folder.name()
        ),
        SkipReason::WouldDisplace(folder) => {
            let remedy = match (verb, folder) {
                (Verb::Accept, Folder::Rejected) => "name the id in full, with --include-rejected",
                (Verb::Accept, _) => "name the id in full",
                _ => "add --include-accepted; -d with --with-finger removes the denied key alone",
            };
            format!(
                "The denied key of {id} is left alone: it would replace the {} key. For that, \
                 {remedy}.",
                folder.name()
            )
        }
    });
}

fn past_tense(verb: Verb) -> &'static str {
    match verb {
        Verb::Accept => "accepted",
        Verb::Reject => "rejected",
        Verb::Delete => "deleted",
    }
}
