//! Where a stock master keeps its own key.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Context;
use saltgate_core::secrets::key_files::{KeyFiles, KeyHome, Vouching, read};
use saltgate_core::secrets::master_files::{MASTER, SIGNATURE_FILE};
use saltgate_core::state::Layout;
use saltgate_proto::crypto::{Backend, PrivateKey, PublicKey, pub_key_text};

use crate::engine::{Engine, Hello};
use crate::rotation;
use crate::settings::{ENGINE_SOCKET, MasterSettings, Passphrase};

pub struct MasterKeyHome {
    settings: MasterSettings,
    backend: Backend,
    /// The id of a master from 3008 on, whose files are named for it. The old names are links.
    named_for: Option<String>,
}

impl MasterKeyHome {
    /// For a command. The master need not be running.
    pub fn find(settings: &MasterSettings, backend: Backend) -> Self {
        let engine = Engine::connect(&settings.sock_dir).ok();
        Self::new(settings, engine.as_ref().map(|engine| &engine.hello), backend)
    }

    pub(crate) fn new(settings: &MasterSettings, hello: Option<&Hello>, backend: Backend) -> Self {
        let named_for = hello.filter(|hello| hello.is_3008()).map(|hello| hello.id.clone());
        Self { settings: settings.clone(), backend, named_for }
    }

    /// The key in the master's public file.
    pub fn installed_key(&self) -> anyhow::Result<Option<PublicKey>> {
        Ok(PublicKey::from_pem(self.installed_text()?.as_bytes()).ok())
    }

    pub(crate) fn installed_text(&self) -> anyhow::Result<String> {
        pub_key_text(&read(&self.paths()[1])?).context("the master's public key is not PEM")
    }

    /// When the master's engine last started, and when its private key was written.
    pub(crate) fn version(&self) -> [(i64, i64); 2] {
        let [private, _] = self.paths();
        let written = |path: PathBuf| path.metadata().map(|it| (it.mtime(), it.mtime_nsec()));
        [self.settings.sock_dir.join(ENGINE_SOCKET), private]
            .map(|it| written(it).unwrap_or_default())
    }

    /// Whether the master has been started since its key was written.
    pub fn has_started_on_it(&self) -> bool {
        let [started, written] = self.version();
        started > written
    }

    fn vouching(&self) -> anyhow::Result<Vouching> {
        let Self { settings, backend, named_for } = self;
        let path = |end| settings.pki_dir.join(format!("{}.{end}", settings.master_sign_key_name));
        let signing_key = || {
            let passphrase = settings.signing_key_pass.as_ref().map(|it| it.0.as_bytes());
            let key = PrivateKey::from_pem(&read(&path("pem"))?, passphrase, *backend);
            key.with_context(|| path("pem").display().to_string())
        };
        match (settings.master_sign_pubkey, settings.master_use_pubkey_signature) {
            (false, _) => return Ok(Vouching::None),
            (true, false) => return signing_key().map(Vouching::ByKey),
            (true, true) => {}
        }
        let file = match (&settings.master_pubkey_signature, named_for) {
            (Some(name), _) => settings.pki_dir.join(name),
            (None, Some(id)) => settings.minion_key_dir().join(format!("{id}_pubkey_signature")),
            (None, None) => settings.pki_dir.join(SIGNATURE_FILE),
        };
        let signer = PublicKey::from_pem(&read(&path("pub"))?)?;
        let signing_key = signing_key().ok().filter(|key| *key.public() == signer);
        Ok(Vouching::Saved { file, signer: signer.ready(*backend)?, signing_key })
    }

    /// The private and the public file.
    fn paths(&self) -> [PathBuf; 2] {
        let stem = self.named_for.as_ref().map(|id| id.strip_suffix("_master").unwrap_or(id));
        let in_pki = |name: String| self.settings.pki_dir.join(name);
        match (&self.settings.cluster, stem) {
            // All members of a cluster present one key.
            (Some(cluster), _) => ["cluster.pem", "cluster.pub"].map(|it| cluster.pki_dir.join(it)),
            (None, Some(stem)) => ["pem", "pub"].map(|end| in_pki(format!("{stem}.{end}"))),
            (None, None) => [MASTER.private, MASTER.public].map(|name| in_pki(name.into())),
        }
    }
}

impl KeyHome for MasterKeyHome {
    fn key_files(&self) -> anyhow::Result<KeyFiles> {
        let (settings, [private, public]) = (&self.settings, self.paths());
        let passphrase = settings.cluster.as_ref().map_or(&settings.key_pass, |it| &it.key_pass);
        let bytes = |passphrase: &Passphrase| passphrase.0.as_bytes().to_vec().into();
        Ok(KeyFiles {
            private,
            public,
            layout: Layout::Flat,
            passphrase: passphrase.as_ref().map(bytes),
            vouching: self.vouching()?,
            backend: self.backend,
        })
    }

    /// A master that is not running makes a new publish key when it starts.
    fn rotate(&self) -> anyhow::Result<()> {
        let Ok(engine) = Engine::connect(&self.settings.sock_dir) else { return Ok(()) };
        rotation::request(&self.settings.cachedir, &engine.hello.id)?;
        // Otherwise the master acts in its next round of maintenance.
        let _ = engine.hurry();
        Ok(())
    }
}
