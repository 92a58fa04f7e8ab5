//! Who owns the files that decide on minions, and who else can write or read them.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Context;
use saltgate_core::autosign::Autosign;
use saltgate_core::os::files;
use saltgate_proto::text::{Escaped, shell_path};
use saltgate_stock_master::settings::MasterSettings;
use saltgate_stock_master::user::user_ids;

use super::{Finding, Notes, Report};
use crate::config::{Config, Untrusted};

/// Deep enough for `keys/<shard>/<state>/<id>`.
const DEPTH: usize = 4;

/// Settings that a stranger can change are not acted on, so only their files are looked at.
pub fn examine_untrusted(untrusted: &Untrusted) -> Vec<Finding> {
    let mut report = Report::default();
    report.check("files", |notes| {
        notes.problem(&untrusted.what, &untrusted.remedy);
        check(notes, &untrusted.settings, None, None)
    });
    report.0
}

pub(super) fn check(
    notes: &mut Notes,
    config: &Config,
    config_file: Option<&Path>,
    master: Option<&MasterSettings>,
) -> anyhow::Result<()> {
    if let Some(path) = config_file {
        let written = Config::load_for(Some(path), config.state_dir.as_deref())?;
        if written.store.is_some_and(|url| url.has_password()) {
            readers(notes, path, &path.metadata()?);
        }
    }
    let tls = config.tls.iter().map(|tls| &tls.keyfile);
    let secrets = [
        &config.key_pass_file,
        &config.signing_key_pass_file,
        &config.relay.keyfile,
        &config.store_password_file,
    ];
    let bearer = config.hook.iter().map(|hook| &hook.bearer_file);
    for path in secrets.into_iter().chain(bearer).flatten().chain(tls) {
        match path.metadata() {
            Ok(file) => readers(notes, path, &file),
            Err(error) => notes.problem(
                format_args!("{}: {error}", Escaped::path(path)),
                "correct the setting that names it",
            ),
        }
    }
    // fsck looks at the owners in here.
    let state_dir = config.state_dir();
    walk(&state_dir, DEPTH, &mut |path, entry| writers(notes, path, entry))?;
    let state_owner = state_dir.metadata().ok().map(|folder| folder.uid());
    let rules = master.map_or(config.rules().autosign, |master| master.autosign.clone());
    if let Err(error) = Autosign::new(&rules, state_owner.unwrap_or_default(), &state_dir).check() {
        notes.problem(error, "fix that; until then new keys stay pending");
    }
    if let Some(master) = master {
        let (uid, _) = user_ids(&master.user)?;
        let sessions = master.cachedir.join("sessions");
        let of_cluster = Some(master.minion_key_dir()).filter(|it| **it != master.pki_dir);
        let own = [(&state_dir, 0), (&master.pki_dir, 2), (&sessions, 1)];
        for (folder, depth) in own.into_iter().chain(of_cluster.map(|it| (it, 2))) {
            walk(folder, depth, &mut |path, entry| {
                // Root can use anyone's files.
                if uid != 0 && entry.uid() != uid {
                    let shown = Escaped::path(path);
                    let what = format!("{shown} does not belong to the master's user");
                    notes.problem(what, format_args!("chown -h {uid} {}", shell_path(path)));
                }
                if depth > 0 {
                    writers(notes, path, entry);
                }
                let is_secret =
                    path.extension() == Some("pem".as_ref()) || *path == folder.join(".aes");
                if is_secret && depth == 2 && path.parent() == Some(folder) {
                    readers(notes, path, entry);
                }
            })?;
        }
    }
    notes.ok_if_silent("no stranger can write the state or the settings, or read a secret");
    Ok(())
}

fn writers(notes: &mut Notes, path: &Path, entry: &Metadata) {
    if (entry.is_file() || entry.is_dir()) && entry.mode() & 0o002 != 0 {
        let what = format!("anyone can write to {}", Escaped::path(path));
        notes.problem(what, format_args!("chmod go-w {}", shell_path(path)));
    }
}

fn readers(notes: &mut Notes, path: &Path, entry: &Metadata) {
    if entry.is_file() && entry.mode() & 0o004 != 0 {
        let what = format!("anyone can read {}", Escaped::path(path));
        notes.problem(what, format_args!("chmod o-rwx {}", shell_path(path)));
    }
}

/// Visits `root` and what lies within `depth` steps of it. Only `root` may be a link.
fn walk(root: &Path, depth: usize, visit: &mut impl FnMut(&Path, &Metadata)) -> anyhow::Result<()> {
    let unreadable = |path: &Path| format!("cannot read {}", Escaped::path(path));
    let mut next = vec![(root.to_owned(), depth)];
    while let Some((path, left)) = next.pop() {
        let entry = if left == depth { path.metadata() } else { path.symlink_metadata() };
        let Some(entry) = files::optional(entry).with_context(|| unreadable(&path))? else {
            continue;
        };
        visit(&path, &entry);
        if entry.is_dir() && left > 0 {
            let entries = files::optional(path.read_dir()).with_context(|| unreadable(&path))?;
            for inner in entries.into_iter().flatten() {
                next.push((inner?.path(), left - 1));
            }
        }
    }
    Ok(())
}
