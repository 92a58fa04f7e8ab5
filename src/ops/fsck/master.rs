//! The check of the master's own files, and of a stock master's key folder. Nothing here is ever
//! moved or written.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use saltgate_core::secrets::master_files::{
    self, FILES, KeyPair, MASTER, MasterKeySettings, NOT_PRIVATE, SIGNATURE_FILE, SIGNING,
};
use saltgate_core::secrets::saved::{self, SavedPair};
use saltgate_core::state::{JOINED, MEMBER, Placeholder, UNFINISHED_IMPORT};
use saltgate_core::store::{Store, Surveyed};
use saltgate_stock_master::key_folder;
use zeroize::Zeroizing;

use super::{Check, Finding, Report, Verdict};

const RESTORE: &str = "restore it from a backup; minions would not accept a new key";

impl Check<'_> {
    /// Gives the master key, if it is sound.
    pub(super) fn master_files(&mut self, settings: &MasterKeySettings) -> Option<SavedPair> {
        FILES.into_iter().for_each(|name| self.master_file_owner(name));
        let (master, signing) = (self.pair(MASTER, settings), self.pair(SIGNING, settings));
        let folder = self.store.disk().path();
        // A stock master keeps its key itself.
        let in_use = (self.report.keys > 0 || master.is_some() || folder.join(JOINED).exists())
            && !folder.join(MEMBER).exists();
        let has = |name| folder.join(name).symlink_metadata().is_ok();
        if in_use && !has(MASTER.private) && !has(UNFINISHED_IMPORT) {
            self.manual(Path::new(MASTER.private), "missing", RESTORE);
        }
        let path = Path::new(SIGNATURE_FILE);
        match (saved::read(&folder.join(path)), &master) {
            (Err(error), _) => self.unreadable(path, &error),
            (Ok(Some(signature)), Some(master)) => {
                if let Err((what, remedy)) = master.check_signature(&signature, signing.as_ref()) {
                    self.manual(path, what, remedy);
                }
            }
            _ => {}
        }
        master
    }

    fn pair(&mut self, names: KeyPair, settings: &MasterKeySettings) -> Option<SavedPair> {
        let (disk, path) = (self.store.disk(), Path::new(names.private));
        if let Ok(Some(mut file)) = master_files::read(disk, names.private) {
            let _wiped = Zeroizing::new(std::mem::take(&mut file.bytes));
            if let Err(error) = file.check_trust(NOT_PRIVATE, disk.owner()) {
                self.manual(path, "not private, so the daemon will not start", error.to_string());
            }
        }
        let pair = SavedPair::in_folder(names, disk.path(), settings);
        let pair =
            pair.inspect_err(|error| self.manual(path, format!("{error:#}"), RESTORE)).ok()??;
        if pair.locked {
            let what = format!("not checked; give its passphrase {}", names.passphrase_sources());
            self.add(path, what, Verdict::Harmless);
        }
        Some(pair)
    }

    /// Root may own these and let the daemon's group read them.
    fn master_file_owner(&mut self, name: &str) {
        if let Ok(file) = self.store.disk().path().join(name).metadata()
            && !(file.uid() == 0 && file.mode() & 0o044 != 0)
        {
            self.owner(Path::new(name), &file);
        }
    }
}

/// Adds the master's `keys` to the report on the state folder of the saltgate in front of that
/// master.
pub fn add_stock_master(report: &mut Report, keys: &Store, settings: &MasterKeySettings) {
    let mut found = Vec::new();
    match key_folder::master_finger(keys.disk(), settings) {
        Ok(Some(_)) => {}
        Ok(None) => found.push(("the master has no key yet".into(), "start it once")),
        Err(error) => found.push((format!("{error:#}"), "restore it from a backup")),
    }
    // Any keys in the state folder are left from another use, and let nobody in.
    (report.keys, report.reserved) = Default::default();
    let surveyed = keys.survey(&mut |surveyed| {
        match surveyed {
            Surveyed::Key(_, id, text) if Placeholder::of(text) == Some(Placeholder::Conflict) => {
                report.reserved.push(id.clone())
            }
            Surveyed::Key(.., text) => report.keys += usize::from(Placeholder::of(text).is_none()),
            Surveyed::Flaw(flaw) => {
                found.push((flaw, "put the minion's key there, or remove the file"));
            }
        }
        Ok(())
    });
    let unread = |error| (format!("cannot be checked: {error:#}"), "check its mode and the disk");
    found.extend(surveyed.err().map(unread));
    report.findings.extend(found.into_iter().map(|(what, remedy)| Finding {
        path: keys.disk().path().into(),
        what,
        verdict: Verdict::Manual(remedy.into()),
    }));
}
