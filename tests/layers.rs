//! The code keeps to the layers that `src/lib.rs` lists and docs/design.md explains.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use crate::support::operator::snapshot;

/// What reaches a socket, a file, a task or the clock.
const WORLD: [&str; 9] = [
    "fs::",
    "rustix::",
    "tokio::",
    "thread::",
    "TcpStream",
    "UnixStream",
    "Instant",
    "SystemTime",
    "UNIX_EPOCH",
];

/// Each module's layer, from the `// Layer N` comment above it.
fn layers(lib: &str) -> BTreeMap<&str, usize> {
    let mut layers = BTreeMap::new();
    for (layer, section) in lib.split("\n// Layer ").skip(1).enumerate() {
        let modules = section.lines().filter_map(|it| it.strip_prefix("mod ")?.strip_suffix(';'));
        layers.extend(modules.map(|module| (module, layer)));
    }
    layers
}

/// The names that follow `crate::` in a line, alone or in braces.
fn used_by(line: &str) -> impl Iterator<Item = &str> {
    let paths = line.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(", ").collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn no_file_uses_a_higher_layer_and_the_lowest_keeps_out_of_the_world() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(src.join("lib.rs")).unwrap();
    let (layers, mut faults) = (layers(&lib), Vec::new());
    assert_eq!((layers["wire"], layers["cli"]), (0, 4));
    for path in snapshot(&src).keys().filter(|path| path.extension() == Some("rs".as_ref())) {
        let name = path.strip_prefix(&src).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let (own, text) = (layers[module], fs::read_to_string(path).unwrap());
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with("//")) {
            // The other names at the crate's root are the public ones, which are of the top layer.
            let looks_up = used_by(line).any(|used| *layers.get(used).unwrap_or(&4) > own);
            if looks_up || (own == 0 && WORLD.iter().any(|name| line.contains(name))) {
                faults.push(format!("src/{name}, of layer {own}: {line}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
