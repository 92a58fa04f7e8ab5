//! The check of a stock master's key folder. Nothing in it is ever moved or written.

use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::state::Placeholder;
use saltgate_core::store::{Store, Surveyed};
use saltgate_stock_master::key_folder;

use super::{Finding, Report, Verdict};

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
