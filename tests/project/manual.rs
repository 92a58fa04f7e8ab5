//! The manual's links lead somewhere, and some link leads to each page.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn pages(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension() == Some("md".as_ref())).collect()
}

/// A page's lines, less its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a line, if it is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    Some(title.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "").replace(' ', "-"))
}

#[test]
fn every_link_resolves_and_no_page_is_left_out() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).canonicalize().unwrap();
    let (manual, mut faults) = (pages(&root.join("docs")), Vec::new());
    let mut unlinked = BTreeSet::from_iter(&manual);
    assert!(!unlinked.is_empty());
    for page in pages(&root).iter().chain(&manual) {
        let text = prose(page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = |target: &PathBuf| {
                section.is_empty()
                    || prose(target).lines().filter_map(anchor).any(|it| it == section)
            };
            match target.canonicalize().ok().filter(has_section) {
                Some(target) => unlinked.retain(|&other| *other != target || other == page),
                None => faults.push(format!("{}: {link} leads nowhere", page.display())),
            }
        }
    }
    faults.extend(unlinked.iter().map(|page| format!("nothing links to {}", page.display())));
    assert!(faults.is_empty(), "{faults:#?}");
}
