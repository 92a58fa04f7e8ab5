//! Keeps docs/public-api.txt true, so that a change to the promise shows in review.
//!
//! Stable Rust has no listing of its own, so this reads the source as rustfmt lays it out.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const LISTING: &str = "docs/public-api.txt";

fn path(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Each public declaration on a line, with its attributes, variants and bounds, and no body.
fn declarations(source: &str) -> String {
    let mut lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let (mut listing, mut attributes, mut block) = (String::new(), Vec::new(), None);
    while let Some(line) = lines.next() {
        let is_method = line.starts_with("    pub ");
        if line.starts_with("#[") {
            attributes.push(line);
            continue;
        } else if line.starts_with("impl") {
            block = Some(line.trim_end_matches(" {"));
        } else if line.starts_with("pub ") || is_method {
            let ends =
                |last: &str| match line.starts_with("pub enum") || line.starts_with("pub use") {
                    true => last == "}" || last.ends_with(';'),
                    false => last.ends_with(['{', ';']),
                };
            let mut parts = vec![line];
            while !ends(parts.last().unwrap()) {
                parts.push(lines.next().unwrap());
            }
            let parts = parts.iter().filter(|part| !part.contains("#[error("));
            let text = if line.starts_with("pub enum") {
                parts.copied().collect::<Vec<_>>().join("\n")
            } else {
                let words: Vec<_> = parts.flat_map(|part| part.split_whitespace()).collect();
                let text = words.join(" ");
                // The field of a tuple struct is nobody's business, unless it is public.
                let hidden = text.starts_with("pub struct") && !text.contains("(pub ");
                text.split(if hidden { &['(', '{'][..] } else { &[] }).next().unwrap().into()
            };
            let heading = block.take().filter(|_| is_method);
            let head: String =
                heading.iter().chain(&attributes).map(|it| format!("{it}\n")).collect();
            let indent = if is_method { "    " } else { "" };
            listing += &format!("{head}{indent}{}\n", text.trim_end_matches([' ', '{']));
        }
        if let Some(implementation) = block.take_if(|block| block.contains(" for ")) {
            let name = implementation.rsplit(' ').next().unwrap();
            if source.contains(&format!("pub struct {name}"))
                || !source.contains(&format!("struct {}", name.split('<').next().unwrap()))
            {
                listing += &format!("{implementation}\n");
            }
        }
        attributes.clear();
    }
    listing
}

#[test]
fn the_listing_of_the_public_interface_is_true() {
    let read = |name: &str| fs::read_to_string(path(name)).unwrap();
    let root = read("src/lib.rs");
    let (promised, internal) = root.split_once("\npub mod internal {").unwrap();
    assert_eq!(internal.split_once("\n}\n").unwrap().1, "", "put `internal` last");
    let manifest = read("Cargo.toml");
    let features = manifest.split_once("[features]\n").unwrap().1.split("\n\n").next().unwrap();
    let features = features.lines().filter_map(|line| Some(line.split_once(" = ")?.0));
    let mut listing = format!(
        "// All that saltgate promises. A test compares it with the source.\n\n// Features: {}\n\n{}",
        features.collect::<Vec<_>>().join(", "),
        declarations(promised),
    );
    let files = fs::read_dir(path("src/api")).unwrap().map(|file| file.unwrap().file_name());
    let mut names: Vec<_> = files.map(|name| format!("src/api/{}", name.display())).collect();
    names.sort();
    for name in names.iter().map(String::as_str).chain(["crates/proto/src/refusal.rs"]) {
        let declared = declarations(&read(name).replace("#[doc(hidden)]\n    pub ", ""));
        if !declared.is_empty() && !name.ends_with("mod.rs") {
            listing += &format!("\n{declared}");
        }
    }
    if std::env::var_os("UPDATE_PUBLIC_API").is_some() {
        fs::write(path(LISTING), &listing).unwrap();
    }
    assert!(
        read(LISTING) == listing,
        "the public interface has changed; if that is meant and breaks no user, run this test with \
         UPDATE_PUBLIC_API=1 and commit {LISTING}"
    );
}

#[test]
fn without_default_features_there_is_no_command_line_or_http_server() {
    let tree = |features: &[&str]| {
        let mut cargo = std::process::Command::new(env!("CARGO"));
        cargo.args("tree --offline -p saltgate -e normal --prefix none".split(' ')).args(features);
        let output = cargo.current_dir(path("")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let tree = String::from_utf8(output.stdout).unwrap();
        ["clap", "indicatif", "tracing-subscriber", "signal-hook", "hyper", "http-body"]
            .map(|name| tree.contains(&format!("\n{name}")))
    };
    assert_eq!((tree(&[]), tree(&["--no-default-features"])), ([true; 6], [false; 6]));
}

/// A declaration that moves out of the files above would leave the listing, and so go unwatched.
#[test]
fn each_public_name_is_declared_in_the_listing_and_used_with_its_signature() {
    let (listing, uses) =
        (include_str!("../../docs/public-api.txt"), include_str!("signatures.rs"));
    let first_word = |text: &str| {
        text.split(|c: char| !c.is_alphanumeric() && c != '_').next().map(str::to_owned).unwrap()
    };
    let (mut owner, mut types, mut listed) = (String::new(), BTreeSet::new(), BTreeSet::new());
    for line in listing.lines().map(|line| line.replace("async ", "")) {
        if let Some(name) = line.strip_prefix("pub struct ").or(line.strip_prefix("pub enum ")) {
            owner = first_word(name);
            types.insert(owner.clone());
        } else if let Some(name) = line.strip_prefix("impl ") {
            owner = first_word(name);
        } else if let Some(member) = line.strip_prefix("    ") {
            let is_variant = member.starts_with(char::is_uppercase);
            let name = member.strip_prefix("pub fn ").or(is_variant.then_some(member));
            listed.extend(name.map(|name| format!("{owner}::{}", first_word(name))));
        }
    }
    let exports = listing.lines().filter(|line| line.starts_with("pub use "));
    let exported = exports.flat_map(|line| line.split(|c: char| !c.is_alphanumeric()));
    let exported = exported.filter(|word| word.starts_with(char::is_uppercase));
    assert_eq!(BTreeSet::from_iter(exported.map(str::to_owned)), types);

    let paths = uses.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    let is_member = |path: &&str| path.contains("::") && types.contains(&first_word(path));
    assert_eq!(BTreeSet::from_iter(paths.filter(is_member).map(str::to_owned)), listed);
}
