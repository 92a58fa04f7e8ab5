//! `saltgate key`, which stands in for salt-key.

mod arguments;
mod change;
mod generate;
mod output;
mod show;

use std::path::Path;

pub(super) use arguments::Arguments;
use arguments::Task;
use show::Detail;

use super::note;
use crate::audit::Audit;
use crate::salt::KeyAdmin;
use crate::store::{Disk, Store};

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let open = || {
        let config = arguments.location.load()?;
        anyhow::Ok(match &config.salt_config {
            Some(etc) => KeyAdmin::open(etc).map(|(master, store)| (store, Some(master)))?,
            None => (Store::new(Disk::open_state(&config.state_dir())?), None),
        })
    };
    let store = || open().map(|(store, _)| store);
    let details = |pattern, detail| {
        show::details(&store()?, arguments, &arguments.selection(pattern), detail)
    };
    match arguments.task().unwrap_or_else(|usage| usage.exit()) {
        Task::List(folders) => show::list(&store()?, arguments, folders),
        Task::Print(pattern) => details(pattern, Detail::Text),
        Task::Finger(pattern) => details(pattern, Detail::Fingerprint),
        Task::Change(verb, pattern) => {
            let (mut store, master) = open()?;
            if master.is_some() {
                store = audited(store, &arguments.location.load()?.state_dir());
            }
            change::run(&store, master, arguments, verb, pattern)
        }
        Task::GenerateKeys(name) => generate::key_pair(name, &arguments.generation),
        Task::GenerateSignature => {
            generate::signature(&arguments.location.load_alone()?, &arguments.generation)
        }
    }
}

/// A stock master's keys can be managed where saltgate was never set up, and so has no log.
fn audited(store: Store, state_dir: &Path) -> Store {
    match Disk::open_state(state_dir) {
        Ok(state) => store.with_audit(Audit::new(state)),
        Err(error) => {
            note(format_args!("This is not written to the audit log: {error:#}"));
            store
        }
    }
}
