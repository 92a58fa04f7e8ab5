//! A rule file that is read again whenever it changes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::files::{self, Identity};
use crate::policy::patterns::LineError;
use crate::text;

/// The largest rule file: about 500,000 host names.
const MAX_RULE_FILE_BYTES: usize = 16 << 20;

/// Whose rule files are believed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trust {
    pub group_writable: bool,
    pub state_owner: u32,
}

/// A file's rules, or `None` if it is there but cannot be used.
type Loaded<T> = Option<Arc<T>>;

type Version = Result<Identity, io::ErrorKind>;

/// Running out of descriptors says nothing of a file, so it is tried again.
pub(super) fn is_passing(error: &io::Error) -> bool {
    error.raw_os_error().is_some() && error.kind() != io::ErrorKind::PermissionDenied
}

pub(super) struct RuleFile<T> {
    path: PathBuf,
    trust: Trust,
    parse: fn(&str) -> Result<T, LineError>,
    last: Mutex<Option<(Version, Loaded<T>)>>,
}

impl<T: Default> RuleFile<T> {
    pub(super) fn new(
        path: PathBuf,
        trust: Trust,
        parse: fn(&str) -> Result<T, LineError>,
    ) -> Self {
        Self { path, trust, parse, last: Mutex::new(None) }
    }

    /// The rules as they are on disk now. A missing file has none. A problem is logged once.
    pub(super) fn rules(&self) -> Loaded<T> {
        let stat = rustix::fs::stat(&self.path);
        let version = stat.map(|stat| Identity::from(&stat)).map_err(|errno| errno.kind());
        let mut last = self.last.lock();
        let unchanged = last.as_ref().filter(|(seen, _)| *seen == version);
        if let Some((_, loaded)) = unchanged {
            return loaded.clone();
        }
        let file = self.path.display();
        let loaded = match self.read() {
            Ok(rules) => Some(Arc::new(rules)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                tracing::warn!(%file, "this rule file is missing, so it matches nothing");
                // Not under `version`: a link that was swapped meanwhile may bring that back.
                return last.insert((Err(error.kind()), Some(Arc::default()))).1.clone();
            }
            Err(error) => {
                tracing::error!(%file, %error, "this rule file cannot be used");
                if is_passing(&error) {
                    return None;
                }
                None
            }
        };
        last.insert((version, loaded)).1.clone()
    }

    /// Says what is wrong with the file, if it is there and cannot be used.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let checked = files::optional(self.read());
        checked.map(drop).map_err(|error| anyhow::anyhow!("{}: {error}", self.path.display()))
    }

    fn read(&self) -> io::Result<T> {
        let file = files::read(&self.path, MAX_RULE_FILE_BYTES)?;
        let forbidden = if self.trust.group_writable { 0o002 } else { 0o022 };
        file.check_trust(forbidden, self.trust.state_owner)?;
        (self.parse)(&text::decode(&file.bytes)).map_err(io::Error::other)
    }
}
