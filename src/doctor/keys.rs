//! The health of the keys, wherever they are kept.

use super::Notes;
use crate::config::Config;
use crate::fsck::{self, Finding, Verdict};
use crate::salt::key_folder;
use crate::salt::settings::MasterSettings;
use crate::store::{Census, Disk, Folder, Store, Surveyed};
use crate::text::Escaped;

/// Gives the number of minions that may connect.
pub(super) fn check(
    notes: &mut Notes,
    config: &Config,
    state: Option<&Store>,
    master: Option<&MasterSettings>,
) -> anyhow::Result<usize> {
    state.into_iter().for_each(|state| own(notes, config, state));
    let theirs = match master {
        Some(master) if !master.plain_key_files => {
            notes.ok_if_silent("the master's keys are not plain files, and were not read");
            return Ok(0);
        }
        Some(master) => Some(stock(notes, config, master)?),
        None => None,
    };
    let Some(store) = theirs.as_ref().or(state) else { return Ok(0) };
    let count = |folder| Census::new(folder).count(store);
    let (accepted, pending) = (count(Folder::Accepted)?, count(Folder::Pending)?);
    if pending > 0 && pending >= config.max_pending_keys {
        notes.warn(
            format_args!("{pending} keys are pending, so no further one is stored"),
            "accept or delete some with `saltgate key`, or raise max_pending_keys",
        );
    }
    notes.ok_if_silent(format_args!("{accepted} accepted and {pending} pending, and no damage"));
    Ok(accepted + pending)
}

fn own(notes: &mut Notes, config: &Config, state: &Store) {
    let report = fsck::check(state, &config.master_key(), false);
    for Finding { path, what, verdict } in report.findings {
        let what = format!("{}: {what}", Escaped::path(&path));
        match verdict {
            Verdict::Repairable => notes.problem(what, "`saltgate fsck --repair` sets it aside"),
            Verdict::Manual(remedy) => notes.problem(what, remedy),
            Verdict::Harmless | Verdict::SetAside(_) => {}
        }
    }
    for id in report.reserved {
        notes.warn(
            format_args!("{id} is reserved, so its minion cannot sign in"),
            "`saltgate key --literal -d ID` releases it, and the minion comes back as new",
        );
    }
}

fn stock(notes: &mut Notes, config: &Config, master: &MasterSettings) -> anyhow::Result<Store> {
    let store = Store::new(Disk::open_shared(&master.pki_dir)?);
    match key_folder::master_finger(store.disk(), &config.master_key()) {
        Ok(Some(_)) => {}
        Ok(None) => notes.problem("the master has no key yet", "start it once"),
        Err(error) => notes.problem(format_args!("{error:#}"), "restore it from a backup"),
    }
    store.survey(&mut |found| {
        if let Surveyed::Flaw(flaw) = found {
            notes.problem(flaw, "put the minion's key there, or remove the file");
        }
        Ok(())
    })?;
    Ok(store)
}
