//! The check of `keys/<shard>/<folder>/<id>`.

use std::fs::Metadata;
use std::path::Path;

use saltgate_core::state::{Folder, Placeholder, Shard};
use saltgate_core::store::{Action, Change, ChangeError};
use saltgate_proto::id::MinionId;

use super::{Check, Content};

/// What a file at its proper path turns out to be.
enum Health {
    Gone,
    /// The id has a file in this folder too, and that one counts.
    Outranked(Folder),
    Holds(Content),
}

impl Check<'_> {
    pub(super) fn shard(&mut self, path: &Path, entry: &Metadata) -> anyhow::Result<()> {
        let Some(shard) = Shard::all().find(|shard| path.as_os_str() == &*shard.path()) else {
            self.set_aside(path, "not a shard");
            return Ok(());
        };
        self.folder(path, entry, |check, path, entry| {
            match Folder::ALL.into_iter().find(|folder| path.ends_with(folder.name())) {
                Some(folder) => check.folder(path, entry, |check, path, entry| {
                    check.key_file(shard, folder, path, entry)
                }),
                None => check.set_aside(path, "not one of a shard's four folders"),
            }
            Ok(())
        });
        Ok(())
    }

    fn key_file(
        &mut self,
        shard: Shard,
        folder: Folder,
        path: &Path,
        entry: &Metadata,
    ) -> anyhow::Result<()> {
        let id = match MinionId::stored(path.file_name().unwrap_or_default().as_encoded_bytes()) {
            Ok(id) if Shard::of(&id) == shard => id,
            Ok(id) => return self.misplaced(folder, path, &id),
            Err(error) => {
                self.set_aside(path, format!("an impossible name: {error}"));
                return Ok(());
            }
        };
        self.owner(path, entry);
        let mut health = self.health(folder, &id)?;
        // A key that is moved meanwhile can seem damaged, so look again with the shard locked.
        let suspect = matches!(health, Health::Outranked(_) | Health::Holds(Content::Unusable(_)));
        let _lock = suspect.then(|| self.store.disk().lock_shard(shard)).transpose()?;
        if suspect {
            health = self.health(folder, &id)?;
        }
        match health {
            Health::Gone => {}
            Health::Holds(Content::Key) => self.report.keys += 1,
            Health::Holds(Content::Placeholder) => self.report.reserved.push(id),
            Health::Outranked(other) => {
                self.set_aside(path, format!("the id is also {}, which counts", other.name()));
            }
            Health::Holds(Content::Unusable(cause)) if folder == Folder::Denied => {
                self.set_aside(path, cause)
            }
            Health::Holds(Content::Unusable(cause)) => {
                let swapped = (self.quarantine.as_ref())
                    .map(|quarantine| quarantine.swap(path, Placeholder::Repair.text()));
                self.report.reserved.extend(matches!(swapped, Some(Ok(_))).then_some(id));
                self.add_repair(path, &cause, swapped);
            }
        }
        Ok(())
    }

    fn health(&self, folder: Folder, id: &MinionId) -> anyhow::Result<Health> {
        if self.store.disk().stat(&Shard::of(id).file(folder, id))?.is_none() {
            return Ok(Health::Gone);
        }
        if folder != Folder::Denied
            && let Some(current) = self.store.current(id)?.filter(|seen| seen.folder != folder)
        {
            return Ok(Health::Outranked(current.folder));
        }
        Ok(match self.store.read(folder, id) {
            Ok(None) => Health::Gone,
            Ok(Some((_, text))) => Health::Holds(Content::of(&text)),
            Err(error) if error.is_odd_file() => {
                Health::Holds(Content::Unusable("not a regular file of a key's size".into()))
            }
            Err(error) => return Err(error.into()),
        })
    }

    /// Nobody knows how the file got here, so its key is not trusted. But its id is not left open.
    fn misplaced(&mut self, folder: Folder, path: &Path, id: &MinionId) -> anyhow::Result<()> {
        if let (Some(_), Some(state)) = (&self.quarantine, folder.state()) {
            let action = Action::Create(state, Placeholder::Repair.text().to_vec());
            for result in self.store.apply_by(&[Change { id: id.clone(), action }], |_| &self.user)
            {
                match result {
                    Err(ChangeError::Conflict) => {}
                    result => result.map(|_| self.report.reserved.push(id.clone()))?,
                }
            }
        }
        let home = Shard::of(id).folder(folder);
        let what = format!("in the wrong shard, where no lookup finds it; not in {home}");
        self.set_aside(path, what);
        Ok(())
    }
}
