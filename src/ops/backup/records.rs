//! Merging the rest of a state folder: its marks, its records and its history.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use saltgate_core::autosign::RULE_FILES;
use saltgate_core::secrets::master_files::{self, MASTER};
use saltgate_core::state::{
    AUTOSIGN_STUBS, Disk, FORMAT_FILE, Folder, IMPORTED, KEY_RECORD, KEYS, MASTER_RECORD, REVOKED,
    ROTATE, master_record,
};
use saltgate_core::store::Store;
use saltgate_proto::crypto::{Fingerprint, PublicKey};
use saltgate_proto::text;

use super::later_changes::LaterChanges;
use super::swap::{Step, has_folder};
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
                (IMPORTED, None) => true,
                // These stay. The backup's may name keys or files that are gone, and the daemon
                // would act on their loss.
                (KEY_RECORD | RULE_FILES, Some(_)) => false,
                _ => self.starts_over,
            };
            if brings && self.saved.stat(name)?.is_some() {
                steps.push(Step::Bring(name.into()));
            }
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
        ensure!(
            is_sound || version.is_none(),
            "the state folder is a newer saltgate's; use that one"
        );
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
