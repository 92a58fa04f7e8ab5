//! The file that loads the engine and moves the port, and the proof that Salt will obey it.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use saltgate_stock_master::settings::paths;
use saltgate_stock_master::settings::sources::{Pretend, Sources};
use saltgate_stock_master::settings::value::Value;

use super::{DRIVER_FOLDER, ENGINE_FOLDER};

/// The first line, by which the file is known to be ours.
pub(super) const MARK: &str = "# Written by `saltgate salt-setup`";

const HEADER: &str = ", which overwrites any change. `--undo` removes it.
# It replaces the main file's `engines` and `engines_dirs` with a copy, so run salt-setup
# again after you change those.
";

/// States that clean `master.d`, such as salt-formula's, spare names that start with `_`. The last
/// drop-in wins, so the second name is for when one of the user's would override the first.
const STEMS: [&str; 2] = ["_saltgate", "zz-saltgate"];

/// What a drop-in does besides loading the engine.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    /// Where the request port moves to.
    pub port: Option<u16>,
    /// Whether the master loads saltgate's module that lists keys.
    pub lists_fast: bool,
}

pub(super) struct DropIn {
    pub path: PathBuf,
    pub text: String,
    /// The text without the user's own values, which may be secrets.
    pub summary: String,
    /// The files whose values it repeats.
    pub copied_from: Vec<PathBuf>,
    wanted: Vec<(&'static str, Value)>,
    /// The earlier drop-ins that it takes the place of.
    replaces: Vec<PathBuf>,
}

/// The paths that an include pattern matches and a new file can have, the best first.
pub(super) fn places(own: &Sources) -> Vec<PathBuf> {
    let place = |pattern: &PathBuf, stem| {
        let name = pattern.file_name()?.to_str().filter(|name| name.contains('*'))?;
        let path = paths::absolute(&pattern.with_file_name(name.replacen('*', stem, 1))).ok()?;
        (!paths::has_wildcard(path.to_str()?)).then_some(path)
    };
    let under = |pattern| STEMS.into_iter().filter_map(move |stem| place(pattern, stem));
    own.patterns.iter().flat_map(under).collect()
}

/// `path` under each of its names, since a run may have been killed while it changed the name.
pub(super) fn namesakes(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some(stem) = STEMS.into_iter().find(|stem| name.contains(stem)) else {
        return vec![path.into()];
    };
    STEMS.map(|other| path.with_file_name(name.replacen(stem, other, 1))).into()
}

/// The port that the drop-in at `path` sets, for when the other files cannot be read.
pub(super) fn moved_port(path: &Path) -> Option<u16> {
    let text = saltgate_proto::text::decode(&super::read(path).ok()??.bytes).into_owned();
    text.lines().find_map(|line| line.strip_prefix("ret_port:")?.trim().parse().ok())
}

impl DropIn {
    /// A drop-in at `path` that adds to `own`, the user's own settings.
    pub(super) fn new(
        etc: &Path,
        path: PathBuf,
        own: &Sources,
        Wanted { port, lists_fast }: Wanted,
        replaces: &[PathBuf],
    ) -> anyhow::Result<Self> {
        let (text, summary) = (format!("{MARK}{HEADER}"), String::new());
        let (copied_from, wanted, replaces) = (Vec::new(), Vec::new(), replaces.into());
        let mut this = Self { path, text, summary, copied_from, wanted, replaces };
        if let Some(port) = port {
            let port = Value::Integer(port.into());
            this.set("ret_port", &port, &port.to_string());
            this.wanted.push(("ret_port", port));
        }
        let driver = lists_fast.then_some(("cache_dirs", DRIVER_FOLDER));
        for (name, folder) in [("engines_dirs", ENGINE_FOLDER)].into_iter().chain(driver) {
            this.add(etc, own, name, etc.join(folder).to_str().context("the path is not UTF-8")?)?;
        }
        this.add(etc, own, "engines", "saltgate")?;
        this.check(&this.read_with(etc, &this.text)?)?;
        Ok(this)
    }

    fn set(&mut self, name: &str, value: &Value, shown: &str) {
        self.text += &format!("{name}: {value}\n");
        self.summary += &format!("{name}: {shown}\n");
    }

    /// Adds `item` to a list or a map. The user's items are repeated only if Salt would not
    /// merge them in by itself.
    fn add(
        &mut self,
        etc: &Path,
        own: &Sources,
        name: &'static str,
        item: &str,
    ) -> anyhow::Result<()> {
        let theirs = own.get(name).filter(|setting| setting.value != Value::Null);
        let ours = match theirs.map(|setting| (&setting.value, setting.place())) {
            None | Some((Value::List(_), _)) => Value::List(vec![item.into()]),
            Some((Value::Map(_), _)) => Value::Map(vec![(item.into(), Value::Null)]),
            Some((_, place)) => bail!("{place}: {name} is neither a list nor a map; correct it"),
        };
        let Some(theirs) = theirs else {
            self.set(name, &ours, &ours.to_string());
            self.wanted.push((name, ours));
            return Ok(());
        };
        let mut both = theirs.value.clone();
        if !names(&both, item) {
            both.merge(ours.clone());
            let alone = self.read_with(etc, &format!("{name}: {ours}"))?;
            if alone.value(name).is_some_and(|merged| same_items(merged, &both)) {
                self.set(name, &ours, &ours.to_string());
            } else {
                self.set(name, &both, &format!("{ours}, after a copy of {}", theirs.place()));
                self.copied_from.push(theirs.file.clone());
            }
        }
        self.wanted.push((name, both));
        Ok(())
    }

    fn read_with(&self, etc: &Path, text: &str) -> anyhow::Result<Sources> {
        let gone = self.replaces.iter().map(|path| Pretend { path, text: "" });
        Sources::read(etc, gone.chain([Pretend { path: &self.path, text }]))
    }

    /// Whether a state that cleans its folder would leave it there.
    pub(super) fn is_spared(&self) -> bool {
        self.path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"_"))
    }

    /// Whether a master with these `sources` has all that this file is for.
    pub(super) fn check(&self, sources: &Sources) -> anyhow::Result<()> {
        let path = self.path.display();
        for (name, wanted) in &self.wanted {
            let found = sources.get(name).ok_or_else(|| anyhow!("Salt would not read {path}"))?;
            ensure!(
                same_items(&found.value, wanted),
                "{} sets {name}, and Salt reads that after {path}; \
                 move the setting to the main file, then run this again",
                found.place(),
            );
        }
        Ok(())
    }
}

/// Whether the user has listed `item` already, with or without options.
fn names(value: &Value, item: &str) -> bool {
    match value {
        Value::List(items) => {
            items.iter().any(|one| one.text() == Some(item) || one.get(item).is_some())
        }
        map => map.get(item).is_some(),
    }
}

/// Equal, but for the order of the items.
fn same_items(a: &Value, b: &Value) -> bool {
    fn same<T: PartialEq>(a: &[T], b: &[T]) -> bool {
        a.len() == b.len() && b.iter().all(|item| a.contains(item))
    }
    match (a, b) {
        (Value::List(a), Value::List(b)) => same(a, b),
        (Value::Map(a), Value::Map(b)) => same(a, b),
        _ => a == b,
    }
}
