//! `saltgate key`, which stands in for salt-key.

mod arguments;
mod change;
mod finger;
mod generate;
mod output;
mod salt_flags;

use anyhow::ensure;
use saltgate_core::secrets::master_files::{self, MASTER, SIGNING};
use saltgate_core::state::{Disk, Folder};
use saltgate_core::store::{Store, Verb};
use saltgate_proto::id::MinionId;
use saltgate_proto::text;
use zeroize::Zeroizing;

pub(super) use arguments::Arguments;
use arguments::Task;
pub(super) use change::{ask, carry_out};
use finger::HashType;
use output::{Group, Rows};

use super::fleet::Fleet;
use super::{note, say};
use crate::deployment::Deployment;

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let task = arguments.task().unwrap_or_else(|usage| usage.exit());
    let deployment = || {
        let deployment = arguments.location().resolve()?;
        arguments.salt_flags.check_user(Some(&deployment)).map(|()| deployment)
    };
    match task {
        Task::List(folders) => list(&keys(deployment()?)?, arguments, folders),
        Task::Print(pattern) => details(&keys(deployment()?)?, arguments, pattern, None),
        Task::Finger(pattern) => {
            let deployment = deployment()?;
            let hash_type = arguments.hash_type(&deployment)?;
            let pki = deployment.master()?.map(|_| deployment.open_key_files()).transpose()?;
            let store = keys(deployment)?;
            let masters_own = pki.as_ref().unwrap_or(&store).disk();
            details(&store, arguments, pattern, Some((hash_type, masters_own)))
        }
        Task::Change(verb, pattern) => {
            // Only the question before an accept shows fingerprints, and any type will do there.
            let hash_type = arguments.hash_type(&deployment()?).unwrap_or(HashType::Sha256);
            let fleet = match verb {
                Verb::Accept => Fleet::open(&arguments.location())?,
                _ => Fleet::open_even_if_cut_off(deployment()?)?,
            };
            change::run(fleet, arguments, verb, pattern, hash_type)
        }
        Task::GenerateKeys(name) => {
            arguments.salt_flags.check_user(None)?;
            generate::key_pair(name, &arguments.generation)
        }
        Task::GenerateSignature => {
            let deployment = deployment()?;
            deployment.ensure_alone("--gen-signature")?;
            generate::signature(&deployment.config, &arguments.generation)
        }
        Task::Version => {
            say(concat!("saltgate ", env!("CARGO_PKG_VERSION")));
            Ok(())
        }
    }
}

fn keys(deployment: Deployment) -> anyhow::Result<Store> {
    match deployment.shared_master()? {
        Some(_) => Ok(Fleet::open_even_if_cut_off(deployment)?.store),
        None => deployment.open_keys(),
    }
}

fn list(store: &Store, arguments: &Arguments, folders: &[Folder]) -> anyhow::Result<()> {
    let selection = arguments.selection(None, store)?;
    let mut groups = Vec::new();
    for &folder in folders {
        groups.push(Group::names(folder, selection.ids(store, folder)?));
    }
    Ok(arguments.output.open()?.print(&groups)?)
}

/// Prints each key, or its `finger`, which comes with the folder of the master's own keys. A file
/// that cannot be read is named, and has an empty value.
fn details(
    store: &Store,
    arguments: &Arguments,
    pattern: Option<&str>,
    finger: Option<(HashType, &Disk)>,
) -> anyhow::Result<()> {
    let selection = arguments.selection(pattern, store)?;
    let detail = |file: &[u8]| match finger {
        Some((hash_type, _)) => hash_type.show(file).unwrap_or_default(),
        None => text::decode(file).replace("\r\n", "\n"),
    };
    let (mut groups, mut unreadable) = (Vec::new(), 0);
    for folder in Folder::ALL {
        let mut rows = Vec::new();
        store.each(&selection.ids(store, folder)?, |store, id| {
            let id = id.clone();
            match store.read(folder, &id) {
                Ok(file) => rows.extend(file.map(|(_, file)| (id, detail(&file)))),
                Err(error) => {
                    note(format!("saltgate: {error}"));
                    unreadable += usize::from(!error.is_odd_file());
                    rows.push((id, String::new()));
                }
            }
            anyhow::Ok(())
        })?;
        groups.extend(group(Some(folder), rows));
    }
    if let Some((_, disk)) = finger {
        let mut rows = Vec::new();
        for name in [MASTER.private, MASTER.public, SIGNING.private, SIGNING.public] {
            let id = MinionId::stored(name.as_bytes())?;
            if !selection.matches(&id) {
                continue;
            }
            match master_files::read(disk, name) {
                Ok(file) => {
                    let file = file.map(|file| Zeroizing::new(file.bytes));
                    let file = file.filter(|file| selection.admits(file));
                    rows.extend(file.map(|file| (id, detail(&file))));
                }
                Err(error) => {
                    note(format!("saltgate: {error:#}"));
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
