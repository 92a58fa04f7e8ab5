//! The user that the master runs as.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, bail, ensure};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// A user, as the system's database has it.
#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
}

impl Account {
    pub fn named(name: &str) -> anyhow::Result<Self> {
        let (uid, gid) = match uzers::get_user_by_name(name) {
            Some(found) => (found.uid(), found.primary_group_id()),
            None if name == current_name() => (geteuid().as_raw(), getegid().as_raw()),
            None => bail!("the master's user, {name:?}, does not exist"),
        };
        Ok(Self { name: name.into(), uid, gid })
    }

    pub fn is_us(&self) -> bool {
        self.uid == geteuid().as_raw()
    }

    /// Only root can make files for someone else.
    pub fn check_reachable(&self) -> anyhow::Result<()> {
        let name = &self.name;
        ensure!(
            self.is_us() || geteuid().is_root(),
            "the master runs as {name}, and this is {}; run saltgate as {name} or as root",
            current_name()
        );
        Ok(())
    }

    fn groups(&self) -> Option<Vec<u32>> {
        let groups = uzers::get_user_groups(&self.name, self.gid)?;
        Some(groups.iter().map(uzers::Group::gid).collect())
    }

    pub fn is_in(&self, group: u32) -> bool {
        group == self.gid || self.groups().is_some_and(|groups| groups.contains(&group))
    }

    /// By the mode alone: an access control list may allow more.
    pub fn may_enter(&self, folder: &Metadata) -> bool {
        let bit = match folder.uid() {
            owner if owner == self.uid => 0o100,
            _ if self.is_in(folder.gid()) => 0o010,
            _ => 0o001,
        };
        self.uid == 0 || folder.mode() & bit != 0
    }
}

/// A user's number, and that of their group.
pub fn user_ids(name: &str) -> anyhow::Result<(u32, u32)> {
    Account::named(name).map(|account| (account.uid, account.gid))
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
    if account.is_us() {
        return Ok(());
    }
    account.check_reachable()?;
    let groups = account.groups().with_context(|| format!("cannot list the groups of {user}"))?;
    let groups: Vec<_> = groups.into_iter().map(Gid::from_raw).collect();
    // These calls change one thread, so any other would stay root.
    let threads = std::fs::read_dir("/proc/self/task").context("cannot count threads")?.count();
    ensure!(threads == 1, "cannot become {user} once threads have started");
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    set_thread_groups(&groups)
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .and_then(|()| saltgate_core::os::core_dumps::after_change_of_user())
        .with_context(|| format!("cannot become {user}"))
}
