//! A file of keys or certificates, which is read again whenever it has changed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::os::files::{self, Identity};

/// A revocation list of 300,000 certificates fits.
const MAX_BYTES: usize = 16 << 20;

type Parsed<T> = Result<Arc<T>, String>;

pub(super) struct WatchedFile<T> {
    setting: &'static str,
    path: PathBuf,
    owner: u32,
    parse: fn(&[u8]) -> anyhow::Result<T>,
    last: Mutex<Option<(Identity, Parsed<T>)>>,
}

impl<T> WatchedFile<T> {
    pub(super) fn new(
        (setting, path): (&'static str, &Path),
        owner: u32,
        parse: fn(&[u8]) -> anyhow::Result<T>,
    ) -> Self {
        Self { setting, path: path.into(), owner, parse, last: None.into() }
    }

    /// An older content is never used, since the change may have been a revocation. It blocks.
    pub(super) fn get(&self) -> Parsed<T> {
        let fault =
            |error: anyhow::Error| format!("{} {}: {error:#}", self.setting, self.path.display());
        let now = rustix::fs::stat(&self.path).map_err(|error| fault(error.into()))?;
        let (now, mut last) = (Identity::from(&now), self.last.lock());
        if let Some((_, parsed)) = last.as_ref().filter(|(known, _)| *known == now) {
            return parsed.clone();
        }
        let file = files::read(&self.path, MAX_BYTES).map_err(|error| fault(error.into()))?;
        // Whoever can change this file chooses who gets in.
        let trusted = file.check_trust(0o022, self.owner).map_err(anyhow::Error::from);
        let parsed = trusted.and_then(|()| (self.parse)(&file.bytes)).map(Arc::new).map_err(fault);
        last.insert((now, parsed)).1.clone()
    }
}
