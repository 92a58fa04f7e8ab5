//! The files of a master's own key, in saltgate's state folder or in a stock master's key folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use saltgate_proto::crypto::{
    Backend, MasterKey, PrivateKey, PubSig, PublicKey, ReadyKey, pub_key_text,
};
use zeroize::Zeroizing;

use crate::os::files;
use crate::state::{Disk, Layout};

pub const MAX_FILE_BYTES: usize = 64 * 1024;

type Secret = Zeroizing<Vec<u8>>;

/// Where a master's key is kept.
pub trait KeyHome: Send + Sync {
    /// It reads the passphrases, and any signing key.
    fn key_files(&self) -> anyhow::Result<KeyFiles>;

    /// Asks for a new publish key, unless the node makes one by itself when a key is retired.
    fn rotate(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

pub struct KeyFiles {
    pub private: PathBuf,
    pub public: PathBuf,
    /// Of the folder that they are in.
    pub layout: Layout,
    pub passphrase: Option<Secret>,
    pub vouching: Vouching,
    pub backend: Backend,
}

/// Where `pub_sig` comes from: a second key's signature of the master's public key.
pub enum Vouching {
    None,
    ByKey(PrivateKey),
    /// It was made beforehand, so the signing key may be on another host.
    Saved {
        file: PathBuf,
        signer: ReadyKey,
        signing_key: Option<PrivateKey>,
    },
}

impl Vouching {
    /// A `saved` signature takes the place of the file's.
    pub fn pub_sig(&self, pub_key: &str, saved: Option<&[u8]>) -> anyhow::Result<Option<PubSig>> {
        let (file, signer) = match self {
            Self::None => return Ok(None),
            Self::ByKey(key) => return Ok(Some(PubSig::sign(key, pub_key)?)),
            Self::Saved { file, signer, .. } => (file, signer),
        };
        let signature = saved.map_or_else(|| read(file), |saved| Ok(saved.to_vec().into()))?;
        PubSig::precomputed(&signature, signer, pub_key).map(Some).with_context(|| {
            format!(
                "{} does not match the master public key as it is sent (master.pub without its \
                 final newline), so minions would refuse it; make it again with `saltgate key \
                 --gen-signature`",
                file.display()
            )
        })
    }
}

impl KeyFiles {
    /// No file is made or changed.
    pub fn load(&self) -> anyhow::Result<MasterKey> {
        let (private, public) = (self.private.display(), self.public.display());
        let key = self.private_key()?.0.fit_for_master().with_context(|| private.to_string())?;
        let file = read(&self.public)?;
        ensure!(
            PublicKey::from_pem(&file).as_ref() == Ok(key.public()),
            "{public} is not the public half of {private}"
        );
        let pub_key = pub_key_text(&file).context("the public key is not PEM")?;
        Ok(MasterKey { key, pub_sig: self.vouching.pub_sig(&pub_key, None)?, pub_key })
    }

    /// Also gives it as PEM with no passphrase.
    pub fn private_key(&self) -> anyhow::Result<(PrivateKey, Secret)> {
        let opened = Self::plain(&read(&self.private)?, self.passphrase.as_deref(), self.backend);
        opened.with_context(|| self.private.display().to_string())
    }

    /// The same for the content of any file.
    pub fn plain(
        file: &[u8],
        passphrase: Option<&Vec<u8>>,
        backend: Backend,
    ) -> anyhow::Result<(PrivateKey, Secret)> {
        let passphrase = passphrase.map(Vec::as_slice);
        let key = PrivateKey::from_pem(file, passphrase, backend)?;
        Ok((key, PrivateKey::encrypt_pem(file, passphrase, None)?))
    }

    /// Where signatures are made beforehand: that of the `current` key, and one for `pub_key`.
    pub(crate) fn saved_signatures(
        &self,
        current: &MasterKey,
        pub_key: &str,
        given: Option<&[u8]>,
    ) -> anyhow::Result<Option<(String, String)>> {
        let (Vouching::Saved { signer, signing_key, .. }, Some(old)) =
            (&self.vouching, &current.pub_sig)
        else {
            ensure!(
                given.is_none(),
                "this master sends no saved signature, so leave out --signature"
            );
            return Ok(None);
        };
        let new = match (given, signing_key) {
            (Some(given), _) => PubSig::precomputed(given, signer, pub_key)
                .context("--signature is not the signing key's signature of the new public key")?,
            (None, Some(key)) => PubSig::sign(key, pub_key)?,
            (None, None) => bail!(
                "the master sends a saved signature, and its signing key is not here; make a key \
                 and its signature where the signing key is, and give them with --key and --signature"
            ),
        };
        let text = |pub_sig: &PubSig| pub_sig.text(old.scheme()).trim_end().to_owned();
        Ok(Some((text(old), text(&new))))
    }

    /// `pem` has no passphrase.
    pub(crate) fn write_private(&self, pem: &[u8]) -> anyhow::Result<()> {
        let passphrase = self.passphrase.as_ref().map(|it| &it[..]);
        self.replace(&self.private, &PrivateKey::encrypt_pem(pem, None, passphrase)?)
    }

    /// Files that hold these already are left alone.
    pub(crate) fn write_public(
        &self,
        pub_key: &str,
        signature: Option<&str>,
    ) -> anyhow::Result<()> {
        if read(&self.public).ok().and_then(|it| pub_key_text(&it)).as_deref() != Some(pub_key) {
            self.replace(&self.public, format!("{pub_key}\n").as_bytes())?;
        }
        match (&self.vouching, signature) {
            (Vouching::Saved { file, .. }, Some(signature))
                if self.vouching.pub_sig(pub_key, None).is_err() =>
            {
                self.replace(file, format!("{signature}\n").as_bytes())
            }
            _ => Ok(()),
        }
    }

    /// Removes the copies of keys that a killed step has left in a staging folder.
    pub(crate) fn remove_drafts(&self, state: &Disk) {
        let own = self.folder_of(&self.private).ok().map(|(folder, _)| folder);
        for folder in own.iter().chain([state]) {
            let is_secret =
                |text: &str| text.contains("PRIVATE KEY") || text.contains("\"sealed\"");
            for path in folder.staged().unwrap_or_default() {
                let file = folder.read(&path, 2 * MAX_FILE_BYTES).ok().flatten();
                if file.is_some_and(|it| {
                    str::from_utf8(&Zeroizing::new(it.bytes)).is_ok_and(is_secret)
                }) {
                    let _ = folder.remove(&path);
                }
            }
        }
    }

    /// Goes behind a link, since the file there holds the key that is to go.
    fn folder_of(&self, path: &Path) -> anyhow::Result<(Disk, String)> {
        let (path, layout) = match path.is_symlink() {
            true => (path.canonicalize()?, Layout::Flat),
            false => (path.to_owned(), self.layout),
        };
        let name = path.file_name().and_then(|name| name.to_str()).context("it has no name")?;
        Ok((Disk::open_as_it_is(files::parent(&path), layout)?, name.into()))
    }

    fn replace(&self, path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
        let write = || {
            let (folder, name) = self.folder_of(path)?;
            folder.make_staging()?;
            anyhow::Ok(folder.replace_file(&name, bytes)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Follows a link, since secrets are often mounted as one.
pub fn read(path: &Path) -> anyhow::Result<Secret> {
    let file = files::read(path, MAX_FILE_BYTES).with_context(|| path.display().to_string())?;
    Ok(file.bytes.into())
}
