//! Key files that go by accident.

use std::fs;

use super::rig::{Host, files, rows};
use crate::support::operator::pem;
use crate::support::{Database, Reply, wait_until};

fn fleet(settings: &str) -> (Database, [Host; 2], Vec<String>) {
    let ids = Vec::from_iter((10..40).map(|number| format!("web{number}")));
    let (database, hosts) = Host::pair(&Vec::from_iter(ids.iter().map(String::as_str)), settings);
    (database, hosts, ids)
}

#[track_caller]
fn await_missing(host: &Host, count: usize) {
    wait_until("the removals to be held", || host.status()["mirror"]["missing"] == count);
}

#[test]
fn a_folder_that_is_gone_or_new_is_refilled_and_nobody_can_take_its_ids_meanwhile() {
    let (database, [mut one, two], _) = fleet("auto_accept = true");
    let (before, folder) = (rows(&database), one.path("accepted", ""));
    fs::remove_dir_all(&folder).unwrap();
    assert!(!one.sign_in("web10", 1).is_accepted());
    wait_until("the refill", || {
        one.keys().iter().filter(|it| it.starts_with("accepted")).count() == 30
    });

    one.kill();
    fs::remove_dir_all(&folder).unwrap();
    fs::create_dir(&folder).unwrap();
    one.put("accepted", "web11", 1);
    one.restart();
    assert!(one.sign_in("web12", 0).is_accepted() && !one.sign_in("web11", 1).is_accepted());
    [&one, &two].into_iter().for_each(Host::settle);
    for mut keys in [rows(&database), files(one.state()), files(two.state())] {
        keys.retain(|name, _| !name.starts_with("denied"));
        assert_eq!(keys, before);
    }
    assert!(!two.is_asked_to_rotate());
}

#[test]
fn a_key_that_was_revoked_while_its_folder_was_gone_still_brings_a_rotation() {
    let (_database, [one, two]) = Host::pair(&["web1"], "");
    one.cut_off();
    fs::remove_dir_all(one.path("accepted", "")).unwrap();
    one.front.daemon.logged(&["a key folder is gone or new"]);
    two.run("key -d web1 -y").ok();
    one.link.mend();
    one.rotate_when_asked();
}

#[test]
fn a_damaged_file_is_mended_and_a_removed_one_is_a_revocation() {
    let (database, [one, two], _) = fleet("");
    fs::write(one.path("accepted", "web10"), "").unwrap();
    one.remove("accepted", "web11");
    assert_eq!(one.sign_in("web11", 0), Reply::Pending);
    two.rotate_when_asked();
    [&one, &two].into_iter().for_each(Host::settle);
    assert_eq!(database.key_text("pending", "web11"), pem(0).trim());
    assert_eq!(files(one.state())["accepted/web10"], pem(0));
    assert_eq!(files(two.state()), files(one.state()));
}

#[test]
fn many_files_that_go_at_once_stay_out_there_until_the_operator_chooses() {
    let (database, [mut one, two], ids) = fleet("auto_accept = true");
    let before = rows(&database);
    ids[..20].iter().for_each(|id| one.remove("accepted", id));
    await_missing(&one, 20);
    one.rotate_when_asked();
    for _ in 0..2 {
        assert_eq!([0, 1].map(|key| one.sign_in("web10", key)), [Reply::Pending, Reply::Pending]);
        assert!(one.sign_in("web39", 0).is_accepted() && two.sign_in("web10", 0).is_accepted());
        one.run("doctor")
            .fails_with("20 key files were removed at once")
            .says("saltgate store missing");
        one.kill();
        one.run("doctor").fails_with("20 key files were removed at once on the master one");
        one.restart();
    }
    one.run("store missing").ok().says("web29\n");
    two.run("status").ok().says("20 key files are MISSING there");
    assert_eq!(
        (rows(&database), one.keys().len(), two.is_asked_to_rotate()),
        (before.clone(), 10, false)
    );

    one.run("store missing --restore").ok();
    assert_eq!(files(one.state()), before);
    one.run("status").ok();

    ids[..20].iter().for_each(|id| one.remove("accepted", id));
    await_missing(&one, 20);
    one.run("store missing --revoke").ok();
    two.rotate_when_asked();
    two.settle();
    assert_eq!((two.keys().len(), database.keys().len()), (10, 10));
}

#[test]
fn many_files_that_went_while_saltgate_was_stopped_are_held_too() {
    let (database, [mut one, _], ids) = fleet("");
    one.front.stop_daemon();
    ids.iter().for_each(|id| one.remove("accepted", id));
    one.run("store move-out").fails_with("30 key files were removed at once");
    one.restart();
    await_missing(&one, 30);
    assert_eq!(database.keys().len(), 30);
}

#[test]
fn many_removals_spread_if_salt_key_or_salt_cloud_has_announced_them() {
    let (database, [mut one, two], ids) = fleet("");
    for id in &ids[..12] {
        one.bus.fire(&format!("salt/cloud/{id}/destroyed"), &[("name", id)]);
    }
    ids[12..24].iter().for_each(|id| one.salt_key("delete", "accepted", id));
    ids[..12].iter().for_each(|id| one.remove("accepted", id));
    wait_until("the removals to spread", || two.keys().len() == 6);
    assert_eq!(database.keys().len(), 6);
}

#[test]
fn events_that_come_late_release_the_removals_that_they_tell_of() {
    let (_database, [mut one, two], ids) = fleet("");
    ids[..12].iter().for_each(|id| one.remove("accepted", id));
    await_missing(&one, 12);
    one.bus.fire("salt/key", &[("act", "accept"), ("id", &ids[0])]);
    ids[1..12].iter().for_each(|id| one.bus.fire("salt/key", &[("act", "delete"), ("id", id)]));
    wait_until("the removals to spread", || two.keys().len() == 19);
    await_missing(&one, 1);
}

#[test]
fn a_master_that_has_lost_its_record_brings_no_revoked_key_back_and_loses_no_new_one() {
    let (database, [mut one, two]) = Host::pair(&["web1", "web2"], "");
    one.kill();
    fs::remove_file(one.state().path("state/mirror.jsonl")).unwrap();
    one.put("accepted", "web3", 1);
    two.run("key -d web1 -y").ok();
    one.restart();
    assert_eq!(one.keys(), ["accepted/web2", "accepted/web3"]);
    two.await_keys(&["accepted/web2", "accepted/web3"]);
    assert_eq!(database.keys().len(), 2);
}
