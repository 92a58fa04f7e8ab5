//! `saltgate key`, which stands in for salt-key.

mod arguments;
mod change;
mod finger;
mod generate;
mod output;
mod salt_flags;
mod show;

pub(super) use arguments::Arguments;
use arguments::Task;
pub(super) use change::{ask, carry_out};

use super::fleet::Fleet;
use super::say;

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let task = arguments.task().unwrap_or_else(|usage| usage.exit());
    let deployment = || {
        let deployment = arguments.location().resolve()?;
        arguments.salt_flags.check_user(Some(&deployment)).map(|()| deployment)
    };
    match task {
        Task::List(folders) => show::list(&deployment()?.open_keys()?, arguments, folders),
        Task::Print(pattern) => {
            show::details(&deployment()?.open_keys()?, arguments, pattern, None)
        }
        Task::Finger(pattern) => {
            let deployment = deployment()?;
            let hash_type = arguments.hash_type(&deployment)?;
            show::details(&deployment.open_keys()?, arguments, pattern, Some(hash_type))
        }
        Task::Change(verb, pattern) => {
            // Only the question before an accept shows fingerprints, and any type will do there.
            let hash_type = arguments.hash_type(&deployment()?).unwrap_or(finger::HashType::Sha256);
            change::run(Fleet::open(&arguments.location())?, arguments, verb, pattern, hash_type)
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
