//! Moving a master's keys and records into a shared database, and back to plain files.
//!
//! Either move can be run again if it is cut short. The key folders stay in use throughout.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use saltgate_core::audit::{AUDITED_KEYS, Actor, Audit};
use saltgate_core::mirror::{Copies, KeyCopy, Reading};
use saltgate_core::sign_in::KeyLocation;
use saltgate_core::state::{
    AUDIT, Disk, FORMAT_FILE, INSTANCES, JOINED, MEMBER, MIRROR_RECORD, Member, REVOKED,
    StoreError, TOKENS, UNFINISHED_MERGE,
};
use saltgate_core::store::Store;
use saltgate_postgres::masters::{self, MasterKeys, Merge};
use saltgate_postgres::moving::UNFINISHED;
use saltgate_postgres::{Database, InDatabase};
use saltgate_stock_master::key_folder;
use saltgate_stock_master::settings::MasterSettings;
use serde::Serialize;

use super::catch_up_alone;
use super::merge::{Merged, Planner};
use crate::deployment::Deployment;
use crate::history::{self, HISTORY};
use crate::ops::moving::{lock_tokens, make_aside_folder};

const GROUP: usize = 2048;
/// What the database holds for a master that shares it.
const RECORDS: [&str; 6] = [TOKENS, REVOKED, INSTANCES, AUDIT, AUDITED_KEYS, HISTORY];
const NO_DATABASE: &str = "name the database with --store";

/// What a move out has left on this master.
#[derive(Serialize)]
pub struct Left {
    pub keys: std::collections::BTreeMap<&'static str, usize>,
    pub tokens: usize,
    /// The masters that still share the database.
    pub other_masters: Vec<String>,
    pub kept_at: Option<PathBuf>,
}

/// Merges the master's keys, tokens, audit log and history into the database.
pub fn move_in(deployment: &Deployment, is_dry_run: bool) -> anyhow::Result<Merged> {
    let merged = merge(deployment, is_dry_run)?;
    if !is_dry_run {
        let state = Arc::new(Disk::open_state(&deployment.state_dir())?);
        let _claim = state.claim()?;
        catch_up_alone(deployment, state, None)
            .context("the master has moved in, but its key folders are not up to date yet")?;
    }
    Ok(merged)
}

/// For a daemon's first start on a database. A master with keys of its own needs an operator.
pub fn join_if_nothing_is_new(deployment: &Deployment) -> anyhow::Result<()> {
    let state = Disk::create_state(&deployment.state_dir(), None)?;
    if state.joined()?.is_some() {
        return Ok(());
    }
    ensure!(
        !merge(deployment, true)?.changes_admission(),
        "this master has accepted or rejected keys that the database lacks; see what would become of \
         them with `saltgate store move-in --dry-run`, and then run that without --dry-run"
    );
    merge(deployment, false).map(drop)
}

fn merge(deployment: &Deployment, is_dry_run: bool) -> anyhow::Result<Merged> {
    let (master, settings) = deployment.shared_master()?.context(NO_DATABASE)?;
    let files = Disk::open_shared(key_folder::mirrored_pki_dir(master)?);
    let files =
        Store::in_files(files.context("copy the other masters' master.pem and master.pub there")?);
    let (public, signing) = key_folder::public_keys(master)?;
    let path = deployment.state_dir();
    let state = Arc::new(match is_dry_run && !path.join(FORMAT_FILE).exists() {
        true => Disk::absent(&path),
        false => Disk::create_state(&path, None)?,
    });
    let _claim = (!is_dry_run).then(|| state.claim()).transpose()?;
    let mut planner = Planner::new(&files, &Audit::new(Arc::clone(&state)))?;
    if is_dry_run && state.joined()?.is_none() && !Database::is_set_up(&settings)? {
        files.wait_for(walk(&mut planner, None, false))?;
        return Ok(planner.merged);
    }
    let store = settings.store_of(Arc::clone(&state))?;
    let database = store.database().context(NO_DATABASE)?;
    let is_unfinished = state.stat(UNFINISHED_MERGE)?.is_some();
    if state.joined()?.is_some() && !is_unfinished {
        let member = state.member()?.context("this state folder is a node's; name another")?;
        return Ok(Merged { master: Some(member.name), was_done: true, ..Merged::default() });
    }
    let earlier = state.member()?;
    if let Some(stale) = earlier.as_ref().filter(|_| !is_unfinished && !is_dry_run) {
        database.unlist(stale)?;
    }
    let wish = earlier.filter(|_| is_unfinished).unwrap_or_else(|| new_member(master));
    let (_tokens, mut aside) = (lock_tokens(&state)?, None);
    database.merge(&state, (wish, &MasterKeys { master: public, signing }), async |merge| {
        planner.merged.master = Some(merge.member.name.clone());
        planner.merged.was_done = merge.is_done;
        if !merge.is_done {
            walk(&mut planner, Some(merge), !is_dry_run).await?;
        }
        if is_dry_run || merge.is_done {
            return Ok(false);
        }
        merge.note_revoked(&planner.revocations).await?;
        planner.merged.tokens = merge.copy_records().await?;
        history::copy_in(&state, merge.transaction, Some((&merge.member.name, merge.is_first)))
            .await?;
        aside = keep_disputed_keys(&state, &planner.merged)?;
        // The marks come just ahead of the commit, so that a refused move leaves the folder in use.
        files.disk().sync_all()?;
        planner.record.save(&state)?;
        state.mark_member(&merge.member)?;
        state.replace_file(UNFINISHED_MERGE, b"")?;
        database.mark_in(&state)?;
        Ok(true)
    })?;
    if !is_dry_run {
        let mut finish = || {
            deployment.config.salt_config.iter().try_for_each(|etc| state.record_master(etc))?;
            planner.merged.kept_at = set_aside(&state, aside.take())?;
            state.remove(UNFINISHED_MERGE)?;
            anyhow::Ok(state.sync(".")?)
        };
        finish().context(UNFINISHED)?;
    }
    Ok(planner.merged)
}

