//! Merging the rest of a state folder: its marks, records, history, join tokens and autosign stubs.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use saltgate_core::audit::Audit;
use saltgate_core::autosign::RULE_FILES;
use saltgate_core::instances::Joined;
use saltgate_core::rekey::Record;
use saltgate_core::secrets::master_files::{self, MASTER};
use saltgate_core::state::{
    AUTOSIGN_STUBS, Disk, FORMAT_FILE, Folder, IMPORTED, INSTANCES, KEY_RECORD, KEYS,
    MASTER_RECORD, REKEY_RECORD, REVOKED, ROTATE, TOKENS, master_record,
};
use saltgate_core::store::Store;
use saltgate_core::tokens::{ListedToken, TOKEN_RECORD, Terms, TokenName, Tokens};
use saltgate_proto::crypto::{Fingerprint, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::text;
use saltgate_stock_master::key_folder;

use super::keys::FleetMatch;
use super::later_changes::LaterChanges;
use super::plan::Target;
use super::swap::{Step, has_folder};
use super::take::token_files;
use crate::history::{self, DATABASE, HISTORY};
use crate::ops::state_files::{RECORDS, paths_in};

/// A state folder, and its backup.
pub(super) struct Records<'a> {
    pub current: &'a Disk,
    pub saved: &'a Disk,
    /// Whether the folder's own records, if it has any, do not go on from the backup's.
    pub starts_over: bool,
}

impl Records<'_> {
    pub(super) fn steps(&self) -> anyhow::Result<Vec<Step>> {
        let mut steps = Vec::new();
        if !self.has_format()? {
            steps.push(Step::Bring(FORMAT_FILE.into()));
        }
        if self.current.stat_file(ROTATE)?.is_none() {
            steps.push(Step::Write(ROTATE.into(), Vec::new()));
        }
        for name in RECORDS {
            let brings = match (name, self.current.stat(name)?) {
                (IMPORTED | INSTANCES, None) => true,
                // These stay. The backup's may name keys or files that are gone, and the daemon
                // would act on their loss.
                (KEY_RECORD | RULE_FILES | INSTANCES, Some(_)) => false,
                _ => self.starts_over,
            };
            if brings && self.saved.stat(name)?.is_some() {
                steps.push(Step::Bring(name.into()));
            }
        }
        if self.current.stat(INSTANCES)?.is_some() {
            let own = Joined::all_in(self.current)?;
            let (known, mut all) = (HashSet::<_>::from_iter(&own), Joined::all_in(self.saved)?);
            all.retain(|it| !known.contains(it));
            if !all.is_empty() {
                steps.push(Step::Write(INSTANCES.into(), Joined::file_of(&[all, own].concat())));
            }
        }
        // A change of the master key that is under way here holds the only copy of its other key.
        let own = Record::in_folder(self.current).ok().flatten();
        if own.is_none_or(|own| own.is_finished && self.starts_over)
            && self.saved.stat(REKEY_RECORD)?.is_some()
        {
            steps.push(Step::Bring(REKEY_RECORD.into()));
        }
        if self.saved.stat(DATABASE)?.is_some() && (self.starts_over || !self.has_history()) {
            steps.extend([Step::SetAside(HISTORY.into()), Step::Bring(HISTORY.into())]);
        }
        steps.extend(self.revocations()?);
        Ok(steps)
    }

    /// The further steps in front of the master whose settings are in `etc`. The keys in use are in
    /// that master's folder.
    pub(super) fn steps_in_front(&self, etc: &Path) -> anyhow::Result<Vec<Step>> {
        let mut steps = Vec::new();
        let is_missing = |name| self.current.stat(name).map(|found| found.is_none());
        // A folder with a master key of its own is not taken over by a mistyped flag.
        if is_missing(MASTER_RECORD)? && is_missing(MASTER.private)? {
            steps.push(Step::Write(MASTER_RECORD.into(), master_record(etc)?.into()));
        }
        // The folder may have served alone at an earlier time.
        if is_missing(KEYS)? && is_missing(FORMAT_FILE)? {
            for name in master_files::FILES.into_iter().chain([KEYS]) {
                if is_missing(name)? && self.saved.stat(name)?.is_some() {
                    steps.push(Step::Bring(name.into()));
                }
            }
        }
        steps.extend([KEYS, AUTOSIGN_STUBS].map(|folder| Step::MakeFolder(folder.into())));
        Ok(steps)
    }

    fn has_format(&self) -> anyhow::Result<bool> {
        let read = |disk: &Disk| {
            Some(text::decode(&disk.read(FORMAT_FILE, 1024).ok()??.bytes).trim().to_owned())
        };
        let (own, saved) = (read(self.current).unwrap_or_default(), read(self.saved));
        let version = own.strip_prefix("saltgate state ").and_then(|it| it.parse::<u32>().ok());
        let is_sound = Some(own) == saved;
        let is_newer = !is_sound && version.is_some();
        ensure!(!is_newer, "the state folder is a newer saltgate's; use that one");
        Ok(is_sound)
    }

    fn has_history(&self) -> bool {
        // Root must not open it through a link.
        let path = self.current.path().join(DATABASE);
        has_folder(self.current, HISTORY).unwrap_or(false)
            && !path.is_symlink()
            && history::check_copy(&path).is_ok()
    }

    /// Each file's time says when its key was revoked, and the later one holds.
    fn revocations(&self) -> anyhow::Result<Vec<Step>> {
        let mut steps = Vec::new();
        for path in paths_in(self.saved, REVOKED)? {
            let time = self.saved.short_path(&path).symlink_metadata()?.modified()?;
            // A backup has whole seconds, rounded up.
            let own =
                self.current.short_path(&path).symlink_metadata().and_then(|it| it.modified());
            if !own.is_ok_and(|own| own + Duration::from_secs(1) > time) {
                steps.push(Step::Stamp(path, time));
            }
        }
        Ok(steps)
    }
}

