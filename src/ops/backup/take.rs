//! Taking a backup. The file appears whole, or not at all.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use std::sync::Arc;

use crate::ops::masters;
use anyhow::{Context, bail, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use saltgate_core::os::files;
use saltgate_core::rekey::Record;
use saltgate_core::secrets::master_files::MAX_FILE_BYTES;
use saltgate_core::state::{AUDIT, Disk, FORMAT_FILE, Folder, REKEY_RECORD, REVOKED, TOKENS};
use saltgate_core::store::{Store, Surveyed};
use saltgate_core::tokens::{TOKEN_RECORD, TokenName};
use saltgate_postgres::InDatabase;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::Escaped;
use saltgate_stock_master::key_folder;
use serde::Serialize;

use super::archive::{Manifest, Writer};
use super::encryption::Output;
use super::members::{Part, audit_paths};
use super::signing::SigningKey;
use crate::daemon::admin::control;
use crate::deployment::Deployment;
use crate::history::{self, DATABASE};
use crate::host::draft::{self, Draft};
use crate::ops::moving;
use crate::ops::state_files::{RECORDS, paths_in};

/// The backup in its draft, if it has a name there.
const FILE: &str = "backup";

/// What went into a backup.
#[derive(Serialize)]
pub struct Taken {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// By state, reserved ids among them.
    pub keys: BTreeMap<&'static str, usize>,
    pub tokens: usize,
    pub history: bool,
    pub encrypted: bool,
    pub warnings: Vec<String>,
}

/// Writes all state to `target`, which must not exist. With `recipients`, it is encrypted to them.
pub fn take(
    deployment: &Deployment,
    target: &Path,
    recipients: &[String],
) -> anyhow::Result<Taken> {
    let (config, settings) = (&deployment.config, &deployment.config.master_key());
    let state = config.key_location().store_of(Disk::open_state(&config.state_dir())?.into())?;
    let pki = deployment.master()?.map(|_| deployment.open_key_files()).transpose()?;
    let own_finger = key_folder::master_finger(state.disk(), settings)?;
    let finger = match &pki {
        Some(pki) => key_folder::master_finger(pki.disk(), settings)?,
        None => own_finger,
    };
    let context = || format!("cannot write {}", target.display());
    ensure!(target.symlink_metadata().is_err(), "{} exists; name a new file", target.display());
    let draft = Draft::beside(target, draft::BACKUP).with_context(context)?;
    let mut output = Output::new(create(&draft).with_context(context)?, recipients)?;
    // A killed restore may have left a copy of the master's key in the staging folder.
    let _ = state.disk().sweep_staging();

    let mut warnings = Vec::new();
    // A backup is needed most when the disk is failing.
    let key = SigningKey::of_folder(state.disk()).or_else(|error| {
        warnings.push(format!(
            "{error:#}; this backup is signed with a key that is not kept, so write down its \
             fingerprint for `restore --signed-by`"
        ));
        SigningKey::for_one_backup()
    })?;
    let manifest = Manifest::now(pki.is_some(), finger, &key);
    let writer = Writer::start(output.writer(), &manifest)?;
    let (keys, encrypted) = (Folder::ALL.map(|it| (it.name(), 0)).into(), !recipients.is_empty());
    let taken = Taken { manifest, keys, tokens: 0, history: false, encrypted, warnings };
    let mut run = Collector { writer, taken };
    if finger.is_none() {
        run.warn("there is no master key; in front of a stock master, give --salt-config");
    }
    let scratch = draft.path("");
    let files = if let Some(database) = state.database().filter(|_| pki.is_some()) {
        // The result is like the backup of a master on plain files, which has all the keys too.
        masters::catch_up(deployment, None)
            .and_then(|it| it.lag.map_or(Ok(()), |lag| bail!(lag)))
            .unwrap_or_else(|error| {
                run.warn(format!("the latest changes of keys may be missing: {error:#}"));
            });
        run.flush_history(state.disk());
        let copy = Arc::new(Disk::create_state(&scratch.join("state"), None)?);
        masters::copy_records_out(database, &copy, true)?;
        Store::in_files(copy)
    } else if state.is_shared() {
        // One snapshot of the database is copied to files, and those are backed up.
        run.flush_history(state.disk());
        moving::copy_out(&state, settings, &scratch.join("state"))?
    } else {
        state.clone()
    };
    // Ahead of the master key: with either of its keys, this record gives both.
    run.key_change(&state)?;
    run.key_folder(Part::State, state.disk(), &files)?;
    pki.iter().try_for_each(|pki| run.key_folder(Part::Pki, pki.disk(), pki))?;
    // After the keys, so that whatever admitted one of them is in the backup too.
    run.tokens(files.disk())?;
    run.revocations(files.disk())?;
    run.logs(files.disk())?;
    run.history(files.disk(), &scratch)?;

    let taken = run.finish(&key).with_context(context)?;
    let save = || {
        let file = output.finish()?;
        file.sync_all()?;
        publish(&draft, &file, target)?;
        File::open(files::parent(target))?.sync_all()
    };
    save().with_context(context)?;
    Ok(taken)
}

/// Where the file system allows, the file has no name yet, and so goes if this process is killed.
fn create(draft: &Draft) -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let unnamed = rustix::fs::open(draft.path(""), flags, Mode::RUSR | Mode::WUSR);
    let named = |_| File::options().write(true).create_new(true).mode(0o600).open(draft.path(FILE));
    unnamed.map(File::from).or_else(named)
}

