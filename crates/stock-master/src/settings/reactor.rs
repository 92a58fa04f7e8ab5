//! Whether a reactor of the master's hears of sign-ins, and so may accept a pending key.

use std::path::{Path, PathBuf};

use saltgate_core::os::files;
use saltgate_proto::policy::glob::Glob;
use saltgate_proto::text;

use super::sources::Sources;
use super::value::Value;
use super::yaml;

const MAX_FILE_BYTES: usize = 1 << 20;

/// The master's `reactor` setting, as far as it is about `salt/auth`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AuthReactor {
    /// Whether one of its tags matches.
    Listed(bool),
    /// The file that lists the tags. Salt reads it anew for each event.
    InFile(PathBuf),
}

impl AuthReactor {
    pub(super) fn read(sources: &Sources) -> Self {
        match sources.value("reactor").filter(|it| !it.is_blank()) {
            Some(value) => Self::of(value),
            // Its tags then come from `salt-run reactor.add`, so any of them may match.
            None => Self::Listed(sources.value("engines").is_some_and(names_reactor)),
        }
    }

    /// From the engine, which gives the file's name, or else true or false.
    pub(crate) fn reported(value: &serde_json::Value) -> Self {
        Self::of(&value.into())
    }

    fn of(value: &Value) -> Self {
        value.text().map_or_else(|| Self::Listed(has_tag(value)), |it| Self::InFile(it.into()))
    }

    /// A file that cannot be read may have such a tag.
    pub(crate) fn is_set(&self) -> bool {
        match self {
            Self::Listed(is_set) => *is_set,
            Self::InFile(path) => list_in(path).is_none_or(|list| has_tag(&list)),
        }
    }
}

fn has_tag(value: &Value) -> bool {
    let matches = |tag: &Value| tag.text().is_some_and(|tag| Glob::new(tag).matches("salt/auth"));
    match value {
        Value::List(items) => items.iter().any(has_tag),
        Value::Map(entries) => entries.iter().any(|(tag, _)| matches(tag)),
        other => !other.is_blank(),
    }
}

fn names_reactor(engines: &Value) -> bool {
    match engines {
        Value::List(items) => items.iter().any(names_reactor),
        Value::Map(entries) => entries.iter().any(|(name, options)| {
            options.get("engine_module").unwrap_or(name).text() == Some("reactor")
        }),
        other => other.text() == Some("reactor"),
    }
}

fn list_in(path: &Path) -> Option<Value> {
    let file = path.is_absolute().then(|| files::read(path, MAX_FILE_BYTES).ok())??;
    // The parser takes only a map, so the list becomes the value of one.
    let mut map = String::from("reactor:");
    for line in text::decode(&file.bytes).lines().filter(|line| line.trim_end() != "---") {
        map.extend(["\n ", line]);
    }
    yaml::parse(&map, |_| true).ok()?.pop().map(|(_, list, _)| list)
}
