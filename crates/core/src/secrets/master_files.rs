//! The master key and the signing key in the state folder, under Salt's file names.
//!
//! A key that is there but cannot be used stops the daemon. Making a new one would lock the
//! whole fleet out.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use saltgate_proto::crypto::{
    Backend, MasterKey, PrivateKey, PrivateKeyError, PublicKey, pub_key_text,
};
use zeroize::Zeroizing;

pub use super::key_files::MAX_FILE_BYTES;
use super::key_files::{KeyFiles, KeyHome, Vouching};
use super::passphrase::{Passphrase, Protection};
use crate::os::files::{self, Contents};
use crate::state::{Disk, Layout, REPLACED, UNFINISHED_IMPORT};

/// The mode bits that a private key's file must not have.
pub const NOT_PRIVATE: u32 = 0o027;
/// The precomputed `pub_sig`.
pub const SIGNATURE_FILE: &str = "master_pubkey_signature";
/// For commands that leave a signing key or a signature behind.
pub const PUB_SIG_NOTICE: &str = "With a signing key or a signature in its state folder, the daemon \
    sends pub_sig from its next start. Minions then need verify_master_pubkey_sign and a copy of \
    master_sign.pub; if they lack those, set master_sign_pubkey = false.";

/// The files of one key pair, and the ways to give its passphrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyPair {
    pub private: &'static str,
    pub public: &'static str,
    setting: &'static str,
    /// The environment variable that may hold its passphrase.
    pub variable: &'static str,
}

/// The key that signs replies.
pub const MASTER: KeyPair = KeyPair {
    private: "master.pem",
    public: "master.pub",
    setting: "key_pass_file",
    variable: "SALTGATE_KEY_PASS",
};
/// The key that signs the master's public key.
pub const SIGNING: KeyPair = KeyPair {
    private: "master_sign.pem",
    public: "master_sign.pub",
    setting: "signing_key_pass_file",
    variable: "SALTGATE_SIGNING_KEY_PASS",
};

pub const FILES: [&str; 5] =
    [MASTER.private, MASTER.public, SIGNING.private, SIGNING.public, SIGNATURE_FILE];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MasterKeySettings {
    /// The size of a key that has to be made.
    pub bits: usize,
    pub backend: Backend,
    pub passphrase_file: Option<PathBuf>,
    pub signing_passphrase_file: Option<PathBuf>,
    /// Whether to send `pub_sig`. Unset, it is sent if there is a signing key or a signature.
    pub sign_pubkey: Option<bool>,
    /// Send the precomputed signature even if the signing key is there.
    pub use_signature_file: bool,
}

impl MasterKeySettings {
    pub fn passphrase_file_of(&self, pair: KeyPair) -> Option<&Path> {
        if pair == SIGNING { &self.signing_passphrase_file } else { &self.passphrase_file }
            .as_deref()
    }
}

/// Opens the master's keys, and makes them at the first start.
pub fn load(disk: &Disk, settings: &MasterKeySettings) -> anyhow::Result<MasterKey> {
    ensure!(
        disk.stat(UNFINISHED_IMPORT)?.is_none(),
        "an import into {} is unfinished, so some ids may be open to anyone; run `saltgate import` \
         again",
        disk.path().display()
    );
    let (key, public) = MASTER.open_or_make(disk, settings, settings.passphrase_file.as_deref())?;
    let key = key.fit_for_master().with_context(|| shown(disk, MASTER.private))?;
    let pub_key = pub_key_text(&public).context("master.pub is not PEM")?;
    let pub_sig = vouching(disk, settings)?.pub_sig(&pub_key, None)?;
    Ok(MasterKey { key, pub_key, pub_sig })
}

