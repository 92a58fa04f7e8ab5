//! Hears which key files are touched, by whomever: through inotify, or else by looking.

use std::collections::{BTreeSet, HashMap};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use saltgate_proto::id::MinionId;

use super::Pace;
use crate::os::clock::Time;
use crate::os::files::{self, Identity};
use crate::state::{Disk, Folder, Layout, Shard, StoreError};

/// What has happened since the last look.
#[derive(Default)]
pub(crate) struct FolderChanges {
    /// The ids whose files may have changed.
    pub touched: BTreeSet<MinionId>,
    /// The ids whose accepted file may have changed, and whether the master has rotated since.
    pub accepted: HashMap<MinionId, bool>,
    /// Any file that was in these shards may be gone.
    pub lost: BTreeSet<Shard>,
    /// Whether the master has taken a request for a rotation.
    pub rotated: bool,
    /// At the first look, the latest time at which a key can have been removed.
    pub stopped_changing: Option<Time>,
    /// The folders that could not be looked at.
    pub faults: Vec<(Folder, StoreError)>,
}

pub(crate) struct KeyWatch {
    inotify: Option<OwnedFd>,
    places: Vec<Place>,
    /// The place of each inotify watch.
    watches: HashMap<i32, usize>,
    /// When each file in a folder without a watch is looked at.
    sweeps: Pace,
    has_warned: bool,
}

struct Place {
    shard: Shard,
    folder: Folder,
    path: String,
    /// The folder itself, as it was last seen.
    version: Option<Identity>,
    hearing: Hearing,
}

enum Hearing {
    /// It has not been looked at, or events were lost.
    Lost,
    Missing,
    Watched(i32),
    /// Its files, as they were last seen.
    Swept(HashMap<MinionId, Identity>),
}

impl KeyWatch {
    pub(crate) fn new(keys: &Disk, folders: &[Folder]) -> Self {
        let place = |shard: Shard, folder| Place {
            shard,
            folder,
            path: shard.folder(folder),
            version: None,
            hearing: Hearing::Lost,
        };
        let shards = keys.layout().shards().into_iter();
        let places = shards.flat_map(|shard| folders.iter().map(move |&it| place(shard, it)));
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let mut watch = Self {
            inotify: None,
            places: places.collect(),
            watches: HashMap::new(),
            sweeps: Pace::seconds(2),
            has_warned: false,
        };
        watch.inotify = inotify.inspect_err(|&error| watch.warn(error)).ok();
        watch
    }

    /// `request` is the file that the master behind this node removes as it rotates.
    pub(crate) fn look(&mut self, keys: &Disk, request: Option<&Path>) -> FolderChanges {
        let mut heard = FolderChanges::default();
        self.drain(request, &mut heard);
        let (began, sweeps) = (Instant::now(), self.sweeps.is_due());
        for index in 0..self.places.len() {
            if let Err(error) = self.look_at(index, keys, sweeps, &mut heard) {
                heard.faults.push((self.places[index].folder, error));
            }
        }
        if sweeps {
            self.sweeps.done(began);
        }
        // Each time, since that folder may be replaced whole.
        if let Some((inotify, folder)) = self.inotify.as_ref().zip(request.and_then(Path::parent)) {
            let _ = inotify::add_watch(inotify, folder, WatchFlags::DELETE);
        }
        heard
    }

