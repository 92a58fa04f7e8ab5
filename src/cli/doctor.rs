//! `saltgate doctor`.

use anyhow::ensure;
use clap::Args;

use super::{Location, print_json, say};
use crate::config::Config;
use crate::doctor::{self, Finding, Level};

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let location = &arguments.location;
    let findings = doctor::examine(&location.load()?, Config::locate(location.config.as_deref()));
    let is_healthy = findings.iter().all(|finding| finding.level < Level::Problem);
    if arguments.json {
        print_json(&serde_json::json!({ "healthy": is_healthy, "findings": findings }))?;
    } else {
        for Finding { check, level, what, remedy } in &findings {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            say(format_args!("{level:<9}{check:<13}{what}"));
            remedy.iter().for_each(|remedy| say(format_args!("{:22}remedy: {remedy}", "")));
        }
    }
    ensure!(is_healthy, "there is a problem to mend");
    Ok(())
}
