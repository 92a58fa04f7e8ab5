//! All that a restore would do, worked out from the unpacked backup and the state as it is, and
//! what the operator is shown of it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use saltgate_core::audit::{AUDITED_KEYS, Audit};
use saltgate_core::state::{AUDIT, Disk, Folder};
use saltgate_core::store::{Selection, Store};
use saltgate_core::tokens::Tokens;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_stock_master::key_folder::master_file_names;
use serde::Serialize;

use super::archive::Manifest;
use super::audit_log::Log;
use super::keys::{FleetMatch, KeptOut, KeyChange, KeyMerge, KeyPlan};
use super::later_changes::LaterChanges;
use super::master::{MasterFiles, MasterPlan};
use super::records::{Records, TokenMerge, TokenPlan, revocation_marks};
use super::stale_store::StaleStoreCheck;
use super::swap::Step;
use super::unpack::Saved;
use crate::deployment::Deployment;

/// What the operator asks of a restore.
pub struct Request {
    pub file: PathBuf,
    pub dry_run: bool,
    /// The key that must have signed it, in place of the state folder's own.
    pub signed_by: Option<Fingerprint>,
    /// The age key that opens it.
    pub identity_file: Option<PathBuf>,
    /// Copies of the audit log that go on after the backup.
    pub audit_logs: Vec<PathBuf>,
    /// The ids that get the backup's key although they were revoked since.
    pub bring_back: Vec<Selection>,
    pub brings_back_master_key: bool,
}

/// What a backup is restored into.
pub(super) struct Target {
    pub state: Arc<Disk>,
    pub keys: Store,
    /// Where the audit log and the tokens are.
    pub audit: Arc<Audit>,
    pub tokens: Tokens,
}

/// What a plan is made from.
pub(super) struct Inputs<'a> {
    pub deployment: &'a Deployment,
    pub request: &'a Request,
    pub saved: Saved,
    /// The operator's copy of the audit log.
    pub given: Log,
    pub target: Target,
}

pub(super) struct RestorePlan {
    pub fleet_match: FleetMatch,
    pub later: LaterChanges,
    /// Why `later` may be incomplete.
    pub gap: Option<String>,
    /// Whether there was any state before.
    pub has_state: bool,
    pub keys: KeyPlan,
    pub master: MasterPlan,
    pub tokens: TokenPlan,
    pub doubtful_stubs: usize,
    /// The audit log is made anew from the backup's and `later`.
    pub rebuilds_log: bool,
    pub state_steps: Vec<Step>,
    /// For the folder whose keys count.
    pub key_steps: Vec<Step>,
}

impl RestorePlan {
    /// Nothing is changed.
    pub(super) fn new(inputs: &Inputs<'_>) -> anyhow::Result<Self> {
        let Inputs { deployment, request, saved, given, target } = inputs;
        let (store, in_files) = (&target.keys, !target.keys.is_shared());
        let mut own = match in_files {
            true => Log::of_folder(&target.state)?,
            false => Log { lines: target.audit.read(0, |_| true)?, flaw: None },
        };
        let (current, settings) = (store.disk(), &deployment.config.master_key());
        let master = MasterFiles { current, saved: saved.key_folder.disk(), settings };
        // Whether this is the store that was backed up, at a later time.
        let is_descendant =
            !in_files || saved.is_own || own.lines.iter().any(|it| saved.log.has(it));
        let given_log_continues = given.flaw.is_none() && saved.log.is_continued_by(given);
        let has_any = |folder| !store.list(folder).is_ok_and(|ids| ids.is_empty());
        let has_decisions = [Folder::Accepted, Folder::Rejected].into_iter().any(has_any);
        let has_master = !master_file_names(current)?.is_empty();
        let has_state = has_master || has_decisions || !own.lines.is_empty();
        let fleet_match = match (master.known_key(), master.saved_key()) {
            _ if is_descendant => FleetMatch::Same,
            (Some(one), Some(other)) if one != other && !saved.keys.share_one_with(store) => {
                FleetMatch::Other
            }
            _ if !has_decisions && (!has_master || given_log_continues) => FleetMatch::New,
            _ => FleetMatch::Same,
        };
        if fleet_match == FleetMatch::Other {
            own = Log::default();
        }

        let has_own_log = is_descendant && own.flaw.is_none() && saved.log.is_continued_by(&own);
        let gap = match &given.flaw {
            _ if given_log_continues || has_own_log => None,
            Some(flaw) => Some(flaw.clone()),
            None if given.lines.is_empty() => {
                Some("no audit log here reaches back to the backup".into())
            }
            None => Some("the audit log that you gave does not reach back to the backup".into()),
        };
        let later = LaterChanges::new(&saved.log, &own, given);
        let bring_back = &request.bring_back;
        let keys = KeyMerge { store, fleet_match, saved: &saved.keys, later: &later, bring_back }
            .plan()?;
        if fleet_match == FleetMatch::Same {
            StaleStoreCheck { saved, target, own: &own, later: &later, keys: &keys }
                .ensure_not_older()?;
        }
        let master =
            master.plan(fleet_match == FleetMatch::Other || request.brings_back_master_key)?;
        let (marks, has_all_marks) = revocation_marks(&later, &saved.key_folder)?;
        let merge =
            TokenMerge { fleet_match, later: &later, is_complete: gap.is_none() && has_all_marks };
        let tokens = merge.tokens(target, &saved.state)?;

        let (mut state_steps, mut key_steps) = (Vec::new(), master.steps.clone());
        let (mut doubtful_stubs, mut rebuilds_log) = (0, false);
        if in_files {
            let stubs;
            (stubs, doubtful_stubs) = merge.stubs(store, saved.key_folder.disk())?;
            key_steps.extend(keys.steps(current).into_iter().chain(stubs));

            let is_unrelated = !is_descendant && (!saved.log.is_empty() || own.lines.is_empty());
            let starts_over = fleet_match != FleetMatch::Same || is_unrelated;
            let records = Records { current: &target.state, saved: &saved.state, starts_over };
            state_steps.extend(records.steps()?.into_iter().chain(tokens.steps.clone()));
            if let Some(etc) = &deployment.config.salt_config {
                state_steps.extend(records.steps_in_front(etc)?);
            }
            state_steps.extend(marks);
            rebuilds_log = !has_own_log || later.has_news;
            if rebuilds_log {
                state_steps.push(Step::SetAside(AUDIT.into()));
                state_steps.extend(saved.state.stat(AUDIT)?.map(|_| Step::Bring(AUDIT.into())));
            }
            if fleet_match == FleetMatch::Other {
                state_steps.push(Step::SetAside(AUDITED_KEYS.into()));
            }
        }
        Ok(Self {
            fleet_match,
            later,
            gap,
            has_state,
            keys,
            master,
            tokens,
            doubtful_stubs,
            rebuilds_log,
            state_steps,
            key_steps,
        })
    }
}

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
            accepted_again: ids(|it| matches!(it.after, Some((Folder::Accepted, Some(_))))),
            no_longer_accepted: ids(|it| matches!(it.before, Some((Folder::Accepted, Some(_))))),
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
