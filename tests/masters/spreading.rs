//! A change on one master reaches the other.

use std::fs;

use super::rig::{Host, Idle, files, rows};
use crate::history::brief;
use crate::support::enrolment::{offer, token};
use crate::support::operator::pem;
use crate::support::{Database, Key, Minion, Reply, wait_until};

#[test]
fn a_key_that_a_sign_in_gets_accepted_is_a_file_and_a_row_when_the_reply_comes() {
    let (database, [one, two]) = Host::pair(&[], "auto_accept = true");
    assert!(one.sign_in("web1", 0).is_accepted());
    assert_eq!(
        (one.keys(), database.keys()),
        (vec!["accepted/web1".into()], vec!["accepted/web1".into()])
    );
    assert_eq!(two.sign_in("web1", 1), Reply::Refused);
    assert!(two.sign_in("web1", 0).is_accepted());
    one.await_keys(&["accepted/web1", "denied/web1"]);
    assert!(!one.is_asked_to_rotate() && !two.is_asked_to_rotate());
}

#[test]
fn what_salt_key_does_on_either_master_reaches_the_other_with_a_rotation() {
    let (database, [mut one, mut two]) = Host::pair(&["db1"], "");
    assert_eq!(one.sign_in("web1", 1), Reply::Pending);
    two.await_keys(&["accepted/db1", "pending/web1"]);
    two.salt_key("accept", "pending", "web1");
    one.await_keys(&["accepted/db1", "accepted/web1"]);
    assert!(one.sign_in("web1", 1).is_accepted());

    one.salt_key("reject", "accepted", "web1");
    two.await_keys(&["accepted/db1", "rejected/web1"]);
    two.rotate_when_asked();
    assert_eq!(two.sign_in("web1", 1), Reply::Refused);

    let cached = two.state().write("cache/minions/db1/data.p", "grains and pillar");
    one.salt_key("delete", "accepted", "db1");
    two.rotate_when_asked();
    assert_eq!(
        (two.keys(), database.keys()),
        (vec!["rejected/web1".into()], vec!["rejected/web1".into()])
    );
    assert!(!cached.exists());
    one.rotate_when_asked();

    let lines =
        Vec::from_iter(two.run("audit web1 --json").ok().out.lines().map(|it| it.parse().unwrap()));
    let expected = [
        "key web1 >pending minion",
        "key web1 pending>accepted outside",
        "key web1 accepted>rejected outside",
    ];
    assert_eq!(brief(&lines), expected);
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["master"])), ["one", "two", "one"]);
}

#[test]
fn what_salt_cloud_does_reaches_the_other_master_and_a_half_written_file_does_not() {
    let (database, [one, two]) = Host::pair(&[], "");
    assert_eq!(two.sign_in("vm1", 1), Reply::Pending);
    one.await_keys(&["pending/vm1"]);
    fs::write(one.path("accepted", "README"), "no key").unwrap();
    fs::write(one.path("accepted", "vm1"), &pem(0)[..100]).unwrap();
    fs::write(one.path("accepted", "vm1"), pem(0)).unwrap();
    two.await_keys(&["accepted/vm1"]);
    one.await_keys(&["accepted/README", "accepted/vm1"]);
    assert!(two.sign_in("vm1", 0).is_accepted());
    fs::rename(one.path("accepted", "vm1"), one.path("accepted", "vm2")).unwrap();
    two.await_keys(&["accepted/vm2"]);
    one.settle();
    assert_eq!(database.keys(), ["accepted/vm2"]);
}

#[test]
fn a_command_or_a_deleted_row_reaches_every_master_and_holds_on_its_own_when_it_returns() {
    let (database, [mut one, two]) = Host::pair(&["web1", "web2", "web3"], "");
    one.run("key -d web1 -y").ok();
    assert_eq!((one.keys().len(), one.is_asked_to_rotate()), (2, true));
    [&one, &two].into_iter().for_each(Host::rotate_when_asked);

    database.remove_key("accepted", "web2");
    [&one, &two].into_iter().for_each(Host::rotate_when_asked);
    assert_eq!([one.keys(), two.keys()], [["accepted/web3"]; 2]);

    one.front.stop_daemon();
    one.run("key -r web3 --include-accepted -y").ok();
    assert_eq!((one.keys(), one.is_asked_to_rotate()), (vec!["rejected/web3".into()], true));
    two.await_keys(&["rejected/web3"]);
}

