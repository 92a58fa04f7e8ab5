//! `saltgate doctor`.

use anyhow::ensure;

use super::{Common, print_json, say};
use crate::config::Config;
use crate::ops::doctor::{self, Finding, Level};

pub(super) fn run(arguments: &Common) -> anyhow::Result<()> {
    let location = &arguments.location;
    let findings = match location.resolve() {
        Ok(deployment) => doctor::examine(&deployment, Config::locate(location.config.as_deref())),
        Err(error) => doctor::examine_untrusted(&error.downcast()?),
    };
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
            say(format!("{level:<9}{check:<13}{what}"));
            remedy.iter().for_each(|remedy| say(format!("{:22}remedy: {remedy}", "")));
        }
    }
    ensure!(is_healthy, "there is a problem to fix");
    Ok(())
}
