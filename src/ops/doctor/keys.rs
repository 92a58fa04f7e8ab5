//! The health of the keys, wherever they are kept.

use saltgate_core::state::{Disk, Folder};
use saltgate_core::store::{KeyCount, Store};
use saltgate_proto::text::Escaped;
use saltgate_stock_master::settings::MasterSettings;

use super::Notes;
use crate::config::Config;
use crate::ops::fsck::{self, Finding};

/// Gives the number of minions that may connect.
pub(super) fn check(
    notes: &mut Notes,
    config: &Config,
    state: Option<&Store>,
    master: Option<&MasterSettings>,
) -> anyhow::Result<usize> {
    let settings = config.master_key();
    let mut report = state.map(|state| fsck::check(state, &settings, false)).unwrap_or_default();
    let theirs = match master {
        Some(master) if master.cluster.is_some() => {
            tell(notes, report);
            notes.ok_if_silent("the keys belong to the master's cluster, and were not read");
            return Ok(0);
        }
        Some(master) if !master.plain_key_files => {
            tell(notes, report);
            notes.ok_if_silent("the master's keys are not plain files, and were not read");
            return Ok(0);
        }
        Some(master) if matches!(master.pki_dir.try_exists(), Ok(false)) => {
            let what = format!("the master has not made {} yet", Escaped::path(&master.pki_dir));
            notes.problem(what, "start the master once");
            None
        }
        Some(master) => Some(Store::in_files(Disk::open_shared(&master.pki_dir)?)),
        None => None,
    };
    theirs.iter().for_each(|keys| fsck::add_stock_master(&mut report, keys, &settings));
    tell(notes, report);
    let Some(store) = theirs.as_ref().or(state) else { return Ok(0) };
    let count = |folder| KeyCount::new(folder).count(store);
    let (accepted, pending) = (count(Folder::Accepted)?, count(Folder::Pending)?);
    if pending > 0 && pending >= config.max_pending_keys {
        notes.warn(
            format_args!(
                "{pending} keys are pending, so a new key is stored only in place of a key from a \
                 flood"
            ),
            "accept or delete some with `saltgate key`, or raise max_pending_keys",
        );
    }
    notes.ok_if_silent(format_args!("{accepted} accepted and {pending} pending, and no damage"));
    Ok(accepted + pending)
}

fn tell(notes: &mut Notes, report: fsck::Report) {
    for Finding { path, what, verdict } in report.findings {
        if let Some(remedy) = verdict.remedy() {
            notes.problem(format_args!("{}: {what}", Escaped::path(&path)), remedy);
        }
    }
    for id in report.reserved {
        notes.warn(
            format_args!("{id} is reserved, so its minion cannot sign in"),
            "`saltgate key --literal -d ID` releases it, and the minion comes back as new",
        );
    }
}
