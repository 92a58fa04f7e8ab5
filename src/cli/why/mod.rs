//! `saltgate why`.

mod wording;

use std::io::{self, Write};

use clap::Args;
use saltgate_core::history::Attempt;
use saltgate_core::state::Folder;
use saltgate_core::store::{Selection, Store};
use saltgate_core::telemetry::sightings::REQUEST;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;
use serde_json::{Value, json};

use wording::Case;

use super::Common;
use super::fleet::Fleet;
use super::print::{cell, print_json, print_table_by_master, timestamp};
use crate::history::{KeyFile, diagnose, similar_ids};
use crate::ops::rekey::pin_name;

#[derive(Args)]
pub(super) struct Arguments {
    /// The minion's id, as it is or as a listing shows it
    id: String,
    #[command(flatten)]
    common: Common,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let fleet = Fleet::open(&arguments.common.location)?;
    let (store, id) = (&fleet.store, &resolve(&arguments.id, &fleet.store)?);
    let history = fleet.history_at_hand();
    let attempts = history.attempts(id)?;
    let key = store.current(id)?.map(|seen| KeyFile::read(store, seen.folder, id));
    let (key, denied) = (key.transpose()?.flatten(), KeyFile::read(store, Folder::Denied, id)?);
    let is_unknown = attempts.is_empty() && key.is_none();
    let similar = if is_unknown { similar_ids(id, store, &*history)? } else { Vec::new() };
    let case = Case {
        id,
        key: key.as_ref(),
        flags: arguments.common.location.flags(),
        has_master: fleet.master.is_some(),
        has_nodes: store.is_shared(),
        watching_since: history.watch()?.start(),
        similar: &similar,
    };
    let found = diagnose(key.as_ref(), denied.as_ref(), &attempts);
    let findings = Vec::from_iter(found.iter().map(|diagnosis| case.explain(diagnosis)));
    let is_accepted = key.is_some_and(|key| key.folder == Folder::Accepted);
    let pin = fleet.pins().filter(|_| is_accepted).map(|pins| pins.of(id));
    if arguments.common.json {
        let mut report = json!({
            "id": id,
            "state": key.map(|key| key.folder),
            "fingerprint": key.and_then(|key| key.fingerprint),
            "denied_fingerprint": denied.and_then(|denied| denied.fingerprint),
            "findings": findings,
            "sign_ins": Vec::from_iter(attempts.iter().map(attempt_json)),
            "similar": similar,
        });
        if let Some((side, pin)) = &pin {
            (report["pin"], report["pin_hindrances"]) =
                (pin_name(*side).into(), json!(pin.hindrances));
        }
        return print_json(&report);
    }
    let mut out = io::stdout();
    for finding in &findings {
        writeln!(out, "{}", finding.explanation)?;
        for remedy in &finding.remedies {
            writeln!(out, "  {}:\n    {}", remedy.purpose, remedy.command)?;
        }
        writeln!(out)?;
    }
    if let Some((side, pin)) = &pin {
        writeln!(
            out,
            "The master's key is being changed. This minion's pin: {}.",
            pin_name(*side)
        )?;
        for hindrance in &pin.hindrances {
            writeln!(out, "  To let a job swap it: {}.", hindrance.remedy())?;
        }
        writeln!(out)?;
    }
    if !attempts.is_empty() {
        let headings = ["LAST", "OUTCOME", "ADDRESS", "TIMES", "FIRST", "TRANSPORT", "PROTOCOL"];
        print_table_by_master(
            headings,
            attempts.iter().map(|it| (attempt_row(it), it.master.clone())),
        )?;
    }
    if attempts.iter().any(|attempt| attempt.outcome == REQUEST) {
        writeln!(
            out,
            "\n\"{REQUEST}\" is no sign-in: it is a job return, a pillar request or the like."
        )?;
    }
    Ok(())
}

/// No id holds a backslash, so a name that does is one that a listing has escaped.
fn resolve(name: &str, store: &Store) -> anyhow::Result<MinionId> {
    let fault = match MinionId::stored(name.as_bytes()) {
        Ok(id) => return Ok(id),
        Err(fault) => fault,
    };
    for folder in Folder::ALL {
        if let Some(id) = Selection::literal(name).ids(store, folder)?.pop() {
            return Ok(id);
        }
    }
    anyhow::bail!("no minion can sign in as `{}`: {fault}", Escaped(name.as_bytes()))
}

fn attempt_json(attempt: &Attempt) -> Value {
    json!({
        "outcome": attempt.outcome,
        "address": attempt.address,
        "first": timestamp(attempt.first),
        "last": timestamp(attempt.last),
        "count": attempt.count,
        "transport": attempt.transport,
        "version": attempt.version,
        "fingerprint": attempt.fingerprint,
        "reason": attempt.reason,
        "master": attempt.master,
    })
}

fn attempt_row(attempt: &Attempt) -> [String; 7] {
    [
        timestamp(attempt.last),
        Escaped(attempt.outcome.as_bytes()).to_string(),
        attempt.address.to_string(),
        attempt.count.to_string(),
        timestamp(attempt.first),
        Escaped(attempt.transport.as_bytes()).to_string(),
        cell(attempt.version),
    ]
}
