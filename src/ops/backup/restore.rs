//! Restoring a backup: unpack it aside, check it, say what will change, and only then change it.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use saltgate_core::audit::{Actor, Audit, AuditEvent};
use saltgate_core::secrets::master_files::{MASTER, MasterKeySettings};
use saltgate_core::secrets::saved::SavedPair;
use saltgate_core::state::{Disk, UNFINISHED_IMPORT};
use saltgate_core::store::{ChangeError, Store};
use saltgate_postgres::InDatabase;
use saltgate_stock_master::settings::MasterSettings;
use saltgate_stock_master::user::user_ids;
use saltgate_stock_master::{Engine, key_folder};

use super::audit_log::{self, Log};
use super::keys::{FleetMatch, event};
use super::later_changes::VIA;
use super::members::Part;
use super::plan::{Inputs, Request, RestorePlan, Review, Target};
use super::signing::check_signer;
use super::swap::{Swap, has_folder};
use super::unpack::{Saved, check, unpack};
use super::{archive, encryption};
use crate::deployment::Deployment;
use crate::host::sockets::PortUse;
use crate::ops::state_files::SIGNING_KEY;

const UNFINISHED: &str = "the restore is unfinished; fix that, and run it again";
const CHANGED: &str = "the keys changed meanwhile, so nothing is restored; run it again";
/// The `via` of the audit line of a key that the operator asked for.
const VIA_BRING_BACK: &str = "saltgate restore --bring-back";
/// How many keys of a database change in one transaction.
const GROUP: usize = 1000;
/// How often a database's keys are merged, while sign-ins get in the way.
const ROUNDS: usize = 5;

/// A backup that has passed every check, and has changed nothing yet.
pub struct Restore<'a> {
    pub review: Review,
    inputs: Inputs<'a>,
    reviewed: RestorePlan,
    /// The state folder's, and then any of a stock master's key folder.
    swaps: Vec<Swap>,
    _claim: Option<File>,
    /// What a restore that was cut short, and is now finished, set aside.
    kept_earlier: Vec<PathBuf>,
}

impl<'a> Restore<'a> {
    /// Unpacks and checks the backup. While a daemon serves keys from files, it must be a dry run.
    pub fn prepare(deployment: &'a Deployment, request: &'a Request) -> anyhow::Result<Self> {
        let (config, master) = (&deployment.config, deployment.master()?);
        ensure!(
            deployment.shared_master()?.is_none(),
            "restore does not work on a master that shares a database, whose key folders are \
             refilled from that; to do without the database, take `store` out of the settings and \
             delete the file `database` in the state folder"
        );
        let (file, is_real) = (request.file.display(), !request.dry_run);
        let input = File::open(&request.file).with_context(|| format!("cannot read {file}"))?;
        let given = Log::of_paths(&request.audit_logs)?;
        let owner = master.map(|master| user_ids(&master.user)).transpose()?;
        let mut swaps = vec![Swap::open(Part::State, &config.state_dir(), owner)?];
        let state = Arc::clone(&swaps[0].current);
        // Nodes go on serving, since a database's keys change as they do under `saltgate key`.
        let needs_claim = is_real && (config.store.is_none() || swaps[0].is_unfinished()?);
        let mut claim = needs_claim.then(|| claim_folder(&state)).transpose()?;
        if let Some(master) = master {
            is_real.then(|| ensure_stopped(master)).transpose()?;
            swaps.push(Swap::open(Part::Pki, key_folder::plain_pki_dir(master)?, owner)?);
        }
        let mut kept_earlier = Vec::new();
        for swap in swaps.iter().rev().filter(|_| is_real) {
            kept_earlier.extend(swap.finish().context(UNFINISHED)?);
        }
        ensure!(
            state.stat(UNFINISHED_IMPORT)?.is_none(),
            "an import into {} is unfinished; run `saltgate import` again, or restore into a new folder",
            state.path().display()
        );
        let own =
            config.key_location().store_of(Arc::clone(&state))?.rotating(config.rotate_aes_key);
        let audit = Arc::clone(own.audit().context("the state folder has no audit log")?);
        let tokens = own.backend().tokens(Arc::clone(&audit));
        let keys = swaps.get(1).map_or(own, |pki| Store::in_files(Arc::clone(&pki.current)));
        let target = Target { state: Arc::clone(&state), keys, audit, tokens };

        let unpacked: Vec<_> = swaps.iter_mut().map(Swap::stage).collect::<Result<_, _>>()?;
        let examine = || {
            let input = encryption::open(input, request.identity_file.as_deref())?;
            let manifest =
                archive::read(input, |manifest, member| unpack(&unpacked, manifest, member))?;
            let is_own = check_signer(&state, manifest.signed_by, request.signed_by)?;
            let saved = check(&config.master_key(), &manifest, &unpacked, is_own)?;
            ensure_same_fleet(&config.master_key(), &saved, &target.keys)?;
            let inputs = Inputs { deployment, request, saved, given, target };
            anyhow::Ok((RestorePlan::new(&inputs)?, manifest, inputs))
        };
        let (reviewed, manifest, inputs) =
            examine().with_context(|| format!("{file} is not restored"))?;
        if is_real && claim.is_none() && !reviewed.key_steps.is_empty() {
            claim = Some(claim_folder(&state)?);
        }
        let review = Review::new(manifest, &inputs, &reviewed, state.stat(SIGNING_KEY)?.is_some());
        Ok(Self { review, inputs, reviewed, swaps, _claim: claim, kept_earlier })
    }

