//! What the operator is shown of a restore before it changes anything.

use std::collections::BTreeMap;

use saltgate_core::state::Folder;
use saltgate_proto::id::MinionId;
use serde::Serialize;

use super::archive::Manifest;
use super::keys::{FleetMatch, KeptOut, KeyChange};
use super::later_changes::KeyEntry;
use super::plan::{Inputs, RestorePlan};
use super::swap::Step;

/// What a restore would do.
#[derive(Serialize)]
pub struct Review {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// The backup's, by state, reserved ids among them.
    pub keys: BTreeMap<&'static str, usize>,
    pub store: FleetMatch,
    /// Whether there is state already.
    pub replaces_state: bool,
    /// Whether minions know another master key now.
    pub changes_master_key: bool,
    /// The master's files that come from the backup.
    pub master_files: Vec<String>,
    /// The master's private keys that were changed since, and stay.
    pub kept_master_files: Vec<String>,
    /// Absent if there are no keys to compare with.
    pub reversals: Option<Reversals>,
    pub kept_out: Vec<KeptOut>,
    /// The ids that `--bring-back` brings back.
    pub brought_back: Vec<MinionId>,
    /// Accepted since, with a key that is neither here nor in the backup.
    pub lost: Vec<MinionId>,
    /// Why a later revocation may be unknown.
    pub audit_gap: Option<String>,
    /// The time of the last line in the operator's copy of the audit log.
    pub audit_log_ends: Option<String>,
    /// The tokens that will admit minions.
    pub live_tokens: Vec<String>,
    /// How many of the backup's tokens stay out.
    pub withheld_tokens: usize,
    /// How many stubs stay out because they may be spent.
    pub withheld_stubs: usize,
    /// Whether this state folder signs its backups.
    #[serde(skip)]
    pub signs: bool,
}

/// The ids whose state a restore changes.
#[derive(Serialize)]
pub struct Reversals {
    /// They get the accepted key of the backup.
    pub accepted_again: Vec<MinionId>,
    /// They lose the key that is accepted now.
    pub no_longer_accepted: Vec<MinionId>,
    pub no_longer_rejected: Vec<MinionId>,
}

impl Review {
    pub(super) fn new(
        manifest: Manifest,
        inputs: &Inputs<'_>,
        plan: &RestorePlan,
        signs: bool,
    ) -> Self {
        let Inputs { saved, given, .. } = inputs;
        let ids = |wanted: fn(&KeyChange) -> bool| {
            plan.keys.changes.iter().filter(|it| wanted(it)).map(|it| it.id.clone()).collect()
        };
        let reversals = (plan.fleet_match != FleetMatch::New).then(|| Reversals {
            accepted_again: ids(|it| has_key(it.after, Folder::Accepted)),
            no_longer_accepted: ids(|it| has_key(it.before, Folder::Accepted)),
            no_longer_rejected: ids(|it| {
                let is_rejected = |entry| matches!(entry, Some((Folder::Rejected, _)));
                is_rejected(it.before) && !is_rejected(it.after)
            }),
        });
        let brought =
            |step: &Step| if let Step::Bring(name) = step { Some(name.clone()) } else { None };
        Self {
            manifest,
            keys: Folder::ALL.map(|folder| (folder.name(), saved.keys.count(folder))).into(),
            store: plan.fleet_match,
            replaces_state: plan.has_state,
            changes_master_key: plan.master.changes_key,
            master_files: plan.master.steps.iter().filter_map(brought).collect(),
            kept_master_files: plan.master.kept.clone(),
            reversals,
            kept_out: plan.keys.kept_out.clone(),
            brought_back: ids(|it| it.is_asked),
            lost: plan.keys.lost.iter().map(|(id, _)| id.clone()).collect(),
            audit_gap: plan.gap.clone(),
            audit_log_ends: given.lines.iter().map(|line| &line.time).max().cloned(),
            live_tokens: plan.tokens.live.clone(),
            withheld_tokens: plan.tokens.removed + plan.tokens.doubtful.len(),
            withheld_stubs: plan.doubtful_stubs,
            signs,
        }
    }

    /// Only a signed backup, in an empty folder and with the later audit log, needs no answer.
    pub fn needs_confirmation(&self) -> bool {
        self.replaces_state || self.manifest.signed_by.is_none() || self.audit_gap.is_some()
    }
}

fn has_key(entry: Option<KeyEntry>, folder: Folder) -> bool {
    matches!(entry, Some((state, Some(_))) if state == folder)
}
