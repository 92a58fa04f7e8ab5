//! What a key folder holds besides minion keys, whether it is saltgate's or a stock master's.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use saltgate_core::os::files;
use saltgate_core::secrets::master_files::{
    self, MASTER, MAX_FILE_BYTES, MasterKeySettings, SIGNING,
};
use saltgate_core::secrets::saved::{Bytes, SavedPair};
use saltgate_core::state::{AUTOSIGN_STUBS, Disk, Folder, Layout, UNFINISHED_IMPORT};
use saltgate_proto::crypto::{Fingerprint, PublicKey};
use saltgate_proto::id::MinionId;

use crate::engine::Engine;
use crate::release::Release;
use crate::settings::MasterSettings;

/// A stock master's key folder, if its files are the whole truth.
pub fn plain_pki_dir(master: &MasterSettings) -> anyhow::Result<&Path> {
    ensure!(
        master.plain_key_files,
        "this master does not keep its keys as plain files; use salt-key"
    );
    ensure!(master.cluster.is_none(), "this master is a member of a cluster; use salt-key");
    Ok(&master.pki_dir)
}

/// The same, for a master that is to share a database with others.
pub fn mirrored_pki_dir(master: &MasterSettings) -> anyhow::Result<&Path> {
    ensure!(
        master.cluster.is_none(),
        "store does not work for a member of a cluster, which shares a folder with the others; \
         remove store, or cluster_id"
    );
    ensure!(
        master.plain_key_files,
        "store needs a master that keeps its keys as plain files; remove store, or keys.cache_driver"
    );
    Ok(&master.pki_dir)
}

/// The master's public key, and the one that signs it if minions are shown that.
pub fn public_keys(master: &MasterSettings) -> anyhow::Result<(PublicKey, Option<PublicKey>)> {
    let read = |stem: &str| {
        let path = master.pki_dir.join(format!("{stem}.pub"));
        let key = files::read(&path, MAX_FILE_BYTES).map_err(anyhow::Error::from);
        key.and_then(|file| Ok(PublicKey::from_pem(&file.bytes)?)).with_context(|| {
            format!("cannot use {}; copy it from another master, or start this one", path.display())
        })
    };
    let signing = master.master_sign_pubkey.then(|| read(&master.master_sign_key_name));
    Ok((read("master")?, signing.transpose()?))
}

/// Whether the master may be one of the releases that list keys slowly, and has enough to show it.
pub fn lists_keys_slowly(master: &MasterSettings) -> bool {
    const MANY: usize = 5000;
    let may_be_slow = match Engine::connect(&master.sock_dir) {
        Ok(engine) => engine.hello.release().is_some_and(Release::lists_keys_slowly),
        // From 3008 on, this is a link to a file that has the master's name.
        Err(_) => master.pki_dir.join(MASTER.private).is_symlink(),
    };
    let keys = master.minion_key_dir().join(Folder::Accepted.salt_name()).read_dir();
    may_be_slow && keys.is_ok_and(|mut keys| keys.nth(MANY - 1).is_some())
}

/// Fails if a key folder is a link that leaves `pki_dir`. Salt 3008 reads no key through it.
pub(super) fn ensure_3008_takes_links(pki_dir: &Path) -> anyhow::Result<()> {
    let real = pki_dir.canonicalize()?;
    for folder in Folder::ALL.map(|folder| pki_dir.join(folder.salt_name())) {
        ensure!(
            folder.canonicalize().ok().is_none_or(|target| target.starts_with(&real)),
            "{} is a link to outside pki_dir, which Salt 3008 does not follow",
            folder.display()
        );
    }
    Ok(())
}

/// Checks the master's key pairs, and gives what minions have as `master_finger`.
pub fn master_finger(
    disk: &Disk,
    settings: &MasterKeySettings,
) -> anyhow::Result<Option<Fingerprint>> {
    let folder = disk.path();
    ensure!(
        disk.stat(UNFINISHED_IMPORT)?.is_none(),
        "an import into {} is unfinished; run `saltgate import` again",
        folder.display()
    );
    SavedPair::in_folder(SIGNING, folder, settings)?;
    let Some(pair) = SavedPair::in_folder(MASTER, folder, settings)? else { return Ok(None) };
    ensure!(pair.private.is_some(), "{} is missing", folder.join(MASTER.private).display());
    Ok(Fingerprint::of_file(&pair.public))
}

/// The names of the master's own files. Salt's depend on its release and its settings.
pub fn master_file_names(disk: &Disk) -> anyhow::Result<Vec<String>> {
    let is_wanted = |name: &str| match disk.layout() {
        Layout::Hashed => master_files::FILES.contains(&name),
        Layout::Flat => {
            MinionId::offered(name.as_bytes()).is_ok() && !disk.path().join(name).is_dir()
        }
    };
    let mut names = Vec::new();
    disk.list(".", |name| {
        names.extend(str::from_utf8(name).ok().filter(|name| is_wanted(name)).map(String::from));
    })?;
    names.sort();
    Ok(names)
}

/// Those files, byte for byte, since minions compare the public key as text.
pub fn master_files(disk: &Disk) -> anyhow::Result<Vec<(String, Bytes)>> {
    let read = |name: String| {
        let file = match disk.read(&name, MAX_FILE_BYTES) {
            Ok(Some(file)) => file,
            // A link is followed as the owner, so that root fetches nobody's secrets for them.
            _ => disk
                .as_owner(|| files::read(&disk.short_path(&name), MAX_FILE_BYTES))
                .map_err(|cause| disk.error(&name, cause))?,
        };
        Ok((name, file.bytes.into()))
    };
    master_file_names(disk)?.into_iter().map(read).collect()
}

/// The path of each autosign stub, and the time that it ages from.
pub fn stubs(disk: &Disk) -> anyhow::Result<Vec<(String, SystemTime)>> {
    let (mut ids, mut stubs) = (Vec::new(), Vec::new());
    disk.list(AUTOSIGN_STUBS, |name| ids.extend(MinionId::stored(name)))?;
    for path in ids.iter().map(|id| [AUTOSIGN_STUBS, id.as_str()].join("/")) {
        let stub = files::optional(disk.short_path(&path).symlink_metadata())?;
        if let Some(stub) = stub.filter(|stub| stub.is_file()) {
            stubs.push((path, stub.modified()?));
        }
    }
    Ok(stubs)
}
