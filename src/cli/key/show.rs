//! The actions that only look: list, print and finger.

use anyhow::ensure;
use saltgate_core::secrets::master_files::{self, MASTER, SIGNING};
use saltgate_core::state::Folder;
use saltgate_core::store::Store;
use saltgate_proto::id::MinionId;
use saltgate_proto::text;
use zeroize::Zeroizing;

use super::Arguments;
use super::finger::HashType;
use super::output::{Group, Rows};
use crate::cli::note;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Detail {
    Text,
    Fingerprint(HashType),
}

impl Detail {
    fn of(self, file: &[u8]) -> String {
        match self {
            Self::Text => text::decode(file).replace("\r\n", "\n"),
            Self::Fingerprint(hash_type) => hash_type.show(file).unwrap_or_default(),
        }
    }
}

pub(super) fn list(store: &Store, arguments: &Arguments, folders: &[Folder]) -> anyhow::Result<()> {
    let selection = arguments.selection(None, store)?;
    let mut groups = Vec::new();
    for &folder in folders {
        groups.push(Group::names(folder, selection.ids(store, folder)?));
    }
    Ok(arguments.output.open()?.print(&groups)?)
}

/// Prints what can be read. A file that cannot is named, and shown with an empty value.
pub(super) fn details(
    store: &Store,
    arguments: &Arguments,
    pattern: Option<&str>,
    detail: Detail,
) -> anyhow::Result<()> {
    let selection = arguments.selection(pattern, store)?;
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
    if detail != Detail::Text {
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
    arguments.output.open()?.print(&groups)?;
    ensure!(unreadable == 0, "files that could not be read: {unreadable}");
    Ok(())
}

fn group(folder: Option<Folder>, rows: Vec<(MinionId, String)>) -> Option<Group> {
    (!rows.is_empty()).then_some(Group { folder, rows: Rows::Values(rows) })
}
