//! The folder that has the name now is the one that counts.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::mock::{Rig, Site};
use crate::daemon::events::Subscriber;
use crate::history::key_lines;
use crate::support::{Daemon, Minion, Reply, Wire, wait_until};

pub fn swap_for_a_copy(folder: &Path) {
    let [new, old] = ["new", "old"].map(|ending| folder.with_extension(ending));
    assert!(Command::new("cp").arg("-a").args([folder, &new]).status().unwrap().success());
    fs::rename(folder, old).unwrap();
    fs::rename(new, folder).unwrap();
}

fn assert_a_removal_has_its_effects(rig: &Rig) {
    let (site, mut events) = (&rig.site, Subscriber::start(&rig.site.state));
    fs::remove_file(site.path("pki/minions/web1")).unwrap();
    assert_eq!(Minion::new("web1").sign_in(rig.address()), Reply::Pending);
    assert!(site.path("pki/minions_pre/web1").exists());
    assert_eq!(events.next_of("revocation")["id"], "web1");
    wait_until("the master to be hurried", || rig.engine().hurries() == 1);
    assert!(site.path("cache/.dfn").exists());
    assert_eq!(key_lines(&site.state, "operators"), ["key web1 accepted> outside"]);
}

#[test]
fn after_pki_dir_and_cachedir_are_swapped_a_deleted_key_is_out_and_brings_a_rotation() {
    let rig = Rig::new(Wire::ZeroMq, "");
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    wait_until("the keys to be watched", || rig.site.path("state/audited-keys.json").exists());
    ["pki", "cache"].into_iter().for_each(|folder| swap_for_a_copy(&rig.site.path(folder)));
    rig.await_ticks(2);
    assert_a_removal_has_its_effects(&rig);
}

#[test]
fn without_inotify_a_removal_has_all_its_effects_too() {
    let mut site = Site::new(Wire::ZeroMq, json!({"user": "root"}));
    site.master.start();
    let engine = Some(site.engine("3007.17"));
    let daemon = Daemon::confined(&site.state, "echo 0 > /proc/sys/user/max_inotify_instances");
    let rig = Rig { daemon, engine, site };
    wait_until("the keys to be watched", || rig.site.path("state/audited-keys.json").exists());
    rig.daemon.logged(&["fs.inotify.max_user_instances"]);
    assert_a_removal_has_its_effects(&rig);
}
