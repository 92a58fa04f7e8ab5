//! What Cargo cannot check of the layers that docs/design.md explains.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::operator::snapshot;

/// What reaches a socket, a file, a task or the clock. The crate has no dependency that does.
const WORLD: [&str; 8] = [
    "fs::",
    "thread::",
    "process::",
    "TcpStream",
    "UnixStream",
    "Instant",
    "SystemTime",
    "UNIX_EPOCH",
];

/// Each module at the top of a crate, and the others that it uses.
type Imports = BTreeMap<String, BTreeSet<String>>;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The lines of code under `src`, each with its file's path from there.
fn code(src: &Path) -> Vec<(PathBuf, String)> {
    let mut lines = Vec::new();
    for path in snapshot(src).keys().filter(|path| path.extension() == Some("rs".as_ref())) {
        let (name, text) = (path.strip_prefix(src).unwrap(), fs::read_to_string(path).unwrap());
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        lines.extend(code.map(|line| (name.to_owned(), line.to_owned())));
    }
    assert!(!lines.is_empty(), "no code in {}", src.display());
    lines
}

/// The names that follow `prefix` in a line, alone or in braces.
fn names_after<'a>(prefix: &'a str, line: &'a str) -> impl Iterator<Item = &'a str> {
    let paths = line.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(", ").collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

fn imports(src: &Path) -> Imports {
    let mut imports = Imports::new();
    for (file, line) in code(src) {
        let module = file.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        let is_top = file.iter().count() == 1 || file == Path::new(module).join("mod.rs");
        let used = names_after("crate::", &line);
        let used = used.chain(names_after("super::", &line).filter(|_| is_top));
        let used = used.filter(|used| *used != module).map(String::from);
        imports.entry(module.into()).or_default().extend(used);
    }
    imports
}

/// What is left after taking away, again and again, the modules that use none of the rest.
fn in_cycles(mut imports: Imports) -> Vec<String> {
    loop {
        let left = BTreeSet::from_iter(imports.keys().cloned());
        imports.retain(|_, used| !used.is_disjoint(&left));
        if imports.len() == left.len() {
            return left.into_iter().collect();
        }
    }
}

#[test]
fn no_crate_has_an_import_cycle() {
    let pair = |from: &str, to: &str| (from.to_owned(), [to.to_owned()].into());
    assert_eq!(in_cycles([pair("a", "b"), pair("b", "a"), pair("c", "d")].into()), ["a", "b"]);
    let crates = root().join("crates").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for folder in crates.chain([root().into(), root().join("loadgen")]) {
        let stuck = in_cycles(imports(&folder.join("src")));
        assert!(stuck.is_empty(), "{}: {stuck:?} are in a cycle, or use one", folder.display());
    }
}

#[test]
fn the_protocol_crate_has_no_io() {
    let mut lines = code(&root().join("crates/proto/src"));
    lines.retain(|(_, line)| WORLD.iter().any(|name| line.contains(name)));
    assert!(lines.is_empty(), "{lines:#?}");
}
