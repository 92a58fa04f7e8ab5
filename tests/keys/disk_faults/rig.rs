//! A disk that fails on cue and keeps a model of power cuts, and the changes to try on it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::{Disk, DiskHook, Folder, Shard, Step};
use saltgate_core::store::{Action, Change, Store};
use saltgate_proto::id::MinionId;
use saltgate_proto::policy::KeyState::{self, Accepted, Pending, Rejected};

use super::model::{Model, Remains};
use crate::support::{Key, Minion, Reply, State};

/// Enough changes in one group for the store to sync the whole file system instead of each path.
pub const LARGE_GROUP: usize = 60;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Once(Errno),
    /// Every later step fails too, as on a dead disk or in a killed process.
    Lasting(Errno),
    /// The step is reported as done, and is not.
    Skipped,
}

pub struct Recorder {
    is_listing: bool,
    pub model: Model,
    /// The steps since [`TestDisk::arm`], without reads and removals.
    pub steps: Vec<String>,
    fault: Option<(usize, Fault)>,
    /// Key files that have been answered as accepted, each with the file that would outrank it.
    promised: BTreeMap<String, String>,
    /// Whatever a power cut could have broken.
    pub hazards: Vec<String>,
}

#[derive(Clone)]
pub struct TestDisk(pub Arc<Mutex<Recorder>>);

impl Recorder {
    fn take(&mut self, step: Step<'_>) -> io::Result<()> {
        // The audit log's faults have tests of their own.
        let is_audit = matches!(step, Step::Append(_) | Step::SyncAppended(_));
        // So have those of the list of revoked keys, which ends by syncing the folder above it.
        let was_listing =
            std::mem::replace(&mut self.is_listing, format!("{step:?}").contains("\"revoked"));
        let is_list = self.is_listing || (was_listing && matches!(step, Step::Sync(".")));
        let counts = !is_audit && !is_list && !matches!(step, Step::Read(_) | Step::Remove(_));
        if counts {
            let name =
                if let Step::Create(path, _) = step { Step::Create(path, &[]) } else { step };
            self.steps.push(format!("{name:?}"));
        }
        match self.fault {
            Some((at, Fault::Lasting(errno))) if self.steps.len() > at => return Err(errno.into()),
            Some((at, fault)) if counts && self.steps.len() == at + 1 => {
                return if let Fault::Once(errno) = fault { Err(errno.into()) } else { Ok(()) };
            }
            _ => self.model.take(step),
        }
        self.look_for_hazards();
        Ok(())
    }

    /// Notes that `id` is told that it is accepted. From now on no power cut may undo that.
    pub fn promise(&mut self, id: &MinionId) {
        let file = |folder| Shard::of(id).file(folder, id);
        self.promised.insert(file(Folder::Accepted), file(Folder::Rejected));
        self.look_for_hazards();
    }

    fn look_for_hazards(&mut self) {
        let (model, hazards) = (&self.model, &mut self.hazards);
        hazards.extend(model.tearable().map(|path| format!("{path} could be torn")));
        if model.may_outlive("format", "keys") {
            hazards.push("the folder could be marked as set up without its keys folder".into());
        }
        for (accepted, rejected) in &self.promised {
            if !model.is_durable(accepted) {
                hazards.push(format!("{accepted} could be lost"));
            }
            if model.remains(rejected) != [Remains::Nothing].into() {
                hazards.push(format!("{rejected} could come back"));
            }
        }
    }
}

impl TestDisk {
    pub fn new() -> Self {
        let (steps, promised, hazards) = Default::default();
        let recorder = Recorder {
            model: Model::new(),
            steps,
            fault: None,
            promised,
            hazards,
            is_listing: false,
        };
        Self(Arc::new(Mutex::new(recorder)))
    }

    pub fn watcher(&self) -> DiskHook {
        let disk = self.clone();
        Arc::new(move |step| disk.0.lock().take(step))
    }

    /// For a server on this disk. An accept counts as sent as soon as work on it begins.
    pub fn hooks(&self) -> TestHooks {
        let disk = self.clone();
        let work = move |id: Option<&MinionId>| _ = id.map(|id| disk.0.lock().promise(id));
        TestHooks { disk: Some(self.watcher()), work: Some(Arc::new(work)), ..TestHooks::default() }
    }

    /// The store as another process on this disk sees it.
    pub fn store(&self, state: &State) -> Store {
        Store::in_files(Disk::create_state(&state.dir(), Some(self.watcher())).unwrap())
    }

    /// Counts steps from zero again, with `fault` at one of them. Gives the steps until now.
    pub fn arm(&self, fault: Option<(usize, Fault)>) -> Vec<String> {
        let mut recorder = self.0.lock();
        recorder.fault = fault;
        std::mem::take(&mut recorder.steps)
    }

