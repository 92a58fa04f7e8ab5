//! `saltgate restore`.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use saltgate_core::store::Selection;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::text::Escaped;

use super::print::{confirmed, counts, word};
use super::{Location, note, print_json, say};
use crate::ops::backup::{FleetMatch, KeptOut, KeptOutReason, Request, Restore, Review};

/// How many ids of each list are named.
const EXAMPLES: usize = 10;
const UNSIGNED: &str = "This backup is unsigned, so a change to it cannot be noticed. Whoever could \
    write to it decides who gets in.";

#[derive(Args)]
pub(super) struct Arguments {
    /// A file from `saltgate backup`
    file: PathBuf,
    #[command(flatten)]
    location: Location,
    /// The fingerprint that `saltgate backup` printed [default: this state folder's own key]
    #[arg(long, value_name = "FINGERPRINT")]
    signed_by: Option<Fingerprint>,
    /// Let -y restore an unsigned backup into a state folder that signs its own
    #[arg(long, conflicts_with = "signed_by")]
    unsigned: bool,
    /// The file with the age secret key that opens an encrypted backup
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// A copy of the audit log from after the backup: the folder `audit`, or what `saltgate audit
    /// --json` printed. What it revokes stays out. Repeat it for several
    #[arg(long, value_name = "PATH")]
    audit_log: Vec<PathBuf>,
    /// Bring back the keys of these ids although they were deleted or rejected since: a glob, or a
    /// comma-separated list. An id that has another accepted key now must be named in full
    #[arg(long, value_name = "GLOB")]
    bring_back: Vec<String>,
    /// Bring back the master's key although it was changed since
    #[arg(long)]
    bring_back_master_key: bool,
    /// Answer yes
    #[arg(short, long)]
    yes: bool,
    /// Only check the backup, and show what would change. The daemon may be serving
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Print JSON. It never asks, so give -y to confirm
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let both = |ids: &String| [Selection::literal(ids), Selection::patterns(ids)];
    let request = Request {
        file: arguments.file.clone(),
        dry_run: arguments.dry_run,
        signed_by: arguments.signed_by,
        identity_file: arguments.identity.clone(),
        audit_logs: arguments.audit_log.clone(),
        bring_back: arguments.bring_back.iter().flat_map(both).collect(),
        brings_back_master_key: arguments.bring_back_master_key,
    };
    arguments.carry_out(&Restore::prepare(&arguments.location.resolve()?, &request)?)
}

impl Arguments {
    fn carry_out(&self, restore: &Restore<'_>) -> anyhow::Result<()> {
        let (Self { yes, dry_run, json, .. }, review) = (self, &restore.review);
        let is_unsigned = review.manifest.signed_by.is_none();
        if !json {
            self.show(review);
        }
        if is_unsigned {
            if *json { note(format!("warning: {UNSIGNED}")) } else { say(UNSIGNED) }
        }
        // Without this, a script would restore a signed backup whose signature someone has taken off.
        ensure!(
            !(*yes && is_unsigned && review.signs) || self.unsigned,
            "nothing changed: this state folder signs its backups, so someone may have taken the \
             signature off. If you trust the file, add --unsigned, or answer the question without -y"
        );
        let goes_on = !dry_run && (*yes || !review.needs_confirmation() || (!json && confirmed()?));
        let kept = if goes_on { restore.apply()? } else { Vec::new() };
        if *json {
            let mut report = serde_json::to_value(review)?;
            report["restored"] = goes_on.into();
            report["kept_at"] = kept.iter().map(|path| path.to_string_lossy()).collect();
            report["bring_back_command"] = self.bring_back_command(review).into();
            print_json(&report)?;
        } else if goes_on {
            kept.iter().for_each(|it| say(format!("What was replaced is in {}.", it.display())));
            say("Restored.");
        } else if *dry_run {
            say("The backup is sound. This is a dry run, so nothing changed.");
        }
        ensure!(goes_on || *dry_run, "nothing changed; -y answers yes");
        Ok(())
    }