/// Plans every id, and with `writes` makes the changes. Without a `merge`, the database is empty.
async fn walk(
    planner: &mut Planner<'_>,
    merge: Option<&Merge<'_>>,
    writes: bool,
) -> anyhow::Result<()> {
    let user = Actor::this_user("saltgate store move-in");
    for ids in planner.ids()?.chunks(GROUP) {
        let files = planner.read(ids)?;
        let marks = |files: &Copies| files.accepted().map(KeyCopy::revocation_marks);
        let reading = match merge {
            Some(merge) => {
                merge.read(&Vec::from_iter(files.iter().map(|(id, it)| (*id, marks(it))))).await?
            }
            None => Reading::default(),
        };
        let changes = planner.plan(&files, reading);
        if let Some(merge) = merge.filter(|_| writes) {
            merge.write(&changes, &user).await?;
        }
    }
    Ok(())
}

fn new_member(master: &MasterSettings) -> Member {
    let name = master.id.clone().unwrap_or_else(crate::host::name);
    // It stands in tables and in commands, and on a line of its own in a file.
    let is_plain = |letter: &char| letter.is_alphanumeric() || "._-".contains(*letter);
    let name = String::from_iter(name.chars().filter(is_plain).take(64));
    let name = if name.is_empty() { "master".into() } else { name };
    Member { uid: format!("{:032x}", rand::random::<u128>()), name }
}

/// Saves each key that a disagreement puts out of use, and gives the folder.
fn keep_disputed_keys(state: &Disk, merged: &Merged) -> Result<Option<String>, StoreError> {
    if merged.conflicts.is_empty() && merged.revoked.is_empty() {
        return Ok(None);
    }
    let aside = make_aside_folder(state)?;
    for disagreement in merged.conflicts.iter().chain(&merged.revoked) {
        for (name, side) in [("here", &disagreement.here), ("database", &disagreement.in_database)]
        {
            if side.fingerprint.is_some() {
                state.make_folder(&format!("{aside}/{name}"))?;
                state
                    .create(&format!("{aside}/{name}/{}", disagreement.id.as_str()), &side.text)?;
            }
        }
    }
    state.sync_all().map(|()| Some(aside))
}

/// Moves the state folder's own records to `aside`, or to a new such folder. None is deleted.
fn set_aside(state: &Disk, mut aside: Option<String>) -> Result<Option<PathBuf>, StoreError> {
    for name in RECORDS {
        if state.stat(name)?.is_some() {
            let folder = aside.take().map_or_else(|| make_aside_folder(state), Ok)?;
            state.rename_over(name, &format!("{}/{name}", aside.insert(folder)))?;
        }
    }
    state.sync_all()?;
    Ok(aside.map(|folder| state.path().join(folder)))
}

/// Brings the key folders up to date, and leaves the master with them and a copy of the records.
pub fn move_out(deployment: &Deployment) -> anyhow::Result<Left> {
    let state = Arc::new(Disk::open_state(&deployment.state_dir())?);
    let _claim = state.claim()?;
    let store = deployment.open_keys()?;
    let (database, member) = store.database().zip(state.member()?).context(NO_DATABASE)?;
    if let missing @ 1.. = catch_up_alone(deployment, Arc::clone(&state), None)?.len() {
        bail!(
            "{missing} key files were removed at once; first choose with `saltgate store missing`"
        );
    }
    let names = database.masters()?.into_iter().map(|master| master.name);
    let other_masters = Vec::from_iter(names.filter(|name| *name != member.name));
    let leave = || {
        let kept_at = set_aside(&state, None)?;
        // On two sides, a token of one use would admit two minions.
        let tokens = copy_records_out(database, &state, other_masters.is_empty())?;
        state.sync_all()?;
        database.unlist(&member)?;
        for name in [JOINED, MEMBER, MIRROR_RECORD] {
            state.remove(name)?;
            state.sync(".")?;
        }
        anyhow::Ok((tokens, kept_at))
    };
    let (tokens, kept_at) = leave().context(UNFINISHED)?;
    Ok(Left { keys: deployment.open_key_files()?.counts()?, tokens, other_masters, kept_at })
}

/// Copies the audit log, the history and perhaps the tokens into a state folder that has none.
pub fn copy_records_out(
    database: &Database,
    state: &Arc<Disk>,
    with_tokens: bool,
) -> anyhow::Result<usize> {
    masters::copy_records_out(database, (state, with_tokens), history::copy_out)
}
