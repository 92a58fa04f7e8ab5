//! The user that the master runs as.

use anyhow::{Context, ensure};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// A user's number and primary group.
#[derive(Clone, Copy)]
pub(super) struct Account {
    pub uid: u32,
    pub gid: u32,
}

impl Account {
    pub(super) fn named(user: &str) -> anyhow::Result<Self> {
        match uzers::get_user_by_name(user) {
            Some(found) => Ok(Self { uid: found.uid(), gid: found.primary_group_id() }),
            None if user == current_name() => {
                Ok(Self { uid: geteuid().as_raw(), gid: rustix::process::getegid().as_raw() })
            }
            None => anyhow::bail!("the master's user, {user:?}, does not exist"),
        }
    }
}

/// This process's user. In a container it may have only a number.
pub(super) fn current_name() -> String {
    uzers::get_effective_username()
        .map_or_else(|| geteuid().as_raw().to_string(), |name| name.to_string_lossy().into())
}

/// Makes this process `user` for good, unless it is already. Call it before any thread starts.
///
/// The master cannot use key and session files that belong to anyone else.
pub fn become_master_user(user: &str) -> anyhow::Result<()> {
    let account = Account::named(user)?;
    if geteuid().as_raw() == account.uid {
        return Ok(());
    }
    ensure!(
        geteuid().is_root(),
        "the master runs as {user}, and this is {}; run saltgate as {user} or as root",
        current_name()
    );
    let groups = uzers::get_user_groups(user, account.gid);
    let groups = groups.with_context(|| format!("cannot list the groups of {user}"))?;
    let groups: Vec<_> = groups.iter().map(|group| Gid::from_raw(group.gid())).collect();
    // These calls change one thread, so any other would stay root.
    let threads = std::fs::read_dir("/proc/self/task").context("cannot count threads")?.count();
    ensure!(threads == 1, "cannot become {user} once threads have started");
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    set_thread_groups(&groups)
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .with_context(|| format!("cannot become {user}"))
}