/// The steps that put the `later` revocations on record, so that no older token or stub admits
/// those keys. A record needs the key itself, so this also says whether the backup has all those
/// keys.
pub(super) fn revocation_marks(
    later: &LaterChanges,
    saved: &Store,
) -> anyhow::Result<(Vec<Step>, bool)> {
    let (mut steps, mut has_all) = (Vec::new(), true);
    for (id, fingerprint, time) in &later.revoked {
        let text = |folder| Some(saved.read(folder, id).ok()??.1);
        let is_it = |text: &Vec<u8>| Fingerprint::of_file(text) == Some(*fingerprint);
        match Folder::ALL.into_iter().filter_map(text).find(is_it) {
            Some(text) => {
                let path = format!("{REVOKED}/{}", hex::encode(PublicKey::from_pem(&text)?.mark()));
                steps.push(Step::Stamp(path, humantime::parse_rfc3339(time)?));
            }
            None => has_all = false,
        }
    }
    Ok((steps, has_all))
}

/// What a restore does to the tokens.
#[derive(Default)]
pub(super) struct TokenPlan {
    pub steps: Vec<Step>,
    /// Those that will admit minions.
    pub live: Vec<String>,
    /// The backup's that were removed from the store since.
    pub removed: usize,
    /// The backup's that may have been used or revoked since.
    pub doubtful: Vec<TokenName>,
}

/// What a merge of the tokens and the stubs goes by. One comes from the backup only if it is known
/// to be neither spent nor revoked.
pub(super) struct TokenMerge<'a> {
    pub fleet_match: FleetMatch,
    pub later: &'a LaterChanges,
    /// Whether `later` is all that has happened.
    pub is_complete: bool,
}

