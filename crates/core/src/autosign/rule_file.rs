//! A rule file that is read again whenever it changes.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use saltgate_proto::policy::lines::{self, LineError};
use saltgate_proto::text::{self, Escaped};

use super::RulesDigest;
use super::record::Record;
use crate::os::files::{self, Identity};

/// The largest rule file: about 500,000 host names.
const MAX_RULE_FILE_BYTES: usize = 16 << 20;
/// A file of this size is compiled in about the time of a sign-in's RSA.
const SMALL_FILE_BYTES: usize = 4096;
/// A file that is saved in place is empty for a moment. If it stays empty this long, it is believed.
const SAVING_NANOSECONDS: i64 = 1_000_000_000;

const GONE: &str = "the autoreject file is missing, and there was one before, so no new key is \
    accepted by rule; put it back, make an empty one to reject nobody, or remove the setting \
    autoreject_file";

/// Whose rule files are believed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trust {
    pub group_writable: bool,
    /// The one whose files count besides root's and ours, or `None` if anyone's do.
    pub owner: Option<u32>,
}

/// How much a caller will do about a file that has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// It is serving minions: it reads a small file, and leaves a large one to the watcher.
    Slight,
    Full,
}

pub(super) enum Reading<T> {
    Rules(Arc<T>, RulesDigest),
    /// It has changed, and is not compiled yet.
    NotYet,
    /// Its path, why it cannot be used, and the remedy.
    Fault(Arc<str>),
}

type Version = Result<Identity, ErrorKind>;

pub(super) fn version_of(path: &Path) -> Version {
    rustix::fs::stat(path).map(|stat| Identity::from(&stat)).map_err(|errno| errno.kind())
}

/// Whether an error may go away with no change to the file, as a lack of descriptors does.
pub(super) fn is_passing(error: &io::Error) -> bool {
    error.raw_os_error().is_some() && error.kind() != ErrorKind::PermissionDenied
}

pub(super) struct RuleFile<T> {
    path: PathBuf,
    trust: Trust,
    parse: fn(&str) -> Result<T, LineError>,
    /// There if the file must not go missing.
    record: Option<Arc<Record>>,
    /// The last reading, and the version that it holds for. Never held while a file is read.
    last: Mutex<(Option<Version>, Reading<T>)>,
}

impl<T: Default> RuleFile<T> {
    pub(super) fn new(
        path: PathBuf,
        trust: Trust,
        parse: fn(&str) -> Result<T, LineError>,
    ) -> Self {
        Self { path, trust, parse, record: None, last: Mutex::new((None, Reading::NotYet)) }
    }

    /// Once this file has been seen, its absence is a fault.
    pub(super) fn recorded_in(self, record: Arc<Record>) -> Self {
        Self { record: Some(record), ..self }
    }

    /// A sentence about one of its lines.
    pub(super) fn about(&self, line: usize, text: &str) -> String {
        format!("{}: line {line}: {text}", Escaped::path(&self.path))
    }

    pub(super) fn is_group_writable(&self) -> bool {
        rustix::fs::stat(&self.path).is_ok_and(|stat| stat.st_mode & 0o020 != 0)
    }

    pub(super) fn size(&self) -> i64 {
        version_of(&self.path).map_or(0, |file| file.size)
    }

    /// The rules as they are on disk now. A problem is logged once.
    pub(super) fn read(&self, effort: Effort) -> Reading<T> {
        let version = version_of(&self.path);
        let known = match &*self.last.lock() {
            // It may have come and gone since it was found missing.
            (Some(Err(_)), Reading::Rules(..)) if self.must_exist() => None,
            (Some(known), reading) if *known == version => return reading.clone(),
            (known, _) => known.and_then(Result::ok),
        };
        let limit = if effort == Effort::Full { MAX_RULE_FILE_BYTES } else { SMALL_FILE_BYTES };
        let is_large = |file: Identity| usize::try_from(file.size).is_ok_and(|size| size > limit);
        if let Ok(file) = version {
            self.record.iter().for_each(|record| record.note_seen());
            if (effort == Effort::Slight && is_large(file)) || self.is_being_saved(known, file) {
                return Reading::NotYet;
            }
        }
        let (version, reading) = match self.compile(limit) {
            Ok((read, reading)) => (Some(Ok(read)), reading),
            // Not under `version`: a link that was swapped meanwhile may bring that back.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                (Some(Err(error.kind())), self.missing())
            }
            // The error may be of a file that was half written, or that has grown.
            Err(_) if version_of(&self.path) != version => return Reading::NotYet,
            Err(error) => ((!is_passing(&error)).then_some(version), self.fault(error)),
        };
        self.keep(version, reading)
    }

    /// An empty autoreject file rejects nobody, so one that was just cut to nothing must wait.
    fn is_being_saved(&self, known: Option<Identity>, now: Identity) -> bool {
        self.record.is_some()
            && now.size == 0
            && known.is_some_and(|known| known.inode == now.inode && known.size > 0)
            && (0..SAVING_NANOSECONDS).contains(&Identity::now().saturating_sub(now.changed))
    }

    fn compile(&self, limit: usize) -> io::Result<(Identity, Reading<T>)> {
        let file = files::read(&self.path, limit)?;
        self.record.iter().for_each(|record| record.note_seen());
        let forbidden = if self.trust.group_writable { 0o002 } else { 0o022 };
        file.check_trust(forbidden, self.trust.owner.unwrap_or(file.owner))?;
        let text = text::decode_strictly(&file.bytes).map_err(io::Error::other)?;
        let rules = (self.parse)(&text).map_err(io::Error::other)?;
        Ok((file.identity, Reading::Rules(rules.into(), lines::digest(&text))))
    }

    fn must_exist(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.is_seen())
    }

    fn missing(&self) -> Reading<T> {
        if self.must_exist() {
            return self.fault(GONE);
        }
        Reading::Rules(Arc::default(), lines::digest(""))
    }

    fn fault(&self, cause: impl std::fmt::Display) -> Reading<T> {
        Reading::Fault(format!("{}: {cause}", Escaped::path(&self.path)).into())
    }

    fn keep(&self, version: Option<Version>, reading: Reading<T>) -> Reading<T> {
        let before = std::mem::replace(&mut *self.last.lock(), (version, reading.clone()));
        match (reading.fault(), version) {
            (Some(error), _) if before.1.fault().as_ref() != Some(&error) => {
                tracing::error!(error, "a rule file cannot be used");
            }
            (None, Some(Err(_))) if before.0 != version => {
                let file = Escaped::path(&self.path);
                tracing::warn!(%file, "this rule file is missing, so it matches nothing");
            }
            _ => {}
        }
        reading
    }
}

impl<T> Reading<T> {
    pub(super) fn rules(&self) -> Option<&T> {
        if let Self::Rules(rules, _) = self { Some(rules) } else { None }
    }

    pub(super) fn digest(&self) -> Option<RulesDigest> {
        if let Self::Rules(_, digest) = self { Some(*digest) } else { None }
    }

    pub(super) fn fault(&self) -> Option<String> {
        if let Self::Fault(fault) = self { Some(fault.to_string()) } else { None }
    }
}

impl<T> Clone for Reading<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Rules(rules, digest) => Self::Rules(Arc::clone(rules), *digest),
            Self::NotYet => Self::NotYet,
            Self::Fault(fault) => Self::Fault(Arc::clone(fault)),
        }
    }
}