fn vouching(disk: &Disk, settings: &MasterKeySettings) -> anyhow::Result<Vouching> {
    let has_key = disk.stat(SIGNING.private)?.is_some();
    let has_signature = disk.stat(SIGNATURE_FILE)?.is_some();
    if !settings.sign_pubkey.unwrap_or(has_key || has_signature || settings.use_signature_file) {
        return Ok(Vouching::None);
    }
    let passphrase_file = settings.signing_passphrase_file.as_deref();
    if !settings.use_signature_file && (has_key || !has_signature) {
        return Ok(Vouching::ByKey(SIGNING.open_or_make(disk, settings, passphrase_file)?.0));
    }
    let need =
        |name| read(disk, name)?.with_context(|| format!("{} is missing", shown(disk, name)));
    need(SIGNATURE_FILE).context("run `saltgate key --gen-signature`")?;
    let signer = need(SIGNING.public).context("cannot check the precomputed signature")?;
    let signer = PublicKey::from_pem(&signer.bytes).with_context(|| shown(disk, SIGNING.public))?;
    let signing_key = || {
        let (pem, passphrase) =
            (Zeroizing::new(need(SIGNING.private)?.bytes), SIGNING.passphrase(passphrase_file)?);
        SIGNING.open(disk.path(), &pem, passphrase.as_ref(), settings.backend)
    };
    Ok(Vouching::Saved {
        file: disk.path().join(SIGNATURE_FILE),
        signing_key: signing_key().ok().filter(|key| *key.public() == signer),
        signer: signer.ready(settings.backend)?,
    })
}

/// The master key in saltgate's own state folder.
pub struct OwnKeyHome {
    pub disk: Arc<Disk>,
    pub settings: MasterKeySettings,
}

impl KeyHome for OwnKeyHome {
    fn key_files(&self) -> anyhow::Result<KeyFiles> {
        let Self { disk, settings } = self;
        let passphrase = MASTER.passphrase(settings.passphrase_file.as_deref())?;
        let passphrase = passphrase.as_ref().map(Passphrase::for_writing).transpose()?;
        Ok(KeyFiles {
            private: disk.path().join(MASTER.private),
            public: disk.path().join(MASTER.public),
            layout: disk.layout(),
            passphrase: passphrase.map(|bytes| bytes.to_vec().into()),
            vouching: vouching(disk, settings)?,
            backend: settings.backend,
        })
    }
}

impl KeyPair {
    pub fn passphrase(self, file: Option<&Path>) -> anyhow::Result<Option<Passphrase>> {
        Passphrase::read(self.setting, file, self.variable)
    }

    /// Where the passphrase can be given, for messages.
    pub fn passphrase_sources(self) -> String {
        format!("in {} or in the variable {}", self.setting, self.variable)
    }

    /// Opens this pair's private key from the content of its file, which is at `path`.
    pub fn open(
        self,
        path: &Path,
        pem: &[u8],
        passphrase: Option<&Passphrase>,
        backend: Backend,
    ) -> anyhow::Result<PrivateKey> {
        Ok(self.open_as_found(path, pem, passphrase, backend)?.0)
    }

    fn open_as_found(
        self,
        path: &Path,
        pem: &[u8],
        passphrase: Option<&Passphrase>,
        backend: Backend,
    ) -> anyhow::Result<(PrivateKey, Protection)> {
        let opened = match passphrase {
            Some(passphrase) => passphrase.open(pem, backend),
            None => PrivateKey::from_pem(pem, None, backend).map(|key| (key, Protection::AsAsked)),
        };
        opened.map_err(|error| {
            let remedy = match error {
                PrivateKeyError::NeedsPassphrase | PrivateKeyError::WrongPassphrase => {
                    format!("give it {}", self.passphrase_sources())
                }
                _ => "restore it from a backup".into(),
            };
            anyhow!("{}: {error}; {remedy}", path.display())
        })
    }