impl TokenMerge<'_> {
    pub(super) fn tokens(&self, target: &Target, saved: &Arc<Disk>) -> anyhow::Result<TokenPlan> {
        let (disk, mut plan) = (&*target.state, TokenPlan::default());
        let in_files = !target.keys.is_shared();
        let keeps_own =
            !in_files || (self.fleet_match != FleetMatch::Other && has_folder(disk, TOKENS)?);
        let own = if keeps_own { target.tokens.list()? } else { Vec::new() };
        if !keeps_own {
            // Even if it stays empty, it tells the next restore that tokens are known here.
            plan.steps.extend([Step::SetAside(TOKENS.into()), Step::MakeFolder(TOKENS.into())]);
        }
        plan.live.extend(own.iter().filter(|it| is_live(it)).map(|it| it.name.to_string()));
        for token in Tokens::in_folder(Audit::new(Arc::clone(saved))).list()? {
            let folder = format!("{TOKENS}/{}", token.name);
            match own.binary_search_by_key(&token.name, |own| own.name).map(|place| &own[place]) {
                // Only the damaged record is replaced. The token's uses are other files, which
                // stay.
                Ok(own) if in_files && own.facts.is_err() && token.facts.is_ok() => {
                    if has_folder(disk, &folder)? {
                        plan.steps.push(Step::Bring(format!("{folder}/{TOKEN_RECORD}")));
                    }
                }
                Ok(_) => {}
                Err(_) if keeps_own && self.fleet_match == FleetMatch::Same => plan.removed += 1,
                Err(_) if self.is_safe(saved, &token)? => {
                    plan.live.extend(is_live(&token).then(|| token.name.to_string()));
                    plan.steps.push(Step::Bring(folder));
                }
                Err(_) => plan.doubtful.push(token.name),
            }
        }
        Ok(plan)
    }

    /// Whether the token, as the backup has it, admits nobody whom it would not admit now.
    fn is_safe(&self, saved: &Disk, token: &ListedToken) -> anyhow::Result<bool> {
        let Ok((terms, used)) = &token.facts else { return Ok(false) };
        let (name, files) = (token.name.to_string(), token_files(saved, token.name)?);
        let spent = Vec::from_iter(files.iter().filter(|(path, _)| path.ends_with(".spent")));
        // A use that was reserved at the time of the backup may be spent now, without an audit
        // line.
        let is_settled = spent.len() == *used as usize;
        let knows = |id: &String| spent.iter().any(|(_, content)| content == id.as_bytes());
        let is_unchanged = self.is_complete
            && self.later.uses_meanwhile.iter().all(|(token, id)| *token != name || knows(id));
        let is_harmless = terms.has_expired(SystemTime::now());
        let is_known = is_settled && (is_unchanged || *used >= terms.uses);
        Ok(!self.later.changed_tokens.contains(&name) && (is_harmless || is_known))
    }

    /// The steps for the stubs beside `keys`, and how many stay out for lack of a log.
    pub(super) fn stubs(&self, keys: &Store, saved: &Disk) -> anyhow::Result<(Vec<Step>, usize)> {
        let mut steps = vec![Step::MakeFolder(AUTOSIGN_STUBS.into())];
        if self.fleet_match == FleetMatch::Same && keys.disk().short_path(AUTOSIGN_STUBS).is_dir() {
            return Ok((steps, 0));
        }
        let stubs = key_folder::stubs(saved)?;
        if !self.is_complete {
            return Ok((steps, stubs.len()));
        }
        for (path, _) in stubs {
            let id = MinionId::stored(&path.as_bytes()[AUTOSIGN_STUBS.len() + 1..])?;
            if !self.later.ids.contains(&id) && !matches!(keys.current(&id), Ok(Some(_))) {
                steps.push(Step::Bring(path));
            }
        }
        Ok((steps, 0))
    }
}

pub(super) fn is_live(token: &ListedToken) -> bool {
    let has_use =
        |(terms, used): &(Terms, u32)| *used < terms.uses && !terms.has_expired(SystemTime::now());
    token.facts.as_ref().is_ok_and(has_use)
}
