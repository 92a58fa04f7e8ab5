//! `saltgate backup`.

use std::path::PathBuf;

use clap::Args;

use super::print::counts;
use super::{Location, note, print_json, say};
use crate::ops::backup;

#[derive(Args)]
pub(super) struct Arguments {
    /// A new file, such as saltgate.tar.gz. It will hold the master's private key
    file: PathBuf,
    #[command(flatten)]
    location: Location,
    /// Encrypt to this age public key. Repeat it for several [default: backup_recipients in the
    /// settings]
    // Parsed later, since clap would quote a secret key that is given by mistake.
    #[arg(long, value_name = "AGE1...")]
    recipient: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let deployment = arguments.location.resolve()?;
    deployment.open_keys()?.ensure_in_use()?;
    let (given, set) = (&arguments.recipient, &deployment.config.backup_recipients);
    let recipients = if given.is_empty() { set } else { given };
    let taken = backup::take(&deployment, &arguments.file, recipients)?;
    if arguments.json {
        return print_json(&taken);
    }
    taken.warnings.iter().for_each(|warning| note(format!("warning: {warning}")));
    say(format!("Keys: {}. Join tokens: {}.", counts(&taken.keys), taken.tokens));
    let file = arguments.file.display();
    say(match taken.encrypted {
        true => format!("Wrote {file}, encrypted with age."),
        false => {
            format!("Wrote {file}. Whoever reads it can act as the master, so keep it private.")
        }
    });
    if let Some(key) = taken.manifest.signed_by {
        say(format!("Signed by {key}"));
        say("Keep that fingerprint apart from the backups. A restore on a new host asks for it.");
    }
    Ok(())
}