    #[track_caller]
    pub fn assert_no_hazard(&self, context: &str) {
        assert_eq!(self.0.lock().hazards.first(), None, "{context}");
    }
}

/// A kind of change. The minion offers key 0.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub settings: &'static str,
    /// The id's state and the number of its key.
    pub before: Option<(KeyState, usize)>,
    /// Where the offered key ends up.
    pub after: Folder,
}

const AUTO_ACCEPT: &str = "auto_accept = true";
const AUTO_REJECT: &str = "autoreject_file = 'everyone'";
const OPEN: &str = "open_mode = true";

impl Kind {
    pub const FIRST_CONTACT: Self = Self::new(AUTO_ACCEPT, None, Folder::Accepted);
    pub const ALL: [Self; 10] = [
        Self::FIRST_CONTACT,
        Self::new("", None, Folder::Pending),
        Self::new(AUTO_REJECT, None, Folder::Rejected),
        Self::new(AUTO_ACCEPT, Some((Pending, 0)), Folder::Accepted),
        Self::new(AUTO_REJECT, Some((Pending, 0)), Folder::Rejected),
        Self::new(OPEN, Some((Rejected, 0)), Folder::Accepted),
        Self::new(OPEN, Some((Accepted, 1)), Folder::Accepted),
        Self::new(OPEN, Some((Pending, 1)), Folder::Accepted),
        Self::new(OPEN, Some((Rejected, 1)), Folder::Accepted),
        Self::new("", Some((Accepted, 1)), Folder::Denied),
    ];

    const fn new(settings: &'static str, before: Option<(KeyState, usize)>, after: Folder) -> Self {
        Self { settings, before, after }
    }

    /// A state folder in which each of `ids` is ready for this change, durably.
    pub fn prepare(self, ids: &[MinionId]) -> (State, TestDisk) {
        let state = State::in_memory(&format!("rsa_threads = 1\n{}", self.settings));
        state.write("everyone", "*\n");
        let disk = TestDisk::new();
        let store = disk.store(&state);
        if let Some((before, key)) = self.before {
            let create =
                |id: &MinionId| Change { id: id.clone(), action: Action::Create(before, pem(key)) };
            assert!(store.apply(&Vec::from_iter(ids.iter().map(create))).iter().all(Result::is_ok));
        }
        disk.arm(None);
        (state, disk)
    }

    /// The change that a sign-in would ask for.
    pub fn change(self, store: &Store, id: &MinionId) -> Change {
        let action = match (store.current(id).unwrap(), self.after.state()) {
            (_, None) => Action::Deny(pem(0)),
            (None, Some(after)) => Action::Create(after, pem(0)),
            (Some(seen), Some(after)) if matches!(self.before, Some((_, 0))) => {
                Action::Move(seen, after)
            }
            (Some(seen), Some(after)) => Action::Replace(seen, after, pem(0)),
        };
        Change { id: id.clone(), action }
    }

    pub fn old_state(self) -> Vec<(Folder, usize)> {
        Vec::from_iter(self.before.map(|(state, key)| (state.into(), key)))
    }

    pub fn new_state(self) -> Vec<(Folder, usize)> {
        if self.after == Folder::Denied { self.old_state() } else { vec![(self.after, 0)] }
    }

    /// Whether `reply` is the one for a change that was made.
    pub fn is_answered_by(self, reply: &Reply) -> bool {
        match self.after {
            Folder::Accepted => reply.is_accepted(),
            Folder::Pending => *reply == Reply::Pending,
            Folder::Rejected | Folder::Denied => *reply == Reply::Refused,
        }
    }
}

pub fn pem(key: usize) -> Vec<u8> {
    Key::nth(key).public_pem.clone().into()
}

pub fn ids(count: usize) -> Vec<MinionId> {
    (0..count).map(|n| MinionId::offered(format!("web{n}").as_bytes()).unwrap()).collect()
}

pub fn minion(id: &MinionId) -> Minion<'static> {
    Minion { with_token: false, ..Minion::new(id.as_str()) }
}

/// Each state in which `id` has a file, with the number of the whole key in it.
pub fn stored(state: &State, id: &MinionId) -> Vec<(Folder, usize)> {
    let find = |folder: Folder| {
        let text = std::fs::read_to_string(state.key_path(folder.name(), id.as_str())).ok()?;
        let key = (0..2).find(|&key| Key::nth(key).public_pem.trim() == text.trim());
        Some((folder, key.expect("a torn key")))
    };
    [Folder::Accepted, Folder::Pending, Folder::Rejected].into_iter().filter_map(find).collect()
}
