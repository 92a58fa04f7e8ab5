//! Restoring a backup: unpack it aside, check it, say what will change, and only then swap.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use rustix::fs::OFlags;
use serde::Serialize;

use super::Site;
use super::archive::{self, Manifest, Member};
use super::members::Part;
use super::reconcile::{self, Reversals, States};
use super::swap::Swap;
use crate::audit::{Actor, Audit, Deed, KeyDeed};
use crate::enrolment::{Listed, Tokens};
use crate::history::{self, DATABASE};
use crate::salt::settings::MasterSettings;
use crate::salt::user::user_ids;
use crate::salt::{Engine, key_folder};
use crate::sockets::PortUse;
use crate::store::{
    AUTOSIGN_STUBS, Disk, FORMAT_FILE, Folder, JOINED, KEYS, ROTATE, STAGING, Store, Surveyed,
};

const UNFINISHED: &str = "the restore is unfinished; mend that, and run it again";
const AS_FILES: &str = "restore it into a new folder, without `store` in the settings, and then \
    `saltgate store move-in` that folder into an empty database";

/// What a restore would do.
#[derive(Serialize)]
pub struct Review {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// By state, reserved ids among them.
    pub keys: BTreeMap<&'static str, usize>,
    /// Whether there is state to set aside.
    pub replaces_state: bool,
    /// Whether minions know another master key now.
    pub changes_master_key: bool,
    /// Absent if there are no keys to compare with.
    pub reversals: Option<Reversals>,
    /// The tokens that will admit minions.
    pub live_tokens: Vec<String>,
    /// How many tokens have been revoked or swept since. Absent if that cannot be known.
    pub withheld_tokens: Option<usize>,
}

/// A backup that has passed every check, and has replaced nothing yet.
pub struct Restore {
    pub review: Review,
    /// The state folder's, and then any of a stock master's key folder.
    swaps: Vec<Swap>,
    /// Absent in a dry run.
    claim: Option<File>,
    /// The keys that the review compared with.
    reviewed_keys: Option<States>,
    /// What a restore that was cut short, and is now finished, set aside.
    kept_earlier: Vec<PathBuf>,
}

impl Restore {
    /// Unpacks and checks `file`. Only a `dry_run` can be made while a daemon is serving.
    pub fn prepare(site: &Site<'_>, file: &Path, dry_run: bool) -> anyhow::Result<Self> {
        ensure!(site.database.is_none(), "a backup is not restored into a database; {AS_FILES}");
        let input = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
        let owner = site.master.map(|master| user_ids(&master.user)).transpose()?;
        let mut swaps = vec![Swap::open(Part::State, site.state_dir, owner)?];
        let is_joined = swaps[0].current.stat(JOINED)?.is_some();
        ensure!(
            !is_joined,
            "the keys of {} are in a database; {AS_FILES}",
            site.state_dir.display()
        );
        let claim = (!dry_run).then(|| swaps[0].current.claim()).transpose()?;
        if let Some(master) = site.master {
            (!dry_run).then(|| ensure_stopped(master)).transpose()?;
            swaps.push(Swap::open(Part::Pki, key_folder::plain_pki_dir(master)?, owner)?);
        }
        let mut kept_earlier = Vec::new();
        for swap in swaps.iter().rev().filter(|_| !dry_run) {
            kept_earlier.extend(swap.finish().context(UNFINISHED)?);
        }
        let new: Vec<_> = swaps.iter_mut().map(Swap::stage).collect::<Result<_, _>>()?;
        let manifest = archive::read(input, |manifest, member| unpack(&new, manifest, member));
        let reviewed_keys = current_keys(&swaps)?;
        let review = manifest
            .and_then(|manifest| review(site, manifest, &swaps, new, reviewed_keys.as_ref()));
        let review = review.with_context(|| format!("{} is not restored", file.display()))?;
        Ok(Self { review, swaps, claim, reviewed_keys, kept_earlier })
    }

    /// Swaps, and says where the old files are.
    pub fn apply(&self) -> anyhow::Result<Vec<PathBuf>> {
        ensure!(self.claim.is_some(), "a dry run changes nothing");
        // Something may have been revoked while the question was open.
        ensure!(
            current_keys(&self.swaps)? == self.reviewed_keys,
            "the keys changed meanwhile, so nothing is restored; run it again"
        );
        reconcile::tokens(&self.swaps[0].current, &self.swaps[0].new_files()?)?;
        for swap in &self.swaps {
            reconcile::stubs(&swap.current, &swap.new_files()?)?;
        }
        // The state folder's marker comes first and goes last, so no daemon sees half of this.
        self.swaps.iter().try_for_each(Swap::commit).context(UNFINISHED)?;
        let kept: anyhow::Result<Vec<_>> = self.swaps.iter().rev().map(Swap::finish).collect();
        let kept = kept.context(UNFINISHED)?.into_iter().flatten();
        Ok(self.kept_earlier.iter().cloned().chain(kept).collect())
    }
}

