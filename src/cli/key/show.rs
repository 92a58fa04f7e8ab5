//! The actions that only look: list, print and finger.

use anyhow::ensure;
use zeroize::Zeroizing;

use super::Arguments;
use super::output::{self, Group, Rows};
use crate::cli::note;
use crate::crypto::Fingerprint;
use crate::id::MinionId;
use crate::secrets::master_files::{self, MASTER, SIGNING};
use crate::store::{Folder, Selection, Store};
use crate::text;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    Text,
    Fingerprint,
}

impl Detail {
    fn of(self, file: &[u8]) -> String {
        match self {
            Self::Text => text::decode(file).replace("\r\n", "\n"),
            Self::Fingerprint => {
                Fingerprint::of_file(file).map(|finger| finger.to_string()).unwrap_or_default()
            }
        }
    }
}

pub(super) fn list(store: &Store, arguments: &Arguments, folders: &[Folder]) -> anyhow::Result<()> {
    let selection = arguments.selection(None);
    let mut groups = Vec::new();
    for &folder in folders {
        groups.push(Group::names(folder, selection.ids(store, folder)?));
    }
    Ok(output::print(&groups, arguments.out, arguments.out_indent)?)
}

/// Prints what can be read. A file that cannot is named, and shown with an empty value.
pub(super) fn details(
    store: &Store,
    arguments: &Arguments,
    selection: &Selection,
    detail: Detail,
) -> anyhow::Result<()> {
    let (mut groups, mut unreadable) = (Vec::new(), 0);
    for folder in Folder::ALL {
        let mut rows = Vec::new();
        store.each(&selection.ids(store, folder)?, |store, id| {
            let id = id.clone();
            match store.read(folder, &id) {
                Ok(file) => rows.extend(file.map(|(_, file)| (id, detail.of(&file)))),
                Err(error) => {
                    note(format_args!("saltgate: {error}"));
                    unreadable += usize::from(!error.is_odd_file());
                    rows.push((id, String::new()));
                }
            }
            anyhow::Ok(())
        })?;
        groups.extend(group(Some(folder), rows));
    }
    if detail == Detail::Fingerprint {
        let mut rows = Vec::new();
        for name in [MASTER.private, MASTER.public, SIGNING.private, SIGNING.public] {
            let id = MinionId::stored(name.as_bytes())?;
            if !selection.matches(&id) {
                continue;
            }
            match master_files::read(store.disk(), name) {
                Ok(file) => {
                    let file = file.map(|file| Zeroizing::new(file.bytes));
                    let file = file.filter(|file| selection.admits(file));
                    rows.extend(file.map(|file| (id, detail.of(&file))));
                }
                Err(error) => {
                    note(format_args!("saltgate: {error:#}"));
                    unreadable += 1;
                }
            }
        }
        groups.extend(group(None, rows));
    }
    output::print(&groups, arguments.out, arguments.out_indent)?;
    ensure!(unreadable == 0, "files that could not be read: {unreadable}");
    Ok(())
}

fn group(folder: Option<Folder>, rows: Vec<(MinionId, String)>) -> Option<Group> {
    (!rows.is_empty()).then_some(Group { folder, rows: Rows::Values(rows) })
}
