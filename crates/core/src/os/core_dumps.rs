//! Keeps private keys and passphrases out of core dumps. A library's host decides for itself.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

static FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// The limit alone is not enough: the kernel ignores it when dumps are piped to a program.
pub fn forbid() -> rustix::io::Result<()> {
    use rustix::process::{Resource, Rlimit, setrlimit};
    FORBIDDEN.store(true, Relaxed);
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    after_change_of_user()
}

/// A change of user or group makes a process as dumpable as `fs.suid_dumpable` says.
pub fn after_change_of_user() -> rustix::io::Result<()> {
    match FORBIDDEN.load(Relaxed) {
        true => set_dumpable_behavior(DumpableBehavior::NotDumpable),
        false => Ok(()),
    }
}
