//! Reading a Salt master's key folder: its own keys, and the minions', with one state for each id.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{
    KeyPair, MASTER, MasterKeySettings, SIGNATURE_FILE, SIGNING,
};
use saltgate_core::secrets::saved::{self, Bytes, SavedPair};
use saltgate_core::state::{Folder, Placeholder};
use saltgate_proto::crypto::{MAX_KEY_FILE_BYTES, PublicKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState;
use saltgate_proto::text::Escaped;

use super::Observer;

/// All that a master presents to its minions. Files are carried byte for byte: minions compare the
/// public key as text.
pub(super) struct MasterKeys {
    pub master: SavedPair,
    pub signing: Option<SavedPair>,
    pub signature: Option<Bytes>,
}

impl MasterKeys {
    pub(super) fn read(
        pki: &Path,
        settings: &MasterKeySettings,
        observer: &dyn Observer,
    ) -> anyhow::Result<Self> {
        let list = || pki.read_dir()?.map(|entry| Ok(entry?.path())).collect();
        let paths: std::io::Result<BTreeSet<PathBuf>> = list();
        let paths = paths.with_context(|| format!("cannot read {}", pki.display()))?;
        let ending = |end: &str| -> Vec<&PathBuf> {
            let ends =
                |path: &&PathBuf| path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes());
            paths.iter().filter(ends).collect()
        };
        let signing_path = pki.join(SIGNING.private);
        let mut private_keys = ending(".pem");
        private_keys.retain(|path| **path != signing_path);

        // Salt 3008 names these files after the master's id.
        let has_minions = pki.join(Folder::Accepted.salt_name()).exists();
        let master_path = match private_keys[..] {
            [only] if has_minions => only.clone(),
            _ => pki.join(MASTER.private),
        };
        let master = read_pair(MASTER, &master_path, settings)?;
        let Some(master) = master.filter(|master| master.private.is_some()) else {
            bail!(
                "{} holds no {}; name the master's pki_dir, such as /etc/salt/pki/master",
                pki.display(),
                MASTER.private
            );
        };
        let signatures = ending("_pubkey_signature");
        let signature_path = match signatures[..] {
            [only] => only.clone(),
            _ => pki.join(SIGNATURE_FILE),
        };
        let used = [&master_path, &signing_path, &signature_path].map(|path| resolve(path));
        for path in private_keys.iter().chain(&signatures) {
            if !used.contains(&resolve(path)) {
                observer.warn(format!(
                    "{}: left out; if minions rely on it, import a copy of the folder in which it \
                     is called {}, {} or {SIGNATURE_FILE}",
                    Escaped::path(path),
                    MASTER.private,
                    SIGNING.private
                ));
            }
        }
        let signing = read_pair(SIGNING, &signing_path, settings)?;
        let signature = saved::read(&resolve(&signature_path))?;
        if let Some(signature) = &signature
            && let Err((what, remedy)) = master.check_signature(signature, signing.as_ref())
        {
            observer.warn(format!("{}: {what}; {remedy}", Escaped::path(&signature_path)));
        }
        Ok(Self { master, signing, signature })
    }
}

/// Salt 3008 links by absolute path, which in a copy of the folder leads out of the copy.
fn resolve(path: &Path) -> PathBuf {
    let target = path.read_link().ok();
    let sibling = target.and_then(|target| Some(path.with_file_name(target.file_name()?)));
    let is_file = |sibling: &PathBuf| sibling.symlink_metadata().is_ok_and(|file| file.is_file());
    sibling.filter(is_file).unwrap_or_else(|| path.to_owned())
}

fn read_pair(
    names: KeyPair,
    private: &Path,
    settings: &MasterKeySettings,
) -> anyhow::Result<Option<SavedPair>> {
    SavedPair::read(names, &resolve(private), &resolve(&private.with_extension("pub")), settings)
}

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
                Escaped::path(&folder.join(name))
            )),
        }
    }
    Ok(ids)
}

/// Reads an id's files. Rejected beats accepted, which beats pending, as at a sign-in.
pub(super) fn wanted(pki: &Path, id: &MinionId, observer: &dyn Observer) -> anyhow::Result<Wanted> {
    let path = |folder: Folder| pki.join(folder.salt_name()).join(id.as_str());
    let warn = |folder, problem: &str| {
        observer.warn(format!("{}: {problem}", Escaped::path(&path(folder))))
    };
    // In the order in which keys move, so that one which a live master moves is not missed.
    let mut files = Vec::new();
    for state in [KeyState::Pending, KeyState::Accepted, KeyState::Rejected] {
        files.extend(read_key(&path(state.into()))?.map(|file| (state, file)));
    }
    let mut denied = read_key(&path(Folder::Denied))?.and_then(|file| {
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
fn read_key(path: &Path) -> anyhow::Result<Option<Result<KeyFile, String>>> {
    let found = files::optional(path.symlink_metadata())
        .with_context(|| Escaped::path(path).to_string())?;
    Ok(found.filter(|_| !path.is_dir()).map(|_| {
        let text = files::read(path, MAX_KEY_FILE_BYTES).map_err(|error| error.to_string())?.bytes;
        Ok(KeyFile { key: PublicKey::from_pem(&text).map_err(|error| error.to_string())?, text })
    }))
}
