//! Symbolic links among a stock master's keys.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use super::mock::{Rig, Site};
use crate::history::run;
use crate::support::operator::{give_away, pem};
use crate::support::{Key, Minion, Reply, Wire, wait_until};

/// A site whose `minions` is a link to another file system.
fn with_checkout() -> (Site, TempDir) {
    let site = Site::new(Wire::ZeroMq, json!({}));
    let checkout = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let device = |path: &Path| path.metadata().unwrap().dev();
    assert_ne!(device(checkout.path()), device(&site.path("pki")), "this test needs /dev/shm");
    fs::remove_dir_all(site.path("pki/minions")).unwrap();
    symlink(checkout.path(), site.path("pki/minions")).unwrap();
    fs::write(checkout.path().join("web1"), pem(0)).unwrap();
    (site, checkout)
}

fn link_key(site: &Site, id: &str, key: usize) {
    site.state.write(format!("repo/{id}"), pem(key));
    symlink(format!("../../repo/{id}"), site.path(&format!("pki/minions/{id}"))).unwrap();
}

fn watched(site: Site) -> Rig {
    let rig = site.run("");
    wait_until("the keys to be watched", || rig.site.path("state/audited-keys.json").exists());
    rig
}

fn await_rotation(rig: &Rig) {
    wait_until("a request for a rotation", || rig.site.path("cache/.dfn").exists());
}

#[test]
fn a_linked_folder_serves_sign_ins_and_takes_key_changes() {
    let (site, checkout) = with_checkout();
    let rig = watched(site);
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    // With web1's key, db1 coming and web1 going could look like a move, which revokes nothing.
    let db1 = Minion::with_key("db1", Key::nth(2));
    assert_eq!(db1.sign_in(rig.address()), Reply::Pending);
    rig.site.key("-ya db1").ok();
    assert!(db1.sign_in(rig.address()).is_accepted());
    assert_eq!(rig.site.key("-l acc").out, "Accepted Keys:\ndb1\nweb1\n");
    assert!(!rig.site.path("pki/minions_pre/db1").exists());
    run("status", &rig.site.state, &[]).ok();

    fs::remove_file(checkout.path().join("web1")).unwrap();
    await_rotation(&rig);
    let reimaged = Minion::with_key("db1", Key::nth(1));
    assert!(!reimaged.sign_in(rig.address()).is_accepted());
    rig.site.key("-ya db1 --include-denied --include-accepted").ok();
    assert!(reimaged.sign_in(rig.address()).is_accepted());
    rig.site.key("-yr db1 --include-accepted").ok();
    assert!(rig.site.path("pki/minions_rejected/db1").is_file());
    assert_eq!(checkout.path().read_dir().unwrap().count(), 0);
    rig.assert_master_got_nothing();
}

#[test]
fn backup_restore_and_fsck_follow_links() {
    let (site, checkout) = with_checkout();
    symlink(site.state.write("repo/db1", pem(1)), checkout.path().join("db1")).unwrap();
    let mut rig = watched(site);
    let file = rig.site.path("backup.tar");
    let (state, file) = (&rig.site.state, file.to_str().unwrap());
    run("fsck", state, &[]).ok();
    run("backup", state, &[file]).ok();
    rig.stop_daemon();
    rig.stop_master();
    ["web1", "db1"].iter().for_each(|id| fs::remove_file(checkout.path().join(id)).unwrap());
    run("restore", &rig.site.state, &[file, "--bring-back", "*", "-y"]).ok();
    assert!(rig.site.path("pki/minions").is_symlink());
    let restored = ["web1", "db1"].map(|id| fs::read_to_string(checkout.path().join(id)).unwrap());
    assert_eq!(restored, [pem(0), pem(1)]);
}

#[test]
fn the_file_behind_a_link_counts_and_is_watched() {
    let rig = watched(Site::new(Wire::ZeroMq, json!({})));
    [("db1", 0), ("db2", 2), ("db3", 2)].iter().for_each(|&(id, key)| link_key(&rig.site, id, key));
    assert!(Minion::new("db1").sign_in(rig.address()).is_accepted());
    wait_until("its audit line", || run("audit", &rig.site.state, &[]).out.contains("db3"));
    rig.site.state.write("repo/db1", pem(1));
    await_rotation(&rig);
    assert!(!Minion::new("db1").sign_in(rig.address()).is_accepted());

    rig.site.key("-yd db2").ok();
    rig.site.key("-yr db3 --include-accepted").ok();
    assert!(rig.site.path("pki/minions_rejected/db3").symlink_metadata().unwrap().is_file());
    assert_eq!(rig.site.path("repo").read_dir().unwrap().count(), 3);
}

#[test]
fn a_link_to_the_offered_key_is_left_to_salt_3008() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    link_key(&site, "db1", 0);
    site.state.write("pki/minions/damaged", &pem(0)[..100]);
    let engine = site.engine("3008.7");
    let rig = site.run_with(Some(engine), "");
    rig.assert_relayed(&Minion::new("db1").request().bytes());
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    run("status", &rig.site.state, &[]).ok().says("some sign-ins").says("minions/db1");
    assert_eq!(rig.metric("left_to_master{cause=key_folder}"), 1.0);
    // The master would deny it, and the minion would exit.
    assert_eq!(Minion::new("damaged").sign_in(rig.address()), Reply::Pending);
}

#[test]
fn a_key_that_a_link_bars_never_reaches_a_master_that_might_overlook_the_link() {
    for release in [Some("3007.17"), Some("3008.7"), None] {
        let site = Site::new(Wire::ZeroMq, json!({"auto_accept": true}));
        link_key(&site, "taken", 1);
        fs::create_dir_all(site.path("pki/minions_rejected")).unwrap();
        for (target, link) in [
            ("nowhere", "minions/broken"),
            ("nowhere", "minions_rejected/bad1"),
            ("../minions/web1", "minions_rejected/bad2"),
        ] {
            symlink(target, site.path(&format!("pki/{link}"))).unwrap();
        }
        let engine = release.map(|release| site.engine(release));
        let rig = site.run_with(engine, "");
        for id in ["taken", "broken", "bad1", "bad2"] {
            assert!(!Minion::new(id).sign_in(rig.address()).is_accepted(), "{release:?} {id}");
        }
        rig.assert_master_got_nothing();
    }
}

#[test]
fn salt_3008_decides_on_a_folder_outside_its_pki_dir() {
    let (site, _checkout) = with_checkout();
    let engine = site.engine("3008.7");
    let rig = site.run_with(Some(engine), "");
    rig.assert_relayed(&Minion::new("web1").request().bytes());
    run("status", &rig.site.state, &[]).says("outside pki_dir");
}

#[test]
fn root_follows_a_link_only_as_far_as_the_folders_owner_could() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    link_key(&site, "db1", 0);
    give_away(&site.path(""));
    lchown(site.state.config_file(), Some(0), Some(0)).unwrap();
    let body = pem(0).lines().nth(1).unwrap();
    site.key("-p db1").says(body);
    lchown(site.path("repo/db1"), Some(0), Some(0)).unwrap();
    site.state.chmod("repo/db1", 0o600);
    assert!(!site.key("-p db1").says("ermission denied").out.contains(body));
}
