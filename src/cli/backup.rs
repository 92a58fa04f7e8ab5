//! `saltgate backup`.

use std::path::PathBuf;

use clap::Args;

use super::export::counts;
use super::{Location, note, print_json, say};
use crate::backup::{self, Site};
use crate::config::Deployment;

#[derive(Args)]
pub(super) struct Arguments {
    /// A new file, such as saltgate.tar.gz. It will hold the master's private key
    file: PathBuf,
    #[command(flatten)]
    location: Location,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let deployment = arguments.location.resolve()?;
    deployment.open_keys()?.ensure_database_in_use()?;
    let taken = with_site(&deployment, |site| backup::take(site, &arguments.file))?;
    if arguments.json {
        return print_json(&taken);
    }
    taken.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    say(format_args!("Keys: {}. Join tokens: {}.", counts(&taken.keys), taken.tokens));
    say(format_args!(
        "Wrote {}. Whoever reads it can act as the master, so keep it private.",
        arguments.file.display()
    ));
    Ok(())
}

pub(super) fn with_site<T>(
    deployment: &Deployment,
    work: impl FnOnce(&Site<'_>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let (state_dir, master_key) = (&deployment.state_dir(), &deployment.config.master_key());
    let database = deployment.config.database();
    work(&Site { state_dir, master: deployment.master()?, database: database.as_ref(), master_key })
}