    /// The private key and the content of the public file. A pair is made if neither is there.
    pub fn open_or_make(
        self,
        disk: &Disk,
        settings: &MasterKeySettings,
        passphrase_file: Option<&Path>,
    ) -> anyhow::Result<(PrivateKey, Vec<u8>)> {
        let passphrase = self.passphrase(passphrase_file)?;
        let passphrase = passphrase.as_ref();
        let (private, public) = (shown(disk, self.private), shown(disk, self.public));
        if disk.stat(self.private)?.is_none() {
            ensure!(
                disk.stat(self.public)?.is_none(),
                "{private} is missing, but {public} is there; restore it, or delete both to make a \
                 new key that no minion knows"
            );
            let bytes = passphrase.map(Passphrase::for_writing).transpose();
            let bytes = bytes.with_context(|| format!("cannot make {private}"))?;
            tracing::info!(file = private, bits = settings.bits, "making a new key");
            let pem = PrivateKey::generate_pem(settings.bits, bytes)?;
            disk.add_file(self.private, &pem)?;
        }
        let file =
            read(disk, self.private)?.with_context(|| format!("{private} is a broken link"))?;
        let trust = file.check_trust(NOT_PRIVATE, disk.owner());
        let pem = Zeroizing::new(file.bytes);
        let (key, protection) =
            self.open_as_found(Path::new(&private), &pem, passphrase, settings.backend)?;
        trust.with_context(|| format!("{private} is not private"))?;
        match (protection, passphrase) {
            (Protection::Ignored | Protection::Mangled, Some(passphrase)) => {
                self.mend(disk, &pem, &key, passphrase, protection);
            }
            (Protection::None, _) => {
                tracing::warn!(
                    file = private,
                    "a passphrase is set, but this key is not encrypted"
                );
            }
            _ => {}
        }

        let Some(file) = read(disk, self.public)? else {
            let text = key.public().to_pem()?.into_bytes();
            disk.add_file(self.public, &text)?;
            return Ok((key, text));
        };
        ensure!(
            PublicKey::from_pem(&file.bytes).as_ref() == Ok(key.public()),
            "{public} is not the public half of {private}; delete it, and it is made again"
        );
        Ok((key, file.bytes))
    }

    /// Encrypts the private file with the passphrase's true bytes. If that fails, it stays in use.
    fn mend(
        self,
        disk: &Disk,
        pem: &[u8],
        key: &PrivateKey,
        passphrase: &Passphrase,
        was: Protection,
    ) {
        let file = shown(disk, self.private);
        let replace = || {
            ensure!(disk.layout() == Layout::Hashed, "it belongs to a Salt master");
            ensure!(!disk.path().join(self.private).is_symlink(), "it is a link");
            let new = passphrase.encrypt_anew(pem, key)?;
            // A mistyped passphrase may mangle to the same text, and would then be the only one.
            let kept = (was == Protection::Mangled).then(|| self.keep(disk, pem)).transpose()?;
            disk.replace_file(self.private, &new)?;
            Ok(kept)
        };
        match replace() {
            Ok(Some(old_file)) => tracing::warn!(
                file,
                old_file,
                "this key is now encrypted with the exact bytes of its passphrase; check that those \
                 are the bytes that you meant, then delete the old file and replace older backups"
            ),
            Ok(None) => tracing::warn!(
                file,
                "this key is now encrypted with the exact bytes of its passphrase; older copies and \
                 backups of it are not, so replace them"
            ),
            Err(error) => tracing::error!(
                file,
                error = format!("{error:#}"),
                "this key is not protected by the exact bytes of its passphrase, and cannot be \
                 replaced; start once with it as a plain file in a writable state folder"
            ),
        }
    }

    /// Keeps a copy of the private file, and says where.
    fn keep(self, disk: &Disk, pem: &[u8]) -> anyhow::Result<String> {
        let folder = format!("{REPLACED}/{}", Disk::name_for_now());
        let path = format!("{folder}/{}", self.private);
        [REPLACED, &folder].into_iter().try_for_each(|it| disk.make_folder(it))?;
        disk.create(&path, pem)?;
        [&path, &folder, REPLACED, "."].into_iter().try_for_each(|it| disk.sync(it))?;
        Ok(shown(disk, &path))
    }
}

/// Reads a top-level file. Follows a link, since secrets are often mounted as one.
pub fn read(disk: &Disk, name: &str) -> anyhow::Result<Option<Contents>> {
    let file = files::optional(files::read(&disk.path().join(name), MAX_FILE_BYTES));
    file.with_context(|| format!("cannot read {}", shown(disk, name)))
}

fn shown(disk: &Disk, name: &str) -> String {
    disk.path().join(name).display().to_string()
}
