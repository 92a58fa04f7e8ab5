//! `saltgate audit`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use saltgate_core::audit::Line;
use saltgate_core::os::clock;
use saltgate_core::store::Selection;
use saltgate_proto::text::Escaped;
use serde_json::Value;

use super::Location;

#[derive(Args)]
pub(super) struct Arguments {
    /// Only changes to the keys of these ids: a glob, or a comma-separated list
    glob: Option<String>,
    #[command(flatten)]
    location: Location,
    /// Only changes made in this time, such as 7d
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// Print JSON lines
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let deployment = arguments.location.resolve()?;
    let is_in_front = deployment.config.salt_config.is_some();
    let store = if is_in_front { deployment.open_state()? } else { deployment.open_keys()? };
    let audit = store.audit().context("the state folder has no audit log")?;
    let since = arguments.since.map_or(0, |time| clock::now().saturating_sub(clock::micros(time)));
    let ids = arguments.glob.as_deref().map(Selection::patterns);
    let wanted = |line: &Line| {
        ids.as_ref().is_none_or(|ids| line.key().is_some_and(|key| ids.matches(&key.id)))
    };
    let mut out = BufWriter::new(io::stdout().lock());
    for line in audit.read(since, wanted)? {
        let text = if arguments.json { line.text()? } else { plain(&line)? };
        writeln!(out, "{text}")?;
    }
    Ok(out.flush()?)
}

/// The time and the event, and then each field that has a value.
fn plain(line: &Line) -> serde_json::Result<String> {
    let fields = serde_json::to_value(line)?;
    let word = |(name, value): (&String, &Value)| {
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), |text| Escaped(text.as_bytes()).to_string());
        match name.as_str() {
            _ if value.is_null() => None,
            "format" => None,
            "time" | "event" => Some(text),
            // Quoted, or an id could pass for further fields.
            _ if text.contains([' ', '"']) => {
                Some(format!("{name}=\"{}\"", text.replace('"', "\\\"")))
            }
            _ => Some(format!("{name}={text}")),
        }
    };
    Ok(Vec::from_iter(fields.as_object().into_iter().flatten().filter_map(word)).join(" "))
}
