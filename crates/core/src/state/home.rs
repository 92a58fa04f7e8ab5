//! Where a state folder's keys are: in its own files, in a database, or in Salt's folders.
//!
//! A mix-up would serve revoked keys, leave every id free to claim, or revoke nothing. So a folder
//! whose keys are elsewhere says where, and is never taken for an empty store.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use saltgate_proto::text::{self, Escaped};

use super::{Disk, Layout, StoreError, UNFINISHED_MERGE};
use crate::os::files;

/// In the state folder of a node, names the database.
pub const JOINED: &str = "database";
const FORMAT: &str = "saltgate database 1";
/// In the state folder in front of a master, names the folder of that master's settings.
pub const MASTER_RECORD: &str = "salt-config";
const MASTER_FORMAT: &str = "saltgate salt-config 1";

/// In the state folder in front of a master that shares a database, names that master.
pub const MEMBER: &str = "master-name";
const MEMBER_FORMAT: &str = "saltgate master-name 1";

/// The text of [`MASTER_RECORD`] for the master whose settings are in `etc`.
pub fn master_record(etc: &Path) -> anyhow::Result<String> {
    let etc = PathBuf::from_iter(std::path::absolute(etc)?.components());
    let name = etc.to_str().filter(|name| name.trim() == *name && !name.contains('\n'));
    let name = name.with_context(|| format!("{} is not one line of text", Escaped::path(&etc)))?;
    Ok(format!("{MASTER_FORMAT}\n{name}\n"))
}

/// The settings folder of the master that `state_dir` is in front of, if it has recorded one.
pub fn recorded_master(state_dir: &Path) -> anyhow::Result<Option<PathBuf>> {
    let path = state_dir.join(MASTER_RECORD);
    let file = files::optional(files::read(&path, 64 * 1024));
    let file =
        file.with_context(|| format!("cannot use the state folder {}", state_dir.display()))?;
    let Some(file) = file else { return Ok(None) };
    let text = text::decode_strictly(&file.bytes).with_context(|| path.display().to_string())?;
    let lines = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    match Vec::from_iter(lines)[..] {
        [MASTER_FORMAT, etc] if etc.starts_with('/') => Ok(Some(etc.into())),
        _ => bail!(
            "{} is damaged, or from a newer saltgate; run `saltgate salt-setup` again",
            path.display()
        ),
    }
}

pub struct Joined {
    /// The random name that the database got with its schema.
    pub identity: String,
    /// Where the database was then, without the password.
    pub url: String,
}

/// One of the masters that share a database.
#[derive(Clone)]
pub struct Member {
    /// Random. It tells the master from an earlier one of the same name.
    pub uid: String,
    pub name: String,
}

impl Disk {
    pub fn member(&self) -> anyhow::Result<Option<Member>> {
        let Some(file) = self.read(MEMBER, 64 * 1024)? else { return Ok(None) };
        match Vec::from_iter(text::decode(&file.bytes).trim().lines().map(str::trim))[..] {
            [MEMBER_FORMAT, uid, name] => Ok(Some(Member { uid: uid.into(), name: name.into() })),
            _ => {
                bail!("{} is damaged, or from a newer saltgate", self.path().join(MEMBER).display())
            }
        }
    }

    /// Fails unless this folder's master has moved into a database.
    pub fn membership(&self) -> anyhow::Result<(Joined, Member)> {
        let found = self.joined()?.zip(self.member()?);
        let is_unfinished = self.stat(UNFINISHED_MERGE)?.is_some();
        found.filter(|_| !is_unfinished).with_context(|| {
            format!(
                "the master of the state folder {} has not moved into the database, or its move is \
                 unfinished; run `saltgate store move-in`",
                self.path().display()
            )
        })
    }

    pub fn mark_member(&self, Member { uid, name }: &Member) -> Result<(), StoreError> {
        self.replace_file(MEMBER, format!("{MEMBER_FORMAT}\n{uid}\n{name}\n").as_bytes())
    }

    pub fn joined(&self) -> anyhow::Result<Option<Joined>> {
        let Some(file) = self.read(JOINED, 64 * 1024)? else { return Ok(None) };
        match Vec::from_iter(text::decode(&file.bytes).trim().lines().map(str::trim))[..] {
            [FORMAT, identity, url] => {
                Ok(Some(Joined { identity: identity.into(), url: url.into() }))
            }
            _ => {
                bail!("{} is damaged, or from a newer saltgate", self.path().join(JOINED).display())
            }
        }
    }

    /// Notes, durably, that this folder's keys are in a database from now on.
    pub fn mark_joined(&self, Joined { identity, url }: &Joined) -> anyhow::Result<()> {
        let text = format!("{FORMAT}\n{identity}\n{url}\n");
        self.replace_file(JOINED, text.as_bytes()).context("cannot join the database")
    }

    /// Notes, durably, that this folder is in front of the master whose settings are in `etc`.
    pub fn record_master(&self, etc: &Path) -> anyhow::Result<()> {
        let (text, old) = (master_record(etc)?, self.read(MASTER_RECORD, 64 * 1024));
        if !matches!(old, Ok(Some(old)) if old.bytes == text.as_bytes()) {
            self.replace_file(MASTER_RECORD, text.as_bytes())?;
        }
        Ok(())
    }

    /// Fails if this folder's keys belong to a master behind it.
    pub fn ensure_no_master(&self) -> anyhow::Result<()> {
        let Some(etc) = recorded_master(self.path())? else { return Ok(()) };
        bail!(
            "the state folder {} is in front of the master in {}, and has no keys of its own; use \
             another folder, or first run `saltgate salt-setup --undo`",
            self.path().display(),
            etc.display()
        )
    }

    /// For a writer that holds a lock: fails if the files have been moved in since it opened them.
    pub fn check_still_home(&self) -> Result<(), StoreError> {
        if self.layout() == Layout::Hashed && self.stat(JOINED)?.is_some() {
            let cause = io::Error::other("the keys have moved to this database");
            return Err(self.error(JOINED, cause));
        }
        Ok(())
    }

    /// Fails if this folder's keys are in a database.
    pub fn ensure_not_joined(&self) -> anyhow::Result<()> {
        let Some(Joined { url, .. }) = self.joined()? else { return Ok(()) };
        bail!(
            "the keys of the state folder {} are in {}; name that with --store or in the settings \
             file, or bring them back with `saltgate store move-out`",
            self.path().display(),
            Escaped(url.as_bytes())
        )
    }
}
