//! Where saltgate cannot be sure what the files say, the master's engine tells what Salt loaded.

use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value as Json};

use super::MasterSettings;
use super::read::Reader;
use super::sources::{Pretend, Sources};
use super::value::Value;
use crate::{Engine, bus};

/// How long a master may take to start its engine.
const START: Duration = Duration::from_secs(30);
/// The engine tells only whether these are set, or only a part of them.
const NOT_TOLD_IN_FULL: [&str; 3] = ["key_pass", "signing_key_pass", "ssl"];

impl MasterSettings {
    /// The settings, and the files that they came from as far as those can be read.
    pub fn with_sources(
        etc: &Path,
        pretend: Option<Pretend<'_>>,
    ) -> anyhow::Result<(Self, Sources)> {
        let written = Sources::read(etc, pretend)
            .and_then(|sources| Ok((Self::from_sources(&sources)?, sources)));
        match written {
            Ok((_, ref sources)) if !sources.is_in_doubt() => written,
            _ => Self::of_running_master(etc, pretend, written.is_err()).map_or(written, Ok),
        }
    }

    fn of_running_master(
        etc: &Path,
        pretend: Option<Pretend<'_>>,
        waits: bool,
    ) -> Option<(Self, Sources)> {
        let guessed = super::paths::is_set_up(etc).then(|| Sources::guess(etc, pretend).ok())??;
        let (root_dir, sock_dir) = Reader::new(&guessed).root_and_sock_dir().ok()?;
        let hello = engine(&sock_dir, waits)?.hello;
        // A wrong guess may have led to another master on this host.
        let its_etc = Path::new(hello.settings.get("conf_file")?.as_str()?).parent()?;
        if its_etc.canonicalize().ok()? != etc.canonicalize().ok()? {
            return None;
        }
        // A pretended file asks where the master would listen, and not where it does.
        let is_asked = |name: &str| name != "ret_port" || pretend.is_none();
        let mut sources = guessed.clone();
        take_report(&mut sources, &hello.settings, is_asked);
        // What still differs is set only in a file that Salt skipped.
        let stale = Self::from_sources(&sources).ok()?.differences(&hello.settings);
        let is_unset = |name: &&String| is_asked(name) && !hello.settings.contains_key(*name);
        stale.iter().filter(is_unset).for_each(|name| sources.forget(name));
        let settings = Self::from_sources(&sources).ok()?;
        Some((Self { root_dir, sock_dir, id: Some(hello.id), ..settings }, guessed))
    }
}

/// A master starts its engines a few seconds after its event bus. That is worth a wait.
fn engine(sock_dir: &Path, waits: bool) -> Option<Engine> {
    let started = sock_dir.join(bus::SOCKET).metadata().and_then(|bus| bus.modified());
    let is_starting = || started.as_ref().is_ok_and(|at| at.elapsed().is_ok_and(|age| age < START));
    loop {
        match Engine::connect(sock_dir) {
            Err(_) if waits && is_starting() => std::thread::sleep(Duration::from_millis(100)),
            engine => return engine.ok(),
        }
    }
}

fn take_report(sources: &mut Sources, report: &Map<String, Json>, is_asked: impl Fn(&str) -> bool) {
    // The reported paths have it applied already.
    sources.forget("root_dir");
    for (name, value) in report.iter().filter(|(name, _)| is_asked(name)) {
        let value = Value::from(value);
        match NOT_TOLD_IN_FULL.contains(&name.as_str()) {
            true if value.is_blank() => sources.forget(name),
            true if sources.get(name).is_some() => {}
            // It is set where saltgate cannot read it, and must not pass for unset.
            true => sources.set_as_reported(name, Value::Bool(true)),
            false => sources.set_as_reported(name, value),
        }
    }
    if !report.contains_key("ssl") {
        sources.forget("ssl");
    }
}

impl From<&Json> for Value {
    fn from(json: &Json) -> Self {
        match json {
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Json::Object(map) => {
                Self::Map(map.iter().map(|(key, it)| (key.as_str().into(), it.into())).collect())
            }
            other => Self::plain(&other.to_string()),
        }
    }
}
