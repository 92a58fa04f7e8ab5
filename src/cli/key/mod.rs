//! `saltgate key`, which stands in for salt-key.

mod arguments;
mod change;
mod generate;
mod output;
mod show;

pub(super) use arguments::Arguments;
use arguments::Task;
use show::Detail;

use crate::store::{Disk, Store};

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let config = || arguments.location.load();
    let store = || anyhow::Ok(Store::new(Disk::open_state(&config()?.state_dir())?));
    let details = |pattern, detail| {
        show::details(&store()?, arguments, &arguments.selection(pattern), detail)
    };
    match arguments.task().unwrap_or_else(|usage| usage.exit()) {
        Task::List(folders) => show::list(&store()?, arguments, folders),
        Task::Print(pattern) => details(pattern, Detail::Text),
        Task::Finger(pattern) => details(pattern, Detail::Fingerprint),
        Task::Change(verb, pattern) => change::run(&store()?, arguments, verb, pattern),
        Task::GenerateKeys(name) => generate::key_pair(name, &arguments.generation),
        Task::GenerateSignature => generate::signature(&config()?, &arguments.generation),
    }
}