/// Damage to what is there now is what a restore is for, so none stops it.
fn current_keys(swaps: &[Swap]) -> anyhow::Result<Option<States>> {
    let current = &swaps[swaps.len() - 1].current;
    let current = Store::new(Disk::open_as_it_is(current.path(), current.layout())?);
    Ok(reconcile::states(&current, |_| Ok(())).ok().filter(|now| !now.is_empty()))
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

fn ensure_same_kind(manifest: &Manifest, folders: &[Disk]) -> anyhow::Result<()> {
    match (manifest.stock_master, folders.len() > 1) {
        (true, false) => bail!("it holds a stock master's keys, so give --salt-config"),
        (false, true) => bail!(
            "it holds saltgate's own keys; restore it without --salt-config, and `saltgate export` \
             it for a stock master"
        ),
        _ => Ok(()),
    }
}

fn unpack(folders: &[Disk], manifest: &Manifest, member: Member<'_>) -> anyhow::Result<()> {
    ensure_same_kind(manifest, folders)?;
    let Member { part, path, modified, content } = member;
    let disk =
        folders.get(part as usize).context("it has files that its manifest does not name")?;
    path.match_indices('/').try_for_each(|(end, _)| disk.make_folder(&path[..end]))?;
    let mut write = || {
        let new = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mut file = disk.as_owner(|| disk.open_at(path, new))?;
        io::copy(content, &mut file)?;
        // A stub runs out by its age.
        if path.starts_with(AUTOSIGN_STUBS) { file.set_modified(modified) } else { Ok(()) }
    };
    write().with_context(|| format!("cannot unpack {}", crate::text::Escaped(path.as_bytes())))
}

/// Makes the unpacked folders fit for use, checks them, and compares them with the current ones.
fn review(
    site: &Site<'_>,
    manifest: Manifest,
    swaps: &[Swap],
    new: Vec<Disk>,
    now: Option<&States>,
) -> anyhow::Result<Review> {
    ensure_same_kind(&manifest, &new)?;
    check_state(&new[0])?;
    for pki in &new[1..] {
        Folder::ALL.iter().try_for_each(|folder| pki.make_folder(folder.salt_name()))?;
    }
    let withheld_tokens = reconcile::tokens(&swaps[0].current, &new[0])?;
    let new: Vec<_> = new.into_iter().map(Store::new).collect();
    let mut keys: BTreeMap<_, _> = Folder::ALL.map(|folder| (folder.name(), 0)).into();
    // The last folder is the one whose keys count.
    let (mut finger, mut states, mut replaces_state) = (None, States::new(), false);
    for (swap, store) in swaps.iter().zip(&new) {
        finger = key_folder::master_finger(store.disk(), site.master_key)?;
        states = reconcile::states(store, |found| match found {
            Surveyed::Flaw(flaw) => bail!("it holds damage: {flaw}"),
            Surveyed::Key(folder, ..) => {
                *keys.entry(folder.name()).or_default() += 1;
                Ok(())
            }
        })?;
        reconcile::stubs(&swap.current, store.disk())?;
        replaces_state |= !swap.doomed()?.is_empty();
    }
    ensure!(finger == manifest.master_finger, "it lacks the master key that its manifest names");

    let current = &swaps[swaps.len() - 1].current;
    let old_finger = key_folder::master_finger(current, site.master_key).ok().flatten();

    let audit = new[0].audit().context("the state folder has no audit log")?;
    let user = Actor::this_user("saltgate restore");
    audit.record(&user, Deed::Restore { taken: manifest.taken.clone() })?;
    now.map(|now| record_changes(audit, &user, now, &states)).transpose()?;
    Ok(Review {
        manifest,
        keys,
        replaces_state,
        changes_master_key: old_finger.is_some() && old_finger != finger,
        reversals: now.map(|now| Reversals::between(now, &states)),
        live_tokens: live_tokens(audit)?,
        withheld_tokens,
    })
}

/// The log that is restored ends with the backup, so it is told what the restore does to each key.
fn record_changes(
    audit: &Audit,
    user: &Actor,
    now: &States,
    backup: &States,
) -> anyhow::Result<()> {
    let mut pen = audit.pen();
    for id in BTreeSet::from_iter(now.keys().chain(backup.keys())) {
        let (old, new) = (now.get(id).copied(), backup.get(id).copied());
        if old != new {
            let [from, to] = [old, new].map(|key| key.map(|(folder, _)| folder));
            let fingerprint = new.or(old).and_then(|(_, fingerprint)| fingerprint);
            let replaced = old.and_then(|(_, old)| old).filter(|&old| Some(old) != fingerprint);
            pen.write(
                user,
                Deed::Key(KeyDeed { id: id.clone(), from, to, fingerprint, replaced }),
            )?;
        }
    }
    Ok(pen.sync()?)
}

fn check_state(new: &Disk) -> anyhow::Result<()> {
    ensure!(new.stat(FORMAT_FILE)?.is_some(), "it holds no state folder");
    [KEYS, AUTOSIGN_STUBS].into_iter().try_for_each(|folder| new.make_folder(folder))?;
    new.open_marker(ROTATE)?;
    // This checks its format. The folder that it goes to has a staging folder already.
    Disk::open_state(&new.short_path("."))?.remove_tree(STAGING)?;
    new.stat(DATABASE)?.map(|_| history::check_copy(&new.path().join(DATABASE))).transpose()?;
    Ok(())
}

fn live_tokens(audit: &std::sync::Arc<Audit>) -> anyhow::Result<Vec<String>> {
    let live = |Listed { name, facts }| {
        let (terms, used) = facts.ok()?;
        (used < terms.uses && !terms.has_expired(SystemTime::now())).then(|| name.to_string())
    };
    Ok(Tokens::new(audit.clone()).list()?.into_iter().filter_map(live).collect())
}
