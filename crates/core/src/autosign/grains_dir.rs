//! `autosign_grains_dir`: one file of admitted values for each grain.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use saltgate_proto::policy::grains::GrainValues;
use saltgate_proto::policy::lines;
use saltgate_proto::text::Escaped;
use saltgate_proto::wire::value::Map;
use sha2::{Digest, Sha256};

use super::RulesDigest;
use super::leftovers::is_leftover;
use super::rule_file::{Effort, RuleFile, Trust, is_passing, version_of};
use crate::os::files::{self, Identity};

const MAX_GRAIN_FILES: usize = 256;
/// The most names in it, with those that are skipped.
const MAX_NAMES: usize = 1024;
const MAX_TOTAL_BYTES: i64 = 32 << 20;

/// File names come from the folder and never from a minion, so no grain name can be a path.
pub(super) struct GrainsDir {
    path: PathBuf,
    trust: Trust,
    last: Mutex<Arc<Listing>>,
}

#[derive(Default)]
struct Listing {
    /// The folder's version, if this holds for as long as that does.
    version: Option<Result<Identity, io::ErrorKind>>,
    files: BTreeMap<String, Arc<RuleFile<GrainValues>>>,
    leftovers: Vec<String>,
    fault: Option<String>,
}

impl GrainsDir {
    pub(super) fn new(path: PathBuf, trust: Trust) -> Self {
        Self { path, trust, last: Mutex::default() }
    }

    pub(super) fn admits(&self, grains: &Map<'_>, effort: Effort) -> bool {
        self.listing(effort).files.iter().any(|(grain, file)| {
            let is_listed = |value| file.read(effort).rules().is_some_and(|it| it.admits(value));
            grains.get(grain).is_some_and(is_listed)
        })
    }

    /// A grain that has a file, and is offered as a list, a map or a fraction.
    pub(super) fn odd_grain(&self, grains: &Map<'_>, effort: Effort) -> Option<String> {
        let is_odd =
            |name: &&String| grains.get(name).is_some_and(|it| !GrainValues::can_spell(it));
        self.listing(effort).files.keys().find(is_odd).cloned()
    }

    /// Salt also reads leftovers and the files that cannot be used here, and takes a blank line
    /// as a value.
    pub(super) fn salt_might_admit(&self, grains: &Map<'_>, effort: Effort) -> bool {
        let listing = self.listing(effort);
        listing.fault.is_some()
            || listing.leftovers.iter().any(|name| grains.get(name).is_some())
            || listing.files.iter().any(|(grain, file)| {
                grains.get(grain).is_some_and(|value| {
                    value.bytes() == Some(b"") || file.read(effort).rules().is_none()
                })
            })
    }

    /// Reads every file that has changed. It blocks.
    pub(super) fn catch_up(&self) {
        self.listing(Effort::Full).files.values().for_each(|file| drop(file.read(Effort::Full)));
    }

    pub(super) fn faults(&self, effort: Effort) -> Vec<String> {
        let listing = self.listing(effort);
        let of_files = listing.files.values().filter_map(|file| file.read(effort).fault());
        listing.fault.iter().cloned().chain(of_files).collect()
    }

    /// A hash of the grains that have values. Nodes compare it, so its form must never change.
    pub(super) fn digest(&self, effort: Effort) -> Option<RulesDigest> {
        let (listing, mut hash) = (self.listing(effort), Sha256::new());
        for (grain, file) in &listing.files {
            let values = file.read(effort).digest()?;
            if values != lines::digest("") {
                [grain.as_bytes(), b"\0", &values].iter().for_each(|part| hash.update(part));
            }
        }
        listing.fault.is_none().then(|| hash.finalize().into())
    }

    /// A file can grow while its folder stays the same, so a full effort always lists anew.
    fn listing(&self, effort: Effort) -> Arc<Listing> {
        let (version, last) = (version_of(&self.path), Arc::clone(&self.last.lock()));
        if effort == Effort::Slight && last.version == Some(version) {
            return last;
        }
        let listing = Arc::new(match self.list(&last) {
            Ok(listing) => Listing { version: Some(version), ..listing },
            Err(error) => {
                let fault = Some(format!("{}: {error}", Escaped::path(&self.path)));
                if fault != last.fault {
                    tracing::error!(error = fault, "no grain can be checked");
                }
                let version = (!is_passing(&error)).then_some(version);
                Listing { version, fault, ..Listing::default() }
            }
        });
        *self.last.lock() = Arc::clone(&listing);
        listing
    }

    fn list(&self, last: &Listing) -> io::Result<Listing> {
        let mut listing = Listing::default();
        let entries = files::optional(self.path.read_dir())?.into_iter().flatten();
        for (before, entry) in entries.enumerate() {
            let entry = entry?;
            match entry.file_name().into_string() {
                Ok(name) if is_leftover(&name) => listing.leftovers.push(name),
                Ok(grain) if !entry.path().is_dir() => {
                    let new = || RuleFile::new(entry.path(), self.trust, GrainValues::parse).into();
                    let file = last.files.get(&grain).map_or_else(new, Arc::clone);
                    listing.files.insert(grain, file);
                }
                _ => {}
            }
            if listing.files.len() > MAX_GRAIN_FILES || before == MAX_NAMES {
                let fault = "the folder holds more than 256 grains or 1024 names; remove some";
                return Err(io::Error::other(fault));
            }
        }
        let sizes = listing.files.values().map(|file| file.size());
        if sizes.fold(0, i64::saturating_add) > MAX_TOTAL_BYTES {
            return Err(io::Error::other("its files hold more than 32 MiB; remove some values"));
        }
        Ok(listing)
    }
}
