//! Many changes for the price of two syncs: one for the key texts, one for their names.

use std::collections::BTreeSet;

use saltgate_proto::crypto::PublicKey;

use super::FileStore;
use super::change::Made;
use super::recording::{Notice, Recording};
use crate::audit::{Actor, By};
use crate::os::clock;
use crate::os::thread::OnPanic;
use crate::state::{Folder, Layout, StoreError};
use crate::store::{Action, Applied, Backend, Change, ChangeError, KeyVersion, Store};

/// Past this many paths, one sync of the file system is cheaper than one for each. Below it,
/// a change does not have to wait for what other programs have written.
const MOST_SINGLE_SYNCS: usize = 48;

impl FileStore {
    pub(super) fn apply_group<'a>(
        &self,
        store: &Store,
        changes: &[Change],
        actor: &dyn Fn(usize) -> &'a Actor,
    ) -> Vec<Applied> {
        let names: Vec<_> =
            changes.iter().map(|_| [(); 2].map(|()| self.disk.staging_name())).collect();
        // After a panic the staged files must go, or each retry would leave more behind.
        let _sweeper = OnPanic(|| names.iter().flatten().for_each(|it| drop(self.disk.remove(it))));
        let staged = self.stage(changes, &names);
        let owes = changes.iter().enumerate().map(|(place, it)| it.owes_rotation(actor(place)));
        let owes = Vec::from_iter(owes);
        let notice = Notice::begin(store, changes, &owes);
        self.note_revoked(store, changes);
        let mut recording = Recording::new(store);
        let made: Vec<_> = (changes.iter().zip(&names).zip(staged).enumerate())
            .map(|(place, ((change, [text, spare]), staged))| {
                staged?;
                self.make(change, text, spare, || {
                    refuse_revoked_join(store, change, actor(place))?;
                    Ok(recording.write(place, change, actor(place))?)
                })
            })
            .collect();

        let done =
            || changes.iter().zip(&made).filter_map(|(c, made)| Some((c, made.as_ref().ok()?)));
        let synced = recording.sync().and(self.sync_each(&self.touched_folders(done())));
        let mut stands: Vec<_> = made.iter().map(Result::is_ok).collect();
        for (place, made) in made.iter().enumerate().rev().filter(|_| synced.is_err()) {
            let (change, Ok(made)) = (&changes[place], made) else { continue };
            match self.take_back(change, made) {
                Ok(taken_back) => stands[place] = !taken_back,
                Err(error) => {
                    tracing::error!(id = %change.id, %error, "cannot take back an unsynced change");
                }
            }
        }
        recording.correct(&stands);
        for ((change, [text, spare]), made) in changes.iter().zip(&names).zip(&made) {
            // Either may be gone already, and the next start sweeps up what cannot go now.
            if made.is_err() && change.action.text().is_some() {
                let _ = self.disk.remove(text);
            }
            if matches!(change.action, Action::Replace(..)) {
                let _ = self.disk.remove(spare);
            }
        }
        if let Some(notice) = notice {
            let (mut lost, mut is_owed) = (Vec::new(), false);
            for (place, change) in changes.iter().enumerate().filter(|(_, it)| it.action.revokes())
            {
                let is_lost = match &made[place] {
                    Err(ChangeError::Conflict) => false,
                    _ => stands[place] || !self.still_has_source(change),
                };
                lost.extend(is_lost.then_some(&change.id));
                // A change that was taken back has shown another key for a moment.
                is_owed |= owes[place] && (is_lost || made[place].is_ok());
            }
            notice.end(&lost, is_owed);
        }
        let confirm = |made: Made| Ok(synced.clone().map(|()| made.result)?);
        made.into_iter().map(|made| made.and_then(confirm)).collect()
    }

    /// Whether the accepted file is still the one that a failed change was to take away.
    fn still_has_source(&self, Change { id, action }: &Change) -> bool {
        // A link or a rename changes the file's times, but not its inode.
        let inode = |version: Option<KeyVersion>| version.map(|it| it.identity.inode);
        self.seen(Folder::Accepted, id).is_ok_and(|now| inode(now) == inode(action.source()))
    }

    /// Puts on record the accepted keys that are about to go, so that no older token admits them.
    fn note_revoked(&self, store: &Store, changes: &[Change]) {
        let mut revoking = changes.iter().filter(|change| change.action.revokes()).peekable();
        let Some(audit) = store.audit().filter(|_| revoking.peek().is_some()) else { return };
        let revoked = revoking.filter_map(|change| {
            let (seen, text) = self.read(Folder::Accepted, &change.id).ok()??;
            let key =
                PublicKey::from_pem(&text).ok().filter(|_| change.action.source() == Some(seen));
            Some((key?.mark(), clock::now()))
        });
        // On a full disk, the revoker does this once there is room.
        let _ = audit.disk().note_revoked(revoked);
    }

    /// Writes and syncs each key text, so that no name ever points at a torn file.
    fn stage(&self, changes: &[Change], names: &[[String; 2]]) -> Vec<Result<(), StoreError>> {
        // A master's folder may have been swapped for one without it. A failure shows below.
        if self.disk.layout() == Layout::Flat {
            let _ = self.disk.make_staging();
        }
        let written: Vec<_> = (changes.iter().zip(names))
            .map(|(change, [name, _])| {
                change.action.text().map(|text| self.disk.create(name, text).map(|()| name))
            })
            .collect();
        let synced = self.sync_each(&written.iter().flatten().flatten().collect::<Vec<_>>());
        let confirm = |written: Result<_, _>| written.and(synced.clone());
        written.into_iter().map(|written| written.map_or(Ok(()), confirm)).collect()
    }

    fn sync_each(&self, paths: &[impl AsRef<str>]) -> Result<(), StoreError> {
        if paths.len() > MOST_SINGLE_SYNCS {
            return self.disk.sync_all();
        }
        paths.iter().try_for_each(|path| self.disk.sync(path.as_ref()))
    }

    /// The folders to sync. Those that gained a name come first, with their parents, which may be
    /// new: a power cut half-way then cannot lose a key that was being moved.
    fn touched_folders<'a>(
        &self,
        done: impl Iterator<Item = (&'a Change, &'a Made)>,
    ) -> Vec<String> {
        let (mut gained, mut lost) = (BTreeSet::new(), BTreeSet::new());
        for (change, made) in done {
            let shard = self.shard(&change.id);
            if let Some(result) = made.result {
                gained.extend([
                    self.disk.layout().root().to_owned(),
                    shard.path(),
                    shard.folder(result.folder),
                ]);
            }
            // Salt's own tools never sync what they write.
            if let (Layout::Flat, Action::Confirm(seen)) = (self.disk.layout(), &change.action) {
                gained.insert(shard.file(seen.folder, &change.id));
            }
            lost.extend(change.action.source().map(|source| shard.folder(source.folder)));
            // A process may have removed a rejection and died before its sync. After a power
            // cut that file would be back, and would outrank the accepted key.
            if made.result.is_some_and(|result| result.folder == Folder::Accepted) {
                let rejected = shard.folder(Folder::Rejected);
                if !matches!(self.disk.stat(&rejected), Ok(None)) {
                    lost.insert(rejected);
                }
            }
        }
        gained.iter().chain(lost.difference(&gained)).cloned().collect()
    }
}

/// Since a join was judged, another sign-in may have stored its key, and an operator deleted it.
/// The id has no file then, just as the join expects.
fn refuse_revoked_join(store: &Store, change: &Change, actor: &Actor) -> Result<(), ChangeError> {
    let (By::Join, Action::Create(_, text), Some(audit)) =
        (actor.by, &change.action, store.audit())
    else {
        return Ok(());
    };
    let key = PublicKey::from_pem(text).or(Err(ChangeError::Conflict))?;
    audit.disk().revoked_at(key.mark())?.map_or(Ok(()), |_| Err(ChangeError::Conflict))
}