    /// Makes the changes, and says where the files that they replaced are.
    pub fn apply(&self) -> anyhow::Result<Vec<PathBuf>> {
        ensure!(!self.inputs.request.dry_run, "a dry run changes nothing");
        let _locks = self.keep_commands_out()?;
        // Something may have been revoked while the question was open.
        let (plan, reviewed) = (RestorePlan::new(&self.inputs)?, &self.reviewed);
        let kept_out =
            |plan: &RestorePlan| Vec::from_iter(plan.keys.kept_out.iter().map(|it| it.id.clone()));
        ensure!(
            plan.keys.is_within(&reviewed.keys)
                && (plan.fleet_match, &plan.master) == (reviewed.fleet_match, &reviewed.master)
                && kept_out(&plan) == kept_out(reviewed),
            CHANGED
        );
        let mut kept = self.kept_earlier.clone();
        if !self.inputs.target.keys.is_shared() {
            let new = match &self.swaps[..] {
                [state, pki] => {
                    pki.prepare(&plan.key_steps).and(state.prepare(&plan.state_steps))?
                }
                _ => self.swaps[0].prepare(&[&plan.state_steps[..], &plan.key_steps].concat())?,
            };
            if plan.rebuilds_log {
                audit_log::append(&new, &plan.later.lines)?;
            }
            let audit =
                if plan.rebuilds_log { Audit::new(new) } else { self.inputs.target.audit.clone() };
            self.record(&plan, &audit)?;
            kept.extend(self.swap()?);
        } else {
            if !plan.key_steps.is_empty() {
                self.swaps[0].prepare(&plan.key_steps)?;
                kept.extend(self.swap()?);
            }
            self.change_database(plan).context(UNFINISHED)?;
        }
        Ok(kept)
    }

    /// Locks every shard, because the claim on the folder does not stop `saltgate key`.
    fn keep_commands_out(&self) -> anyhow::Result<Vec<File>> {
        let (keys, mut locks) = (&self.inputs.target.keys, Vec::new());
        for shard in keys.disk().layout().shards().into_iter().filter(|_| !keys.is_shared()) {
            if has_folder(keys.disk(), &shard.path()).unwrap_or(false) {
                locks.push(keys.disk().lock_shard(shard)?);
            }
        }
        Ok(locks)
    }

    fn swap(&self) -> anyhow::Result<Vec<PathBuf>> {
        self.swaps.iter().try_for_each(|swap| swap.current.sync_all())?;
        // The state folder's marker comes first and goes last, so no daemon sees half of this.
        self.swaps.iter().try_for_each(Swap::commit).context(UNFINISHED)?;
        let kept: anyhow::Result<Vec<_>> = self.swaps.iter().rev().map(Swap::finish).collect();
        Ok(kept.context(UNFINISHED)?.into_iter().flatten().collect())
    }