    fn drain(&mut self, request: Option<&Path>, heard: &mut FolderChanges) {
        let Some(inotify) = &self.inotify else { return };
        let request = request.and_then(Path::file_name).map(|name| name.as_encoded_bytes());
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let name = event.file_name().map(std::ffi::CStr::to_bytes);
            let place = self.watches.get(&event.wd()).map(|&index| &mut self.places[index]);
            match (place, name) {
                _ if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    self.places.iter_mut().for_each(|place| place.hearing = Hearing::Lost);
                }
                (Some(place), _) if event.events().contains(ReadFlags::IGNORED) => {
                    place.hearing = Hearing::Lost;
                }
                (Some(place), Some(name)) => {
                    // Salt's temporary files have dot names, which no minion can have.
                    MinionId::offered(name).into_iter().for_each(|id| heard.touch(place.folder, id))
                }
                (None, Some(_)) if name == request => {
                    heard.rotated = true;
                    heard.accepted.values_mut().for_each(|rotated| *rotated = true);
                }
                _ => {}
            }
        }
    }

    /// Looks at one folder by its path, so a folder that was swapped for another is noticed.
    fn look_at(
        &mut self,
        index: usize,
        keys: &Disk,
        sweeps: bool,
        heard: &mut FolderChanges,
    ) -> Result<(), StoreError> {
        let place = &mut self.places[index];
        let version = keys.stat(&place.path)?;
        let last = std::mem::replace(&mut place.version, version);
        // inotify does not hear what happens to the file behind a link.
        let is_link = |id: &MinionId| keys.is_followed_link(&place.shard.file(place.folder, id));
        let has_new_link = keys.layout() == Layout::Flat
            && matches!(place.hearing, Hearing::Watched(_))
            && heard.touched.iter().any(is_link);
        let is_same = !has_new_link && last.map(|it| it.inode) == version.map(|it| it.inode);
        match &mut place.hearing {
            Hearing::Missing | Hearing::Watched(_) if is_same => return Ok(()),
            Hearing::Swept(_) if is_same && !sweeps && last == version => return Ok(()),
            Hearing::Swept(files) if is_same => {
                let mut before = std::mem::replace(files, sweep(keys, &place.path)?);
                for (id, file) in files.iter() {
                    if before.remove(id) != Some(*file) {
                        heard.touch(place.folder, id.clone());
                    }
                }
                before.into_keys().for_each(|id| heard.touch(place.folder, id));
                return Ok(());
            }
            Hearing::Missing => {}
            _ => _ = heard.lost.insert(place.shard),
        }
        if let Hearing::Watched(old) = std::mem::replace(&mut place.hearing, Hearing::Lost) {
            self.inotify.iter().for_each(|inotify| _ = inotify::remove_watch(inotify, old));
        }
        let path = place.path.clone();
        self.watches.retain(|_, watched| *watched != index);
        self.places[index].hearing = match version.map(|_| self.add_watch(keys, &path)) {
            None => Hearing::Missing,
            Some(Some(watch)) => {
                self.watches.insert(watch, index);
                keys.list_keys(&path, |name| heard.touched.extend(MinionId::offered(name)))?;
                Hearing::Watched(watch)
            }
            Some(None) => {
                let files = sweep(keys, &path)?;
                heard.touched.extend(files.keys().cloned());
                Hearing::Swept(files)
            }
        };
        Ok(())
    }

    fn add_watch(&mut self, keys: &Disk, path: &str) -> Option<i32> {
        let (name, path) = (path, keys.path().join(path));
        // On NFS, inotify does not hear of what another host does.
        files::is_local(&path).ok().filter(|&is_local| is_local)?;
        let changes =
            WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let watch = inotify::add_watch(self.inotify.as_ref()?, &path, changes);
        let watch = watch.inspect_err(|&error| self.warn(error)).ok()?;
        // Looked for only now, so that a link that comes meanwhile is heard of.
        if keys.has_followed_links(name).unwrap_or(true) {
            let _ = inotify::remove_watch(self.inotify.as_ref()?, watch);
            return None;
        }
        Some(watch)
    }

    fn warn(&mut self, error: Errno) {
        let limit = match error {
            Errno::MFILE => "fs.inotify.max_user_instances",
            Errno::NOSPC => "fs.inotify.max_user_watches",
            _ => return,
        };
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "inotify is used up, so saltgate lists the key folders every two seconds; raise \
                 the sysctl {limit}, and restart saltgate"
            );
        }
    }
}

impl FolderChanges {
    fn touch(&mut self, folder: Folder, id: MinionId) {
        if folder == Folder::Accepted {
            self.accepted.insert(id.clone(), false);
        }
        self.touched.insert(id);
    }
}

fn sweep(keys: &Disk, folder: &str) -> Result<HashMap<MinionId, Identity>, StoreError> {
    let (mut ids, mut files) = (Vec::new(), HashMap::new());
    keys.list_keys(folder, |name| ids.extend(MinionId::offered(name)))?;
    for id in ids {
        files.extend(keys.stat_file(&[folder, id.as_str()].join("/"))?.map(|file| (id, file)));
    }
    Ok(files)
}
