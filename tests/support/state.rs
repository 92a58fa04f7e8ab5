//! A scratch folder with a state folder and a settings file in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::both_stores::database_for_this_test;
use super::{Database, Key};

pub struct State(TempDir, Option<Database>);

impl State {
    /// Nothing but an empty settings file.
    pub fn empty() -> Self {
        let state = Self(TempDir::new().unwrap(), database_for_this_test());
        state.configure("");
        state
    }

    /// With these settings, and with the shared master key, which saves making one.
    pub fn new(settings: &str) -> Self {
        let state = Self::empty();
        state.configure(settings);
        state.write("state/master.pem", &Key::master().private_pem);
        state
    }

    /// Like [`State::new`], but where a sync costs nothing, if the system has such a place.
    pub fn in_memory(settings: &str) -> Self {
        let state = Self::with_store(database_for_this_test());
        state.configure(settings);
        state
    }

    /// The same with no settings, and with the keys in this database if there is one.
    pub fn with_store(database: Option<Database>) -> Self {
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new());
        let state = Self(folder.unwrap(), database);
        state.configure("");
        state.write("state/master.pem", &Key::master().private_pem);
        state
    }

    /// A path in the scratch folder.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// The state folder.
    pub fn dir(&self) -> PathBuf {
        self.path("state")
    }

    pub fn config_file(&self) -> PathBuf {
        self.path("saltgate.toml")
    }

    pub fn configure(&self, settings: &str) {
        let store = self.database().map(|database| format!("store = '{}'\n", database.url()));
        self.write("saltgate.toml", store.unwrap_or_default() + settings);
    }

    /// Where the keys are, in a test that is run again on PostgreSQL.
    pub fn database(&self) -> Option<&Database> {
        self.1.as_ref()
    }

    /// Writes a private file in the scratch folder, as an editor does: aside, and then renamed.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let (path, draft) =
            (self.path(name), tempfile::NamedTempFile::new_in(self.0.path()).unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, content).unwrap();
        draft.persist(&path).unwrap();
        path
    }

    pub fn chmod(&self, name: impl AsRef<Path>, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Where the documented layout puts a key. `folder` is a state, or `denied`.
    pub fn key_path(&self, folder: &str, id: &str) -> PathBuf {
        self.dir().join(format!("keys/{:02x}/{folder}/{id}", Sha256::digest(id)[0]))
    }

    /// Writes a key file behind the daemon's back.
    pub fn put_key(&self, folder: &str, id: &str, content: impl AsRef<[u8]>) -> PathBuf {
        match self.database() {
            Some(database) => database.put_key(folder, id, content),
            None => drop(self.write(self.key_path(folder, id), content)),
        }
        self.settle();
        self.key_path(folder, id)
    }

    /// Removes one in the same way.
    pub fn remove_key(&self, folder: &str, id: &str) {
        match self.database() {
            Some(database) => database.remove_key(folder, id),
            None => fs::remove_file(self.key_path(folder, id)).unwrap(),
        }
        self.settle();
    }

    pub fn key_text(&self, folder: &str, id: &str) -> String {
        let in_file = || fs::read_to_string(self.key_path(folder, id)).unwrap();
        self.database().map_or_else(in_file, |database| database.key_text(folder, id))
    }

    /// Every key file, as `folder/id`, sorted.
    pub fn keys(&self) -> Vec<String> {
        if let Some(database) = self.database() {
            return database.keys();
        }
        let entries =
            |path: PathBuf| fs::read_dir(path).into_iter().flatten().map(|e| e.unwrap().path());
        let name = |path: &Path| path.file_name().unwrap().to_string_lossy().into_owned();
        let files = entries(self.dir().join("keys")).flat_map(entries).flat_map(entries);
        let mut keys: Vec<_> =
            files.map(|f| format!("{}/{}", name(f.parent().unwrap()), name(&f))).collect();
        keys.sort();
        keys
    }
}
