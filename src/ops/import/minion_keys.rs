//! The minion keys in a Salt master's key folder, reduced to one state for each id.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use saltgate_core::os::files;
use saltgate_core::state::{Folder, Placeholder};
use saltgate_proto::crypto::{MAX_KEY_FILE_BYTES, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;
use saltgate_proto::text::Escaped;

use super::Observer;

/// What the store should hold for one id.
pub(super) struct Wanted {
    /// The state, and a key or a placeholder.
    pub own: Option<(KeyState, Vec<u8>)>,
    pub denied: Option<Vec<u8>>,
}

struct KeyFile {
    key: PublicKey,
    text: Vec<u8>,
}

/// The ids that have a file in one of the master's folders. A missing folder is an empty one.
/// Folders and dot files are no keys.
pub(super) fn ids_in(folder: &Path, observer: &dyn Observer) -> anyhow::Result<BTreeSet<MinionId>> {
    let context = || format!("cannot list {}", folder.display());
    let mut ids = BTreeSet::new();
    // Not for a broken link: behind that there may be ids, which would be left open.
    if files::optional(folder.symlink_metadata()).with_context(context)?.is_none() {
        return Ok(ids);
    }
    for entry in folder.read_dir().with_context(context)? {
        let entry = entry.with_context(context)?;
        let name = entry.file_name();
        if name.as_encoded_bytes().starts_with(b".") || entry.path().is_dir() {
            continue;
        }
        match MinionId::stored(name.as_encoded_bytes()) {
            Ok(id) => drop(ids.insert(id)),
            Err(error) => observer.warn(format!(
                "{}: {error}; left out, since nobody can sign in under that name",
                shown(&folder.join(name))
            )),
        }
    }
    Ok(ids)
}

/// Reads an id's files. Rejected beats accepted, which beats pending, as at a sign-in.
pub(super) fn wanted(pki: &Path, id: &MinionId, observer: &dyn Observer) -> anyhow::Result<Wanted> {
    let path = |folder: Folder| pki.join(folder.salt_name()).join(id.as_str());
    let warn =
        |folder, problem: &str| observer.warn(format!("{}: {problem}", shown(&path(folder))));
    // In the order in which keys move, so that one which a live master moves is not missed.
    let mut files = Vec::new();
    for state in [KeyState::Pending, KeyState::Accepted, KeyState::Rejected] {
        files.extend(read(&path(state.into()))?.map(|file| (state, file)));
    }
    let mut denied = read(&path(Folder::Denied))?.and_then(|file| {
        file.inspect_err(|cause| warn(Folder::Denied, &format!("{cause}; left out"))).ok()
    });
    let Some((state, winner)) = files.pop() else {
        return Ok(Wanted { own: None, denied: denied.map(|file| file.text) });
    };
    let state_name = Folder::from(state).name();
    for (lost, file) in files.into_iter().rev() {
        let fate = match file {
            Err(cause) => format!("this file is left out ({cause})"),
            Ok(file) if winner.as_ref().is_ok_and(|won| won.key == file.key) => {
                "the key is the same".into()
            }
            Ok(file) if denied.as_ref().is_none_or(|record| record.key == file.key) => {
                denied = Some(file);
                "this other key is kept as its denied key".into()
            }
            Ok(_) => "this other key is left out".into(),
        };
        warn(lost.into(), &format!("the id is also {state_name}, which counts; {fate}"));
    }
    let text = winner.map(|file| file.text).unwrap_or_else(|cause| {
        warn(state.into(), &format!("{cause}; the id stays reserved, as {state_name}"));
        Placeholder::Import.text().to_vec()
    });
    Ok(Wanted { own: Some((state, text)), denied: denied.map(|file| file.text) })
}

/// Nothing, a key, or why the file is none. It is an error not to know whether there is a file.
fn read(path: &Path) -> anyhow::Result<Option<Result<KeyFile, String>>> {
    let found = files::optional(path.symlink_metadata()).with_context(|| shown(path))?;
    Ok(found.filter(|_| !path.is_dir()).map(|_| {
        let text = files::read(path, MAX_KEY_FILE_BYTES).map_err(|error| error.to_string())?.bytes;
        Ok(KeyFile { key: PublicKey::from_pem(&text).map_err(|error| error.to_string())?, text })
    }))
}

fn shown(path: &Path) -> String {
    Escaped::path(path).to_string()
}
