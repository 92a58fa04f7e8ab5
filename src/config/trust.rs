//! Whose settings file is obeyed. Whoever can change it decides who gets in.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use saltgate_core::os::files::{self, Contents};
use saltgate_proto::text::{Escaped, shell_path};
use uzers::os::unix::GroupExt;

use super::Config;

/// A settings file that a stranger can change.
#[derive(Debug, thiserror::Error)]
#[error("{what}; mend that with: {remedy}")]
pub struct Untrusted {
    /// Who can change which file.
    pub what: String,
    /// A command that mends it.
    pub remedy: String,
    /// The file's settings. Use them only to find more such faults, and never act on them.
    pub settings: Box<Config>,
}

/// Gives `settings` back if their `file` is safe. `named` is the state folder that a flag names.
pub(super) fn check(
    settings: Config,
    path: &Path,
    file: &Contents,
    named: Option<&Path>,
) -> Result<Config, Untrusted> {
    let (shown, word) = (Escaped::path(path), shell_path(path));
    let is_for_one = || path.metadata().is_ok_and(|it| is_private_group(it.gid(), file.owner));
    let (who, remedy) = if !is_trusted(file.owner, &settings, path, named) {
        (format!("user {} owns", file.owner), format!("chown root {word}"))
    } else if file.mode & 0o002 != 0 {
        ("anyone can write to".into(), format!("chmod go-w {word}"))
    } else if file.mode & 0o020 != 0 && !is_for_one() {
        ("a group can write to".into(), format!("chmod go-w {word}"))
    } else {
        return Ok(settings);
    };
    let what = format!("{who} {shown}, so these settings are not used");
    Err(Untrusted { what, remedy, settings: settings.into() })
}

fn is_trusted(owner: u32, settings: &Config, path: &Path, named: Option<&Path>) -> bool {
    let owns = |folder: &Path| files::owner_of(folder) == owner;
    let behind_sudo = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    [Some(0), Some(rustix::process::geteuid().as_raw()), behind_sudo].contains(&Some(owner))
        || owns(&named.map_or_else(|| Config::default().state_dir(), Into::into))
        // The file's owner chooses that state folder, so they must also own the file's folder.
        || (owns(&settings.state_dir()) && owns(files::parent(path)))
}

/// Many systems give each user a group of their own, and let that group write new files.
fn is_private_group(group: u32, owner: u32) -> bool {
    let found = uzers::get_group_by_gid(group).zip(uzers::get_user_by_uid(owner));
    found.is_some_and(|(group, user)| {
        group.name() == user.name() && group.members().iter().all(|name| name == user.name())
    })
}