#[test]
fn a_token_of_one_use_admits_one_minion_which_gets_in_on_both_masters_at_once() {
    let (database, hosts) = Host::pair(&[], "");
    for round in 0..5 {
        let (token, ids) =
            (token(hosts[round % 2].state(), ""), ["a", "b"].map(|it| format!("{it}{round}")));
        let asks = Vec::from_iter([0, 1].into_iter().flat_map(|minion| {
            let request = || offer(&ids[minion], minion, token.as_str());
            hosts.each_ref().map(|host| (request(), host.front.address()))
        }));
        let replies = std::thread::scope(|scope| {
            let asking = asks.iter().map(|(request, to)| scope.spawn(|| request.send_to(*to)));
            Vec::from_iter(
                Vec::from_iter(asking).into_iter().map(|it| it.join().unwrap().is_accepted()),
            )
        });
        assert!(
            replies == [true, true, false, false] || replies == [false, false, true, true],
            "{replies:?}"
        );
    }
    assert_eq!(database.keys().iter().filter(|key| key.starts_with("accepted/")).count(), 5);
}

#[test]
fn a_token_that_replaces_a_key_is_not_denied_by_the_master_that_hears_of_it_second() {
    let (_database, hosts) = Host::pair(&["web1"], "");
    let token = token(hosts[0].state(), "--replace web1");
    let asks =
        hosts.each_ref().map(|host| (offer("web1", 1, token.as_str()), host.front.address()));
    std::thread::scope(|scope| {
        for (request, to) in &asks {
            scope.spawn(|| assert!(request.send_to(*to).is_accepted()));
        }
    });
    hosts.iter().for_each(Host::rotate_when_asked);
}

#[test]
fn a_revoked_key_comes_back_by_salt_key_and_not_from_a_backup() {
    let (database, [mut one, two]) = Host::pair(&["web1"], "");
    let backup = one.state().path("backup");
    fs::hard_link(one.path("accepted", "web1"), &backup).unwrap();
    two.run("key -d web1 -y").ok();
    one.await_keys(&[]);
    fs::hard_link(&backup, one.path("accepted", "web1")).unwrap();
    assert_eq!(one.sign_in("web1", 0), Reply::Pending);
    assert_eq!(
        (one.keys(), database.keys()),
        (vec!["pending/web1".into()], vec!["pending/web1".into()])
    );
    one.front.daemon.logged(&["changed to match the database", "web1"]);
    one.salt_key("accept", "pending", "web1");
    two.await_keys(&["accepted/web1"]);
}

#[test]
fn a_master_that_answers_sign_ins_itself_still_follows_the_others() {
    let database = Database::fresh();
    let (one, two) =
        (Idle::new(&database, "one").start(""), Idle::new(&database, "two").start("mode = 'pass'"));
    one.put("accepted", "web1", 0);
    two.put("pending", "web2", 1);
    wait_until("both keys", || [&one, &two].iter().all(|host| files(host.state()).len() == 2));
    one.run("key -d web1 -y").ok();
    two.rotate_when_asked();
    assert_eq!(files(two.state()), rows(&database));

    // The master would accept it if it had auto_accept.
    two.cut_off();
    two.front.assert_refused(&Minion::with_key("new", Key::nth(1)).request().bytes());
    two.front.assert_master_got_nothing();
}

#[test]
fn a_master_with_another_policy_accepts_no_new_key_until_that_is_adopted() {
    let database = Database::fresh();
    let _strict = Idle::new(&database, "one").start("");
    let lenient =
        Idle::with(&database, serde_json::json!({"id": "two", "auto_accept": true})).start("");
    assert_eq!(lenient.sign_in("web1", 0), Reply::Pending);
    lenient.run("status").fails_with("differs from the fleet's in auto_accept");
    lenient.run("policy adopt").ok();
    assert!(lenient.sign_in("web1", 0).is_accepted());
}
