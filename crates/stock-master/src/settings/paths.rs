//! What Salt makes of a path: `root_dir`, `~` and wildcards.

use std::io;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use saltgate_proto::policy::glob::Glob;
use uzers::os::unix::UserExt;

const MAX_MATCHES: usize = 10_000;

/// The absolute path without `.` and `..`, whatever links lie on the way.
pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    let mut normal = PathBuf::new();
    for part in std::path::absolute(Path::new(".").join(path))?.components() {
        match part {
            Component::ParentDir => _ = normal.pop(),
            Component::RootDir => normal.push("/"),
            other => normal.push(other),
        }
    }
    Ok(normal)
}

/// `path` under `root`, unless it is there already. `None` if Salt's releases disagree.
pub(super) fn under_root(root: &Path, path: &str) -> Option<PathBuf> {
    let within = root.to_str().and_then(|root| path.strip_prefix(root));
    let path = within.filter(|rest| rest.starts_with('/')).unwrap_or(path);
    let mut parts = Vec::new();
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." {
            parts.push(part);
        } else if parts.pop().is_none() && !path.starts_with('/') && root != Path::new("/") {
            return None;
        }
    }
    (!path.contains('\\')).then(|| parts.iter().fold(root.into(), |all: PathBuf, p| all.join(p)))
}

/// The pattern that an `include` in `file` stands for.
pub(super) fn include_pattern(file: &Path, include: &str) -> PathBuf {
    let (first, rest) = include.split_once('/').unwrap_or((include, ""));
    let home = first.strip_prefix('~').and_then(|name| match name {
        "" => std::env::home_dir(),
        _ => uzers::get_user_by_name(name).map(|user| user.home_dir().into()),
    });
    let path = home.map_or_else(|| include.into(), |home| home.join(rest.trim_start_matches('/')));
    file.parent().unwrap_or(file).join(path)
}

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// As in a shell, a wildcard does not match a leading dot.
fn name_matches(pattern: &str, name: &str) -> bool {
    (pattern.starts_with('.') || !name.starts_with('.')) && Glob::new(pattern).matches(name)
}

/// Whether `expand` would find `path` if it existed.
pub(super) fn matches(pattern: &Path, path: &Path) -> bool {
    pattern.iter().count() == path.iter().count()
        && pattern.iter().zip(path).all(|(pattern, name)| {
            name_matches(&pattern.to_string_lossy(), &name.to_string_lossy())
        })
}

/// The paths that match, in no order.
pub(super) fn expand(pattern: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut found = vec![PathBuf::new()];
    for part in pattern {
        let text = part.to_string_lossy();
        let mut next = Vec::new();
        for folder in found {
            if !has_wildcard(&text) {
                next.push(folder.join(part));
                continue;
            }
            for entry in present(folder.read_dir(), &folder)?.into_iter().flatten() {
                let entry = entry.with_context(|| format!("cannot list {}", folder.display()))?;
                if name_matches(&text, &entry.file_name().to_string_lossy()) {
                    next.push(entry.path());
                }
                ensure!(next.len() <= MAX_MATCHES, "{} matches too much", pattern.display());
            }
        }
        found = next;
    }
    let existing = |path: PathBuf| Ok(present(path.symlink_metadata(), &path)?.map(|_| path));
    found.into_iter().filter_map(|path| existing(path).transpose()).collect()
}

/// A folder that is closed to us is an error: the master may have read it as root.
fn present<T>(result: io::Result<T>, path: &Path) -> anyhow::Result<Option<T>> {
    use io::ErrorKind::{NotADirectory, NotFound};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(None),
        other => other.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// What `salt-setup` has done, in the folder of the master's settings.
pub const RECORD_FILE: &str = "saltgate/setup.json";

/// Whether `salt-setup` has prepared the master whose settings are in `etc`.
pub fn is_set_up(etc: &Path) -> bool {
    etc.join(RECORD_FILE).exists()
}