    /// As everywhere, each line is written before its change.
    fn record(&self, plan: &RestorePlan, audit: &Audit) -> anyhow::Result<()> {
        let [user, asking] = [VIA, VIA_BRING_BACK].map(Actor::this_user);
        let mut batch = audit.batch();
        batch.write(&user, AuditEvent::Restore { taken: self.review.manifest.taken.clone() })?;
        for (id, entry) in &plan.keys.lost {
            batch.write(&user, AuditEvent::Key(event(id, Some(*entry), None)))?;
        }
        for change in &plan.keys.changes {
            // In a new folder, the log that comes with the keys tells of the others already.
            let decision = plan.later.decisions.get(&change.id);
            let differs = decision.is_some_and(|it| it.entry != change.after);
            let has_line = differs || change.before.is_some();
            if change.is_asked || has_line || plan.fleet_match != FleetMatch::New {
                let line = AuditEvent::Key(event(&change.id, change.before, change.after));
                batch.write(if change.is_asked { &asking } else { &user }, line)?;
            }
        }
        for name in &plan.tokens.doubtful {
            let detail = Some("it may have been used or revoked since the backup".into());
            batch.write(
                &user,
                AuditEvent::Token { action: "revoke".into(), token: name.to_string(), detail },
            )?;
        }
        Ok(batch.sync()?)
    }

    /// Each change is a compare-and-set, which the store audits and follows with any rotation.
    fn change_database(&self, mut plan: RestorePlan) -> anyhow::Result<()> {
        let [user, asking] = [VIA, VIA_BRING_BACK].map(Actor::this_user);
        let taken = self.review.manifest.taken.clone();
        self.inputs.target.audit.record(&user, AuditEvent::Restore { taken })?;
        for _ in 0..ROUNDS {
            let mut has_conflict = false;
            for group in plan.keys.changes.chunks(GROUP) {
                let changes =
                    group.iter().map(|change| change.in_database(&self.inputs.saved.key_folder));
                let changes = changes.collect::<Result<Vec<_>, _>>()?;
                let actor = |place: usize| if group[place].is_asked { &asking } else { &user };
                for result in self.inputs.target.keys.apply_by(&changes, actor) {
                    match result {
                        Err(ChangeError::Conflict) => has_conflict = true,
                        result => _ = result?,
                    }
                }
            }
            if !has_conflict {
                return Ok(());
            }
            plan = RestorePlan::new(&self.inputs)?;
            if !plan.keys.is_within(&self.reviewed.keys) {
                break;
            }
        }
        bail!("some keys changed meanwhile")
    }
}

/// Keeps a daemon out. One that starts later makes a new publish key, so no minion whose key is
/// removed now can know it.
fn claim_folder(state: &Disk) -> anyhow::Result<File> {
    let folder = state.open_folder(".")?;
    match folder.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => bail!(
            "saltgate is already serving the state folder {}, or another restore is at work there; \
             stop it, and run this command again. A restore with --dry-run can run meanwhile",
            state.path().display()
        ),
        result => result.map(|()| folder).context("cannot lock the state folder"),
    }
}

/// A running master would go on with the old key, and its publish key would not change.
fn ensure_stopped(master: &MasterSettings) -> anyhow::Result<()> {
    let port = master.ret_port;
    ensure!(
        Engine::connect(&master.sock_dir).is_err() && PortUse::of(port)?.listeners.is_empty(),
        "the master is running, or something else has its port {port}; stop it first"
    );
    Ok(())
}

/// A backup is restored into a database only if it was taken from that database.
fn ensure_same_fleet(key: &MasterKeySettings, saved: &Saved, store: &Store) -> anyhow::Result<()> {
    let Some(database) = store.database() else { return Ok(()) };
    let pair = SavedPair::in_folder(MASTER, saved.state.path(), key)?;
    let is_pinned = pair.map(|pair| database.is_pinned_to(&pair.key)).transpose()?;
    ensure!(
        is_pinned.flatten() == Some(true),
        "{} is empty, or another fleet's; restore the backup into a new folder, without `store` \
         in the settings, and then `saltgate store move-in` that folder into an empty database",
        database.url()
    );
    database.check_filled()
}