/// Gives the file its name, unless that has been taken meanwhile.
fn publish(draft: &Draft, file: &File, target: &Path) -> io::Result<()> {
    if draft.path(FILE).exists() {
        return Ok(tempfile::TempPath::try_from_path(draft.path(FILE))?.persist_noclobber(target)?);
    }
    let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, unnamed, CWD, target, AtFlags::SYMLINK_FOLLOW)?)
}

/// Adds each kind of state to a backup.
struct Collector<'a> {
    writer: Writer<&'a mut dyn Write>,
    taken: Taken,
}

impl Collector<'_> {
    fn finish(self, key: &SigningKey) -> io::Result<Taken> {
        self.writer.finish(key).map(|()| self.taken)
    }

    fn warn(&mut self, warning: impl Into<String>) {
        self.taken.warnings.push(warning.into());
    }

    fn flush_history(&mut self, state: &Disk) {
        if let Err(error) = control::flush_history(state) {
            self.warn(format!("the latest sign-ins may be missing: {error:#}"));
        }
    }

    /// The master's files and the stubs in `disk`, and the keys of `store`.
    fn key_folder(&mut self, part: Part, disk: &Disk, store: &Store) -> anyhow::Result<()> {
        disk.list(".", |name| {
            if part.is_foreign(disk, name) {
                let (folder, name) = (Escaped::path(disk.path()), Escaped(name));
                self.warn(format!("{folder}/{name}: not a file of saltgate's; left out"));
            }
        })?;
        for (name, bytes) in key_folder::master_files(disk)? {
            self.writer.add(part, &name, &bytes)?;
        }
        store.survey(&mut |found| match found {
            Surveyed::Key(folder, id, text) => {
                *self.taken.keys.entry(folder.name()).or_default() += 1;
                self.writer.add(part, &part.layout().shard(id).file(folder, id), text)
            }
            Surveyed::Flaw(flaw) => {
                self.warn(flaw);
                Ok(())
            }
        })?;
        (key_folder::stubs(disk)?.into_iter())
            .try_for_each(|(path, made)| self.writer.add_stream(part, &path, 0, made, io::empty()))
    }

    fn tokens(&mut self, state: &Disk) -> anyhow::Result<()> {
        let mut names = Vec::new();
        state.list(TOKENS, |name| names.extend(TokenName::parse(name)))?;
        for name in names {
            let files = token_files(state, name).unwrap_or_else(|error| {
                self.warn(format!("{error:#}; the token is left out"));
                Vec::new()
            });
            self.taken.tokens += usize::from(!files.is_empty());
            files.iter().try_for_each(|(path, bytes)| self.writer.add(Part::State, path, bytes))?;
        }
        Ok(())
    }

    fn revocations(&mut self, state: &Disk) -> anyhow::Result<()> {
        for path in paths_in(state, REVOKED)?.iter().filter(|it| Part::State.limit(it).is_some()) {
            if let Some(file) = files::optional(state.short_path(path).symlink_metadata())? {
                // Rounded up, or a token from earlier in that second would admit the key.
                let time = file.modified()? + Duration::from_nanos(999_999_999);
                self.writer.add_stream(Part::State, path, 0, time, io::empty())?;
            }
        }
        Ok(())
    }

    fn key_change(&mut self, state: &Store) -> anyhow::Result<()> {
        let Some(record) = Record::latest_in(state)? else { return Ok(()) };
        let text = serde_json::to_vec_pretty(&record)?;
        self.writer.add_stream(
            Part::State,
            REKEY_RECORD,
            text.len() as u64,
            std::time::SystemTime::now(),
            &text[..],
        )
    }

    /// These files only grow or are replaced whole, so an open one can be copied without a lock.
    fn logs(&mut self, state: &Disk) -> anyhow::Result<()> {
        // No file of the audit log is renamed while its folder is locked.
        let lock = |_| state.lock(state.open_folder(AUDIT)?, AUDIT, File::try_lock);
        let lock = state.stat(AUDIT)?.map(lock).transpose()?;
        let mut opened = Vec::new();
        for path in [FORMAT_FILE].into_iter().chain(RECORDS).map(String::from).chain(audit_paths())
        {
            let file = files::optional(state.as_owner(|| state.open_at(&path, OFlags::RDONLY)));
            opened.extend(file.map_err(|cause| state.error(&path, cause))?.map(|it| (path, it)));
        }
        drop(lock);
        opened.iter().try_for_each(|(path, file)| self.add_file(path, file))
    }

    /// No decision rests on the history, so a fault in it is only a warning.
    fn history(&mut self, state: &Disk, scratch: &Path) -> anyhow::Result<()> {
        if state.stat(DATABASE)?.is_none() {
            return Ok(());
        }
        self.flush_history(state);
        let copy = scratch.join("history");
        let check = |copied: bool| copied.then(|| history::check_copy(&copy)).transpose();
        match history::copy_to(state, &copy).and_then(check) {
            Ok(None) => {}
            Ok(Some(())) => {
                self.add_file(DATABASE, &File::open(&copy)?)?;
                self.taken.history = true;
            }
            Err(error) => self.warn(format!("{error:#}; the history is left out")),
        }
        Ok(())
    }

    fn add_file(&mut self, path: &str, file: &File) -> anyhow::Result<()> {
        let facts = file.metadata()?;
        ensure!(facts.is_file(), "{path} in the state folder is not a regular file");
        self.writer.add_stream(Part::State, path, facts.len(), facts.modified()?, file)
    }
}

/// The path and content of each of a token's files, or none if it is revoked.
pub(super) fn token_files(state: &Disk, name: TokenName) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
    let (folder, mut entries, mut files) = (format!("{TOKENS}/{name}"), Vec::new(), Vec::new());
    state.list(&folder, |entry| entries.extend(MinionId::stored(entry)))?;
    let uses = entries.iter().map(|entry| entry.as_str()).filter(|&entry| entry != TOKEN_RECORD);
    // A revocation removes the record first. Read last, it never comes without its uses.
    for path in uses.chain([TOKEN_RECORD]).map(|entry| format!("{folder}/{entry}")) {
        // Its folder may have become a link to one that only root can read.
        let file = state.as_owner(|| Ok(state.read(&path, MAX_FILE_BYTES)))??;
        let Some(file) = file else { return Ok(Vec::new()) };
        files.push((path, file.bytes));
    }
    Ok(files)
}
