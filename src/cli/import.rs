//! `saltgate import`.

use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use saltgate_core::secrets::master_files::{PUB_SIG_NOTICE, SIGNATURE_FILE, SIGNING};

use super::print::{counts, joined};
use super::{Location, note, say};
use crate::ops::import::{Observer, Summary, import};

/// How many of the ids that differ are named.
const EXAMPLES: usize = 10;

#[derive(Args)]
pub(super) struct Arguments {
    /// The Salt master's key folder, usually /etc/salt/pki/master. It is only read
    pki_dir: PathBuf,
    #[command(flatten)]
    location: Location,
}

/// The bar draws itself only on a terminal.
impl Observer for ProgressBar {
    fn warn(&self, warning: String) {
        self.suspend(|| note(format!("warning: {warning}")));
    }

    fn progress(&self, done: usize, total: usize) {
        self.set_length(total as u64);
        self.set_position(done as u64);
    }
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let deployment = arguments.location.resolve()?;
    deployment.ensure_alone("`saltgate import`")?;
    let style = ProgressStyle::with_template("importing {wide_bar} {pos}/{len} ids, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let summary = import(&arguments.pki_dir, &deployment.config, &bar);
    bar.finish_and_clear();
    report(&summary?);
    Ok(())
}

fn report(summary: &Summary) {
    let Summary { added, reserved, unchanged, differing, stubs, carried, locked } = summary;
    say(format!("Imported keys: {}.", counts(added)));
    if *reserved > 0 {
        say(format!(
            "Reserved without a usable key: {reserved} of those. Fix the file and import again, \
             or release the id with `saltgate key -d ID`."
        ));
    }
    if *unchanged > 0 {
        say(format!("Already there: {unchanged}."));
    }
    if !differing.is_empty() {
        say(format!(
            "Ids that differ in the state folder, and stay as they are there: {} ({}{}).",
            differing.len(),
            joined(differing.iter().take(EXAMPLES)),
            if differing.len() > EXAMPLES { ", ..." } else { "" }
        ));
    }
    if *stubs > 0 {
        say(format!("Autosign stubs, with their age: {stubs}."));
    }
    if !carried.is_empty() {
        say(format!("Master files: {}.", carried.join(", ")));
    }
    for pair in locked {
        say(format!(
            "{} has a passphrase, so it was not checked. `saltgate serve` needs that {}.",
            pair.private,
            pair.passphrase_sources()
        ));
    }
    if carried.contains(&SIGNING.private) || carried.contains(&SIGNATURE_FILE) {
        say(PUB_SIG_NOTICE);
    }
}
