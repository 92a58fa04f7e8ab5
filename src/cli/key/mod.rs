//! `saltgate key`, which stands in for salt-key.

mod arguments;
mod change;
mod generate;
mod output;
mod show;

pub(super) use arguments::Arguments;
use arguments::Task;
pub(super) use change::{ask, carry_out};
use show::Detail;

use super::fleet::Fleet;

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let store = || arguments.location.resolve()?.open_keys();
    let details = |pattern, detail| {
        show::details(&store()?, arguments, &arguments.selection(pattern), detail)
    };
    match arguments.task().unwrap_or_else(|usage| usage.exit()) {
        Task::List(folders) => show::list(&store()?, arguments, folders),
        Task::Print(pattern) => details(pattern, Detail::Text),
        Task::Finger(pattern) => details(pattern, Detail::Fingerprint),
        Task::Change(verb, pattern) => {
            change::run(Fleet::open(&arguments.location)?, arguments, verb, pattern)
        }
        Task::GenerateKeys(name) => generate::key_pair(name, &arguments.generation),
        Task::GenerateSignature => {
            let deployment = arguments.location.resolve()?;
            deployment.ensure_alone("--gen-signature")?;
            generate::signature(&deployment.config, &arguments.generation)
        }
    }
}
