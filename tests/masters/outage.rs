//! A master without its database, and a database that goes back in time.

use std::fs;

use super::rig::Host;
use crate::front::mock::Load;
use crate::support::enrolment::{offer, token};
use crate::support::operator::snapshot;
use crate::support::{Minion, Reply, wait_until};

#[test]
fn accepted_minions_are_served_without_the_database_and_nothing_new_is_accepted() {
    let (database, [mut one, two]) = Host::pair(&["web1"], "auto_accept = true");
    let token = token(one.state(), "");
    one.cut_off();
    one.put("accepted", "by-hand", 1);
    for _ in 0..2 {
        let session = String::from_utf8(one.sign_in("web1", 0).grant().session).unwrap();
        one.front.assert_relayed(&Load::from("web1", "_mine_get").sealed_with(&session, 3));
        let replies = [one.sign_in("new", 1), one.sign_in("by-hand", 1), one.sign_in("web1", 1)];
        assert_eq!(replies, [Reply::Pending, Reply::Pending, Reply::Pending]);
        assert_eq!(offer("joins", 1, token.as_str()).send_to(one.front.address()), Reply::Pending);
        assert_eq!(one.front.daemon.monitor().ask("GET /readyz").0, 200);
        one.run("status").fails_with("accepted minions are served, but no new key is accepted");
        // It starts without the database too.
        one.kill();
        one.restart();
    }
    assert_eq!(database.keys(), ["accepted/web1"]);
    one.link.mend();
    two.await_keys(&["accepted/by-hand", "accepted/web1"]);
    assert!(one.sign_in("new", 1).is_accepted() && one.sign_in("by-hand", 1).is_accepted());
    one.run("status").ok();
}

#[test]
fn a_database_that_falls_silent_holds_up_no_accepted_minion() {
    let (_database, [one, _]) = Host::pair(&["web1"], "auto_accept = true");
    one.link.freeze();
    assert!(one.sign_in("web1", 0).is_accepted());
    assert_eq!(one.sign_in("new", 1), Reply::Pending);
    one.link.mend();
    wait_until("the new minion to get in", || one.sign_in("new", 1).is_accepted());
}

#[test]
fn revocations_on_a_master_that_is_cut_off_hold_there_and_spread_later_even_after_a_restart() {
    let ids = Vec::from_iter((10..25).map(|number| format!("web{number}")));
    let (_database, [mut one, two]) =
        Host::pair(&Vec::from_iter(ids.iter().map(String::as_str)), "");
    one.cut_off();
    ids[2..].iter().for_each(|id| one.salt_key("delete", "accepted", id));
    one.run("key -r web10 --include-accepted -y").ok().says("this master's key folders alone");
    one.run("key -a web12 -y").fails_with("postgres://");
    assert_eq!(
        [one.sign_in("web10", 0), one.sign_in("web12", 0)],
        [Reply::Refused, Reply::Pending]
    );
    one.rotate_when_asked();
    let record = one.state().path("state/mirror.jsonl");
    wait_until("the record", || {
        fs::read_to_string(&record).unwrap().matches("revoked").count() == 14
    });
    one.kill();
    one.restart();
    assert!(two.sign_in("web12", 0).is_accepted());
    one.link.mend();
    two.await_keys(&["accepted/web11", "rejected/web10"]);
    two.rotate_when_asked();
}

#[test]
fn a_master_that_was_cut_off_or_stopped_applies_what_it_missed_and_asks_for_a_rotation() {
    let (_database, [mut one, two]) = Host::pair(&["web1", "web2", "web3"], "");
    one.cut_off();
    two.run("key -d web1 -y").ok();
    assert!(one.sign_in("web1", 0).is_accepted() && !one.is_asked_to_rotate());
    one.link.mend();
    one.rotate_when_asked();
    assert_eq!(one.keys(), ["accepted/web2", "accepted/web3"]);

    one.kill();
    two.run("key -d web2 -y").ok();
    one.restart();
    assert_eq!((one.keys(), one.is_asked_to_rotate()), (vec!["accepted/web3".into()], true));
}

