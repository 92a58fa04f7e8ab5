//! Reads the settings file, if its owner is trusted: whoever can change it decides who gets in.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use saltgate_core::os::files::{self, Contents};
use saltgate_proto::text::{self, Escaped, shell_path};
use uzers::os::unix::GroupExt;

use super::{Config, parse};

/// The file that is read, if it exists, when none is named.
pub const DEFAULT_FILE: &str = "/etc/saltgate/saltgate.toml";
const MAX_FILE_BYTES: usize = 1 << 20;

/// A settings file that a stranger can change.
#[derive(Debug, thiserror::Error)]
#[error("{what}; fix that with: {remedy}")]
pub struct Untrusted {
    /// Who can change which file.
    pub what: String,
    /// A command that fixes it.
    pub remedy: String,
    /// The file's settings. Use them only to find more such faults, and never act on them.
    pub settings: Box<Config>,
}

impl Config {
    /// The file to read: the one named, or else the default one if it exists.
    pub fn locate(named: Option<&Path>) -> Option<&Path> {
        named.or_else(|| Some(Path::new(DEFAULT_FILE)).filter(|path| path.exists()))
    }

    /// Reads and checks the file that [`Config::locate`] finds, or gives the defaults.
    pub fn load(named: Option<&Path>) -> anyhow::Result<Self> {
        Self::load_for(named, None)
    }

    /// The same, for a `state_dir` that a flag names. That folder's owner may own the file.
    pub fn load_for(named: Option<&Path>, state_dir: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = Self::locate(named) else {
            return Ok(Self { state_dir: state_dir.map(Into::into), ..Self::default() });
        };
        let file = files::read(path, MAX_FILE_BYTES);
        let file = file.with_context(|| format!("cannot read {}", path.display()))?;
        let shown = || path.display().to_string();
        let text = text::decode_strictly(&file.bytes).with_context(shown)?;
        let mut config = parse::parse(&text).with_context(shown)?;
        config.anchor_paths(path.parent().unwrap_or(Path::new("")));
        config.state_dir = state_dir.map(Into::into).or(config.state_dir);
        Ok(check_trust(config, path, &file, state_dir)?)
    }

    /// A relative path starts at the file's folder, wherever the daemon was started.
    fn anchor_paths(&mut self, base: &Path) {
        let optional = [
            &mut self.state_dir,
            &mut self.store_password_file,
            &mut self.store_ca_file,
            &mut self.salt_config,
            &mut self.relay.certfile,
            &mut self.relay.keyfile,
            &mut self.autosign_file,
            &mut self.autoreject_file,
            &mut self.autosign_grains_dir,
            &mut self.key_pass_file,
            &mut self.signing_key_pass_file,
        ];
        let tls = self.tls.iter_mut().flat_map(|tls| {
            [&mut tls.certfile, &mut tls.keyfile].into_iter().chain(&mut tls.ca_certs)
        });
        let hook = self.hook.iter_mut();
        let hook = hook.flat_map(|it| [&mut it.program, &mut it.ca_certs, &mut it.bearer_file]);
        let joins = self.join.iter_mut().flat_map(|join| join.paths_mut());
        for path in optional.into_iter().chain(hook).flatten().chain(tls).chain(joins) {
            *path = base.join(&path);
        }
    }
}

/// Gives `settings` back if their `file` is safe. `named` is the state folder that a flag names.
fn check_trust(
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
