//! Merging the master's own files. A key that was changed since the backup stays.

use std::path::Path;

use saltgate_core::secrets::master_files::{
    KeyPair, MASTER, MasterKeySettings, SIGNATURE_FILE, SIGNING,
};
use saltgate_core::secrets::saved::{self, SavedPair};
use saltgate_core::state::Disk;
use saltgate_proto::crypto::PublicKey;
use saltgate_stock_master::key_folder::master_file_names;

use super::swap::Step;

/// The master's files in a key folder, and in its backup.
pub(super) struct MasterFiles<'a> {
    pub current: &'a Disk,
    pub saved: &'a Disk,
    pub settings: &'a MasterKeySettings,
}

/// What a restore does to them.
#[derive(Default, PartialEq, Eq)]
pub(super) struct MasterPlan {
    pub steps: Vec<Step>,
    /// Minions know another master key than the one that the restore leaves.
    pub changes_key: bool,
    /// The private files that were changed since the backup, and stay.
    pub kept: Vec<String>,
}

impl MasterFiles<'_> {
    /// The master key of the backup.
    pub(super) fn saved_key(&self) -> Option<PublicKey> {
        self.usable(self.saved, MASTER, "master")
    }

    /// The master key that minions know now, though its private half may be lost.
    pub(super) fn known_key(&self) -> Option<PublicKey> {
        let public = || PublicKey::from_pem(&read(self.current, MASTER.public)?).ok();
        self.usable(self.current, MASTER, "master").or_else(public)
    }

    /// With `replaces`, the backup's files take the place of sound ones too.
    pub(super) fn plan(&self, replaces: bool) -> anyhow::Result<MasterPlan> {
        let (names, mut plan) = (master_file_names(self.saved)?, MasterPlan::default());
        let mut damaged = Vec::new();
        // Salt's names for its pairs depend on its release and its settings.
        for stem in names.iter().filter_map(|name| name.strip_suffix(".pem")) {
            let kind = if stem.contains("sign") { SIGNING } else { MASTER };
            let Some(saved) = self.usable(self.saved, kind, stem) else { continue };
            let (private, public) = (format!("{stem}.pem"), format!("{stem}.pub"));
            match self.usable(self.current, kind, stem) {
                Some(key) if key != saved && !replaces => plan.kept.push(private),
                Some(_) if self.pair(self.current, kind, stem).is_some() => {}
                Some(_) => damaged.push(public),
                None => damaged.extend([private, public]),
            }
        }
        if plan.kept.is_empty() && self.has_bad_signature() {
            damaged.push(SIGNATURE_FILE.into());
        }
        for name in &names {
            let is_of_old_key = match name.strip_suffix(".pub") {
                Some(stem) => plan.kept.contains(&format!("{stem}.pem")),
                None => !name.ends_with(".pem") && !plan.kept.is_empty(),
            };
            let is_missing = self.current.stat(name)?.is_none() && !is_of_old_key;
            let differs = read(self.current, name) != read(self.saved, name);
            if is_missing || (differs && (replaces || damaged.contains(name))) {
                plan.steps.push(Step::Bring(name.clone()));
            }
        }
        let (known, saved) = (self.known_key(), self.saved_key());
        let stays = saved.is_none() || plan.kept.iter().any(|name| name == MASTER.private);
        plan.changes_key = known.is_some() && known != saved && !stays;
        // Files that belong to the old key would not match the backup's key.
        for name in master_file_names(self.current)? {
            let is_of_key = name.ends_with(".pem") || name.ends_with(".pub");
            let goes = name == SIGNATURE_FILE || name == MASTER.public || (replaces && is_of_key);
            if plan.changes_key && goes && !names.contains(&name) {
                plan.steps.push(Step::SetAside(name));
            }
        }
        Ok(plan)
    }

    fn has_bad_signature(&self) -> bool {
        let check = || {
            let master = self.pair(self.saved, MASTER, "master")?;
            let text = read(self.current, SIGNATURE_FILE)?;
            let signing =
                SavedPair::in_folder(SIGNING, self.saved.path(), self.settings).ok()??;
            master.check_signature(&text, Some(&signing)).err()
        };
        check().is_some()
    }

    /// The key of a pair whose private half is sound, whatever its public half is.
    fn usable(&self, disk: &Disk, kind: KeyPair, stem: &str) -> Option<PublicKey> {
        let private = disk.path().join(format!("{stem}.pem"));
        let alone = || SavedPair::read(kind, &private, Path::new(""), self.settings).ok()?;
        self.pair(disk, kind, stem).or_else(alone).map(|pair| pair.key)
    }

    fn pair(&self, disk: &Disk, kind: KeyPair, stem: &str) -> Option<SavedPair> {
        let [private, public] = ["pem", "pub"].map(|end| disk.path().join(format!("{stem}.{end}")));
        let pair = SavedPair::read(kind, &private, &public, self.settings).ok()?;
        pair.filter(|it| it.private.is_some())
    }
}

fn read(disk: &Disk, name: &str) -> Option<saved::Bytes> {
    saved::read(&disk.path().join(name)).ok()?
}
