//! Running the operator's commands, and laying out what they work on.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufReader, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{CWD, FileType, Mode};
use sha2::{Digest, Sha256};

use super::{Key, State, pem_with, saltgate};

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        Self::answered(start(command), "")
    }

    /// Types `input`, closes standard input and waits.
    pub fn answered(mut child: Child, input: &str) -> Self {
        // A command that asks nothing may be gone already.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let code = output.status.code().unwrap();
        Self { code, out: text(output.stdout), err: text(output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails_with(self, part: &str) -> Self {
        assert_eq!(self.code, 1, "{self:#?}");
        self.says(part)
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, part: &str) -> Self {
        assert!(self.out.contains(part) || self.err.contains(part), "no {part:?} in {self:#?}");
        self
    }
}

/// Starts a command with a pipe on each stream.
pub fn start(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Starts a command, and returns once it has asked its question.
pub fn until_prompt(command: &mut Command) -> Child {
    let mut child = start(command);
    let mut shown = BufReader::new(child.stdout.as_mut().unwrap()).bytes();
    assert!(shown.any(|byte| byte.unwrap() == b']'), "no prompt");
    child
}

/// `saltgate key`, with flags that are separated by spaces.
pub fn key(state: &State, flags: &str) -> Ran {
    let ran = Ran::of(saltgate("key", state).args(flags.split_terminator(' ')));
    state.settle();
    ran
}

/// `saltgate config check` on the settings of this state.
pub fn config_check(state: &State, flags: &[&std::ffi::OsStr]) -> Ran {
    let mut command = Command::new(env!("CARGO_BIN_EXE_saltgate"));
    Ran::of(command.args(["config", "check"]).arg(state.config_file()).args(flags))
}

/// The public half of a shared key.
pub fn pem(index: usize) -> &'static str {
    &Key::nth(index).public_pem
}

/// What a minion's `master_finger` must be for this PEM text.
pub fn fingerprint(pem: &str) -> String {
    let body: String = pem.split_inclusive('\n').filter(|line| !line.starts_with('-')).collect();
    let pairs: Vec<_> = Sha256::digest(body).iter().map(|byte| format!("{byte:02x}")).collect();
    pairs.join(":")
}

/// A state folder that is set up, with the shared master key and these shared minion keys.
pub fn state_with(keys: &[(&str, &str, usize)]) -> State {
    let state = State::new("");
    state.write("state/master.pub", &Key::master().public_pem);
    saltgate_core::state::Disk::create_state(&state.dir(), None).unwrap();
    for &(folder, id, index) in keys {
        state.put_key(folder, id, pem(index));
    }
    state
}

/// Puts one of each kind of thing that is no key at `path_of(id)`, and gives the ids.
pub fn put_unusable_files(path_of: impl Fn(&str) -> PathBuf) -> [&'static str; 9] {
    let ids = ["empty", "exponent1", "fifo", "folder", "huge", "junk", "link", "loop", "torn"];
    for id in ids {
        let path = path_of(id);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match id {
            "empty" => fs::write(path, ""),
            "exponent1" => fs::write(path, pem_with(1, 256)),
            "fifo" => {
                rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).map_err(Into::into)
            }
            "folder" => fs::create_dir(&path).and_then(|()| fs::write(path.join("inner"), "kept")),
            "huge" => fs::File::create(path).and_then(|file| file.set_len(1 << 36)),
            "junk" => fs::write(path, b"\x1b[2J\xff"),
            "link" => symlink("nowhere", path),
            "loop" => symlink(id, path),
            _ => fs::write(path, &pem(0)[..200]),
        }
        .unwrap();
    }
    ids
}

/// Each path at and under `root`, with its owner, inode and time of last change.
pub fn snapshot(root: &Path) -> BTreeMap<PathBuf, (u32, u64, i64, i64)> {
    let entry = root.symlink_metadata().unwrap();
    let facts = (entry.uid(), entry.ino(), entry.ctime(), entry.ctime_nsec());
    let mut all = BTreeMap::from([(root.to_owned(), facts)]);
    if entry.is_dir() {
        all.extend(root.read_dir().unwrap().flat_map(|inner| snapshot(&inner.unwrap().path())));
    }
    all
}

/// Gives what counts how often these folders, and files in them, were opened since its last call.
pub fn count_opens(folders: impl IntoIterator<Item = PathBuf>) -> impl Fn() -> [usize; 2] {
    let watch = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
    for folder in folders {
        inotify::add_watch(&watch, folder, WatchFlags::OPEN).unwrap();
    }
    move || {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut events, mut opened) = (inotify::Reader::new(&watch, &mut buffer), [0, 0]);
        while let Ok(event) = events.next() {
            opened[usize::from(!event.events().contains(ReadFlags::ISDIR))] += 1;
        }
        opened
    }
}

/// A user and a group that own nothing on this host.
pub const STRANGER: u32 = 4321;

/// Fails without root, so that no check of owners passes unmade.
#[track_caller]
pub fn needs_root() {
    let remedy = "run the tests as root, for example in a container";
    assert!(rustix::process::geteuid().is_root(), "this test needs root: {remedy}");
}

/// Gives a tree to the [`STRANGER`], and says who owns it now.
#[track_caller]
pub fn give_away(root: &Path) -> u32 {
    needs_root();
    snapshot(root).keys().for_each(|path| lchown(path, Some(STRANGER), Some(STRANGER)).unwrap());
    STRANGER
}

/// Copies the program into `folder`, since another user may not be able to reach the build.
pub fn copy_of_saltgate(folder: &Path) -> PathBuf {
    let copy = folder.join("saltgate");
    // A copy made in this process could still be open in a child that another test is starting.
    Ran::of(Command::new("cp").arg(env!("CARGO_BIN_EXE_saltgate")).arg(&copy)).ok();
    copy
}

#[track_caller]
pub fn assert_owned_by(root: &Path, owner: u32) {
    for (path, (uid, ..)) in snapshot(root) {
        assert_eq!(uid, owner, "{}", path.display());
    }
}
