//! What `saltgate rekey` prints of the minions.

use saltgate_core::rekey::{Hindrance, Progress, Record, Side};
use saltgate_stock_master::front::SurveyReport;
use serde_json::json;

use super::Host;
use crate::cli::print::{joined, print_json, print_table, say};
use crate::ops::rekey::{KnownPins, pin_name};

const BAR_WIDTH: usize = 40;
/// How many minions `status` lists as text.
const LISTED: usize = 50;

impl Host {
    pub(super) fn status(&self, is_json: bool) -> anyhow::Result<()> {
        let known = self.known_pins()?;
        let (record, flags) = (known.as_ref().map(|it| &it.record), &self.flags);
        let change = known.as_ref().filter(|it| !it.record.is_finished);
        let progress = change.map(|it| it.progress(&self.keys)).transpose()?.unwrap_or_default();
        let next = change.map(|it| self.next_step(&it.record, Some(&progress))).transpose()?;
        let state = match record.map(|it| (it.wanted, it.is_finished)) {
            None => "none",
            Some((Side::New, false)) => "started",
            Some((Side::Old, false)) => "aborting",
            Some((Side::New, true)) => "finished",
            Some((Side::Old, true)) => "aborted",
        };
        if is_json {
            let half = |side| record.map(|record| record.half(side));
            let pem = |side| half(side).map(|half| format!("{}\n", half.pub_key));
            let left = progress.left.iter().map(|(id, pin)| {
                json!({
                    "id": id,
                    "pin": pin_name(change.and_then(|known| known.of(id).0)),
                    "hindrances": pin.hindrances,
                    "remedies": Vec::from_iter(pin.hindrances.iter().map(|it| it.remedy())),
                })
            });
            return print_json(&json!({
                "state": state,
                "old_public_key": pem(Side::Old),
                "new_public_key": pem(Side::New),
                "old_fingerprint": half(Side::Old).and_then(|it| it.fingerprint()),
                "new_fingerprint": half(Side::New).and_then(|it| it.fingerprint()),
                "on_old": progress.on_old,
                "on_new": progress.on_new,
                "unknown": progress.unknown,
                "counted_by": if self.has_master { "jobs" } else { "sign_ins" },
                "left": Vec::from_iter(left),
                "next": next,
            }));
        }
        let Some(change) = change else {
            let last =
                record.map(|it| format!(" The last one ended on the {} key.", it.wanted.name()));
            say(format!("No change of the master key is under way.{}", last.unwrap_or_default()));
            say(format!("To begin one: saltgate rekey start{flags}"));
            return Ok(());
        };
        let Progress { on_old, on_new, unknown, .. } = progress;
        let (total, wanted) = (progress.total(), change.record.wanted.name());
        let moved = total - progress.left.len();
        let bar = "#".repeat((BAR_WIDTH * moved).checked_div(total).unwrap_or(BAR_WIDTH));
        say(format!("[{bar:.<BAR_WIDTH$}] {moved} of {total} minions pin the {wanted} key"));
        say(format!("Old key: {on_old}. New key: {on_new}. Unknown: {unknown}."));
        if !self.has_master {
            say(
                "These counts come from sign-ins, which anyone can forge, so they are only a hint.",
            );
        }
        left(change, &progress, LISTED)?;
        next.into_iter().for_each(say);
        Ok(())
    }

    pub(super) fn next_step(
        &self,
        record: &Record,
        progress: Option<&Progress>,
    ) -> anyhow::Result<String> {
        let flags = &self.flags;
        let watch = format!("`saltgate rekey status{flags}`");
        Ok(match (self.masters_behind(record)?, progress.is_some_and(|it| it.left.is_empty())) {
            (Some(behind), _) => format!("Next: {behind}. Then watch {watch}."),
            (None, true) => format!("Next: saltgate rekey finish{flags}"),
            (None, false) if self.has_master => {
                format!("Next: wait while a job swaps the pins, and watch {watch}.")
            }
            (None, false) => format!(
                "Next: have your master put the {} public key in each minion's minion_master.pub, \
                 and watch {watch}.",
                record.wanted.name()
            ),
        })
    }
}

/// Lists the minions that have not moved, those that need a remedy first.
pub(super) fn left(known: &KnownPins, progress: &Progress, most: usize) -> anyhow::Result<()> {
    let mut left = Vec::from_iter(&progress.left);
    left.sort_by_key(|(_, pin)| pin.hindrances.is_empty());
    let rows = left.iter().take(most).map(|(id, pin)| {
        [id.to_string(), pin_name(known.of(id).0).into(), remedies(&pin.hindrances)]
    });
    if !left.is_empty() {
        print_table(["LEFT", "PIN", "REMEDY"], &Vec::from_iter(rows))?;
    }
    more(left.len().saturating_sub(most));
    Ok(())
}

pub(super) fn survey(report: &SurveyReport) {
    let ((hindered, named), (silent, ids)) = (&report.hindered, &report.silent);
    if *hindered > 0 {
        say("These minions would break, so their pins are not swapped until you fix them:");
        named.iter().for_each(|it| say(format!("  {}: {}", it.id, remedies(&it.hindrances))));
        more(hindered - named.len());
        say("Once the master runs on the new key, they have no pillar until they have moved.");
    }
    if named.iter().any(|it| it.hindrances.contains(&Hindrance::SignPubMessages)) {
        say("Fix those with sign_pub_messages first: they take no job from then on.");
    }
    if *silent > 0 {
        say(format!(
            "These minions did not answer, and are checked when they appear: {}",
            joined(ids)
        ));
        more(silent - ids.len());
    }
    if hindered + silent == 0 {
        say(format!("All {} minions can be moved by a job.", report.accepted));
    }
}

fn remedies(hindrances: &[Hindrance]) -> String {
    Vec::from_iter(hindrances.iter().map(|it| it.remedy())).join("; ")
}

fn more(count: usize) {
    if count > 0 {
        say(format!("and {count} more"));
    }
}
