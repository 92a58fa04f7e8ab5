//! The master key, the signing key and the signature in a Salt master's key folder.
//!
//! Files are carried byte for byte: minions compare the public key as text.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use saltgate_core::secrets::master_files::{
    KeyPair, MASTER, MasterKeySettings, SIGNATURE_FILE, SIGNING,
};
use saltgate_core::secrets::saved::{self, Bytes, SavedPair};
use saltgate_core::state::Folder;
use saltgate_proto::text::Escaped;

use super::Observer;

/// All that a master presents to its minions.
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
