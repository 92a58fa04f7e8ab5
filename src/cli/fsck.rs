//! `saltgate fsck`.

use std::collections::BTreeSet;

use anyhow::ensure;
use clap::Args;
use saltgate_proto::text::Escaped;

use super::{Location, say};
use crate::ops::fsck::{self, Finding, Verdict};

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Move damage to the quarantine. The id of a damaged key stays reserved
    #[arg(long)]
    repair: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let deployment = arguments.location.resolve()?;
    let (keys, settings) = (deployment.open_key_files()?, deployment.config.master_key());
    let report = match deployment.master()? {
        None => fsck::check(&keys, &settings, arguments.repair),
        Some(_) => {
            let mut report = fsck::check(&deployment.open_state()?, &settings, arguments.repair);
            fsck::add_stock_master(&mut report, &keys, &settings);
            report
        }
    };
    let (mut left, mut set_aside) = (0_usize, 0_usize);
    for Finding { path, what, verdict } in &report.findings {
        let path = Escaped::path(path);
        if let Some(remedy) = verdict.remedy() {
            left += 1;
            say(format!("{path}: {what}\n  remedy: {remedy}"));
        } else if let Verdict::SetAside(kept_at) = verdict {
            set_aside += 1;
            say(format!("{path}: {what}\n  set aside as {}", Escaped::path(kept_at)));
        } else {
            say(format!("note: {path}: {what}"));
        }
    }
    let reserved: BTreeSet<_> = report.reserved.iter().collect();
    reserved.iter().for_each(|id| say(format!("reserved: {id}")));
    if !reserved.is_empty() {
        say("Nobody can sign in under a reserved id. `saltgate key --literal -d ID` releases it, \
             and its minion then comes back as new.");
    }
    say(format!(
        "Sound keys: {}. Reserved ids: {}. Set aside: {set_aside}. Problems left: {left}.",
        report.keys,
        reserved.len()
    ));
    let or_keys = match (keys.is_shared(), deployment.master()?) {
        (true, _) => " or its database",
        (_, Some(_)) => " or the master's key folder",
        _ => "",
    };
    ensure!(left == 0, "the state folder {}{or_keys} is damaged", deployment.state_dir().display());
    Ok(())
}
