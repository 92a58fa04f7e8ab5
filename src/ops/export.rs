//! Writes a key folder that a stock master starts on. It appears whole, or not at all.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::Path;

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::MasterKeySettings;
use saltgate_core::state::{AUTOSIGN_STUBS, Disk, Folder, Layout};
use saltgate_core::store::{Store, Surveyed};
use saltgate_postgres::InDatabase;
use saltgate_proto::crypto::{Fingerprint, Pem};
use saltgate_proto::id::MinionId;
use saltgate_proto::text;
use saltgate_stock_master::key_folder;
use serde::Serialize;

use crate::host::draft::{self, Draft};

#[derive(Serialize)]
pub struct Exported {
    pub master_finger: Fingerprint,
    /// By state, reserved ids among them.
    pub keys: BTreeMap<&'static str, usize>,
    pub master_files: Vec<String>,
    pub warnings: Vec<String>,
}

/// Copies `store` to `target`, which must be missing or empty. An empty one keeps its owner.
pub fn export(
    store: &Store,
    settings: &MasterKeySettings,
    target: &Path,
) -> anyhow::Result<Exported> {
    let master_finger = key_folder::master_finger(store.disk(), settings)?.with_context(|| {
        let folder = store.disk().path().display();
        format!("{folder} holds no master key; in front of a stock master, give --salt-config")
    })?;
    if let Some(database) = store.database() {
        database.check_filled()?;
    }
    let context = || format!("cannot write {}", target.display());
    let found = files::optional(target.symlink_metadata()).with_context(context)?;
    if let Some(found) = &found {
        let is_empty = found.is_dir() && target.read_dir().with_context(context)?.next().is_none();
        ensure!(is_empty, "{} is in the way; name a new or empty folder", target.display());
    }
    let draft = Draft::beside(target, draft::EXPORT).with_context(context)?;
    let folder = draft.path("pki");
    DirBuilder::new().mode(0o700).create(&folder).with_context(context)?;
    if let Some(found) = found {
        chown(&folder, Some(found.uid()), Some(found.gid())).with_context(context)?;
    }
    let keys = Folder::ALL.map(|folder| (folder.name(), 0)).into();
    let mut exported =
        Exported { master_finger, keys, master_files: Vec::new(), warnings: Vec::new() };
    exported.fill(store, &Disk::open_shared(&folder)?)?;
    fs::rename(&folder, target)
        .and_then(|()| File::open(files::parent(target))?.sync_all())
        .with_context(context)?;
    Ok(exported)
}

impl Exported {
    fn fill(&mut self, store: &Store, pki: &Disk) -> anyhow::Result<()> {
        for folder in Folder::ALL.map(Folder::salt_name).into_iter().chain([AUTOSIGN_STUBS]) {
            pki.make_folder(folder)?;
        }
        store.survey(&mut |found| match found {
            Surveyed::Key(folder, id, text) => self.write_key(pki, folder, id, text),
            Surveyed::Flaw(flaw) => {
                self.warnings.push(flaw);
                Ok(())
            }
        })?;
        for (path, made) in key_folder::stubs(store.disk())? {
            pki.open_marker(&path)?.set_modified(made)?;
        }
        for (name, bytes) in key_folder::master_files(store.disk())? {
            pki.create(&name, &bytes)?;
            self.master_files.push(name);
        }
        Ok(pki.sync_all()?)
    }

    fn write_key(
        &mut self,
        pki: &Disk,
        folder: Folder,
        id: &MinionId,
        file: &[u8],
    ) -> anyhow::Result<()> {
        if MinionId::offered(id.as_str().as_bytes()).is_err() {
            self.warnings
                .push(format!("{id}: left out, since Salt would let it in and not list it"));
            return Ok(());
        }
        // Salt compares text, so what an editor may have added has to go.
        let text = text::decode(file);
        let pem = Pem::find(&text);
        if pem.as_ref().is_some_and(|pem| pem.label() != "PUBLIC KEY") {
            self.warnings.push(format!(
                "{id}: its key is in PKCS#1 form, and Salt denies it unless minion.pub is too"
            ));
        }
        let tidy = pem.map(|pem| pem.text());
        let path = Layout::Flat.shard(id).file(folder, id);
        pki.create(&path, tidy.as_ref().map_or(file, String::as_bytes))?;
        *self.keys.entry(folder.name()).or_default() += 1;
        Ok(())
    }
}