    fn show(&self, review: &Review) {
        say(format!("Taken at {}. Keys: {}.", review.manifest.taken, counts(&review.keys)));
        review.manifest.signed_by.inspect(|key| say(format!("Signed by {key}")));
        if let Some(time) = &review.audit_log_ends {
            say(format!("The audit log that you gave ends at {time}. Nothing later is known."));
        }
        self.show_master(review);
        if let Some(reversals) = &review.reversals {
            name("Keys that are not accepted now, and will be again", &reversals.accepted_again);
            name("Keys that will no longer be accepted", &reversals.no_longer_accepted);
            name("Ids that will no longer be rejected", &reversals.no_longer_rejected);
        }
        name("Keys that --bring-back brings back", &review.brought_back);
        if review.brought_back.is_empty() && !self.bring_back.is_empty() {
            say("--bring-back matches no key that it can bring back.");
        }
        name("Keys that were accepted since and are lost, so their minions are new", &review.lost);
        name("Keys of the backup that stay out", &Vec::from_iter(review.kept_out.iter().map(line)));
        if let Some(command) = self.bring_back_command(review) {
            say(
                "If that was a mistake, this brings them back. Name ids in place of '*' for only some:",
            );
            say(format!("  {command}"));
        }
        if review.kept_out.iter().any(|key| key.why == KeptOutReason::Replaced) {
            say("To take back an id that has another key now, name it in full after --bring-back.");
        }
        show_gap(review);
        let (live, withheld) = (review.live_tokens.len(), review.withheld_tokens);
        if live + withheld > 0 {
            say(format!(
                "Join tokens: {live} live. {withheld} of the backup's stay out, since they were or may \
                 have been used or revoked."
            ));
        }
        if let stubs @ 1.. = review.withheld_stubs {
            say(format!("Autosign stubs that stay out, since they may have been used: {stubs}"));
        }
    }

    fn show_master(&self, review: &Review) {
        if review.store == FleetMatch::Other {
            say("This folder holds another store than the backup's, which the backup replaces.");
        }
        if review.changes_master_key {
            say("The master key changes. Minions that know the current one will refuse this one.");
        }
        let shown = |files: &[String]| Escaped(files.join(", ").as_bytes()).to_string();
        if review.store == FleetMatch::Same && !review.master_files.is_empty() {
            say(format!("The master's files that come back: {}.", shown(&review.master_files)));
        }
        if !review.kept_master_files.is_empty() {
            let files = shown(&review.kept_master_files);
            say(format!("The master's key was changed since, and stays: {files}."));
            say("If that was a mistake, this brings the old key back:");
            say(format!("  {} --bring-back-master-key", self.command()));
        }
    }

    fn bring_back_command(&self, review: &Review) -> Option<String> {
        let can = review.kept_out.iter().any(|key| key.why != KeptOutReason::Blocked);
        can.then(|| format!("{} --bring-back '*'", self.command()))
    }

    /// This restore once more, for the operator to paste.
    fn command(&self) -> String {
        let mut words =
            vec![format!("saltgate restore {}{}", word(&self.file), self.location.flags())];
        words.extend(self.signed_by.map(|key| format!("--signed-by {key}")));
        words.extend(self.identity.iter().map(|file| format!("--identity {}", word(file))));
        words.extend(self.audit_log.iter().map(|log| format!("--audit-log {}", word(log))));
        words.extend(self.unsigned.then(|| "--unsigned".into()));
        words.join(" ")
    }
}

/// Says so if keys come back that may have been revoked.
fn show_gap(review: &Review) {
    let Some(gap) = &review.audit_gap else { return };
    let is_asked_for = |id| review.brought_back.binary_search(id).is_ok();
    match &review.reversals {
        None => say(
            "There are no keys here to compare with. Any that were deleted or rejected since then \
             are accepted again: revoke them before you start the daemon.",
        ),
        Some(keys) if keys.accepted_again.iter().all(is_asked_for) => return,
        Some(_) => say("A key that is accepted again may have been deleted or rejected since."),
    }
    say(format!(
        "That is because {gap}. If you have a copy of the later audit log, give it with --audit-log."
    ));
}

fn line(KeptOut { id, state, why, time }: &KeptOut) -> String {
    let why = match why {
        KeptOutReason::Deleted => "deleted",
        KeptOutReason::Rejected => "rejected",
        KeptOutReason::Replaced => "replaced by another key",
        KeptOutReason::Blocked => {
            return format!("{id} ({state} then; move away the folder that has its name)");
        }
    };
    let time = time.as_ref().map_or("since".into(), |time| format!("at {time}"));
    format!("{id} ({state} then, {why} {time})")
}

fn name(what: &str, ids: &[impl Display]) {
    if !ids.is_empty() {
        say(format!("{what}: {}", ids.len()));
        ids.iter().take(EXAMPLES).for_each(|id| say(format!("  {id}")));
    }
    if ids.len() > EXAMPLES {
        say("  ... (--dry-run --json names them all)");
    }
}