#[test]
fn of_two_keys_that_two_masters_accept_for_one_id_only_the_databases_ever_gets_in() {
    let (_database, [mut one, two]) = Host::pair(&[], "");
    assert_eq!(one.sign_in("db1", 2), Reply::Pending);
    one.cut_off();
    one.put("accepted", "web1", 0);
    one.salt_key("accept", "pending", "db1");
    wait_until("both to be noticed", || one.status()["mirror"]["unsent"] == 2);
    two.put("accepted", "web1", 1);
    two.run("key -a db1 -y").ok();
    two.run("key -d db1 -y").ok();
    two.settle();
    one.link.mend();
    one.settle();
    assert_eq!([one.sign_in("web1", 0), one.sign_in("db1", 2)], [Reply::Refused, Reply::Pending]);
    assert!(one.sign_in("web1", 1).is_accepted());
}

#[test]
fn a_database_that_goes_back_in_time_gets_its_accepted_keys_and_its_revocations_back() {
    let (database, [one, two]) = Host::pair(&["revoked", "stays"], "auto_accept = true");
    let dump = database.dump();
    assert!(one.sign_in("new", 1).is_accepted());
    two.run("key -d revoked -y").ok();
    for host in [&one, &two] {
        host.await_keys(&["accepted/new", "accepted/stays"]);
        wait_until("its copy of the revocation", || {
            host.state().path("state/revocations.jsonl").exists()
        });
        host.cut_off();
    }
    database.sql("DROP SCHEMA saltgate CASCADE");
    database.restore(&dump);
    let untouched = snapshot(&one.path("accepted", ""));
    [&one, &two].into_iter().for_each(|host| host.link.mend());
    [&one, &two].into_iter().for_each(Host::settle);
    assert_eq!(database.keys(), ["accepted/new", "accepted/stays"]);
    assert_eq!(snapshot(&one.path("accepted", "")), untouched);
}

#[test]
fn a_revoked_key_stays_out_although_its_file_cannot_be_removed() {
    let (_database, [one, two]) = Host::pair(&["web1", "web2"], "");
    // The mirror takes this lock for each change.
    let lock = fs::File::open(one.state().path("pki")).unwrap();
    lock.lock().unwrap();
    two.run("key -d web1 -y").ok();
    wait_until("the fault", || one.status()["mirror"]["file_fault"].is_string());
    assert_eq!(one.sign_in("web1", 0), Reply::Pending);
    one.rotate_when_asked();
    drop(lock);
    one.await_keys(&["accepted/web2"]);
}

#[test]
fn a_master_that_lags_does_not_undo_a_revocation_that_the_database_has_lost() {
    let (database, [one, mut two]) = Host::pair(&[], "auto_accept = true");
    let dump = database.dump();
    assert!(one.sign_in("web1", 0).is_accepted());
    two.await_keys(&["accepted/web1"]);
    two.front.stop_daemon();
    one.run("key -d web1 -y").ok();
    wait_until("its copy", || one.state().path("state/revocations.jsonl").exists());
    one.cut_off();
    database.sql("DROP SCHEMA saltgate CASCADE");
    database.restore(&dump);
    two.restart();
    two.settle();
    assert_eq!(database.keys(), ["accepted/web1"]);
    one.link.mend();
    two.await_keys(&[]);
    assert_eq!((one.keys().len(), database.keys().len()), (0, 0));
}

#[test]
fn what_is_deleted_during_an_outage_stays_deleted() {
    let (database, [mut one, mut two]) = Host::pair(&["restored"], "");
    assert_eq!(one.sign_in("twice", 1), Reply::Pending);
    two.await_keys(&["accepted/restored", "pending/twice"]);
    one.cut_off();
    [&mut one, &mut two].into_iter().for_each(|host| host.salt_key("accept", "pending", "twice"));
    wait_until("it to be noticed", || one.status()["mirror"]["unsent"] == 1);
    two.settle();
    one.salt_key("delete", "accepted", "twice");

    let (file, backup) = (one.path("accepted", "restored"), one.state().path("backup"));
    fs::hard_link(&file, &backup).unwrap();
    one.salt_key("delete", "accepted", "restored");
    one.rotate_when_asked();
    fs::hard_link(&backup, &file).unwrap();
    assert_eq!(one.sign_in("restored", 0), Reply::Pending);
    one.await_keys(&[]);
    one.link.mend();
    two.await_keys(&[]);
    assert_eq!(database.keys().len(), 0);
}

#[test]
fn no_sign_in_reaches_the_master_while_its_mirror_cannot_start() {
    let (_database, [mut one, _]) = Host::pair(&["web1"], "");
    one.kill();
    one.state().write("state/mirror.jsonl", "saltgate mirror 2");
    one.restart();
    one.front.assert_refused(&Minion::new("web1").request().bytes());
    one.run("status").fails_with("mirror.jsonl is from a newer saltgate");
}
