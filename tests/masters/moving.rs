//! From plain files to a shared database, and back.

use std::fs;

use serde_json::{Value, json};

use super::rig::{Host, Idle, files, rows};
use crate::support::enrolment::{offer, token, tokens};
use crate::support::operator::{fingerprint, pem, snapshot};
use crate::support::{Daemon, Database, Minion, Reply};

/// Runs `act` while the master is on plain files.
fn on_plain_files<T>(idle: &mut Idle, act: impl FnOnce(&Idle) -> T) -> T {
    let store = idle.site.store.take();
    idle.site.configure("");
    let result = act(idle);
    idle.site.store = store;
    idle.site.configure("");
    result
}

#[test]
fn a_further_masters_keys_are_merged_and_neither_of_two_that_disagree_gets_in() {
    let database = Database::fresh();
    let mut one = Idle::new(&database, "one").with_keys(&[
        ("accepted", "both", 0),
        ("accepted", "only1", 0),
        ("accepted", "twins", 1),
        ("accepted", "banned2", 1),
        ("accepted", "gone1", 3),
        ("accepted", "gone2", 2),
        ("pending", "later", 1),
    ]);
    let mut two = Idle::new(&database, "two").with_keys(&[
        ("accepted", "both", 0),
        ("accepted", "only2", 0),
        ("accepted", "twins", 2),
        ("rejected", "banned2", 1),
        ("accepted", "gone1", 3),
        ("accepted", "gone2", 2),
        ("accepted", "later", 2),
        ("pending", "only1", 1),
        ("denied", "both", 1),
    ]);
    two.site.state.write("pki/minions/README", "no key");
    for (idle, id) in [(&mut one, "gone1"), (&mut two, "gone2")] {
        on_plain_files(idle, |idle| {
            fs::create_dir(idle.site.state.dir()).unwrap();
            idle.run(&format!("key -d {id} -y")).ok();
        });
    }
    one.run("store move-in --dry-run").ok().says("5 accepted").says("nothing has changed");
    assert_eq!(database.sql("SELECT to_regnamespace('saltgate')"), "");
    one.run("store move-in").ok().says("Moved in as one");
    let one = one.start("auto_accept = true");

    let (before, folders) = (rows(&database), snapshot(&two.site.path("pki")));
    let plan: Value = two.run("store move-in --dry-run --json").ok().out.parse().unwrap();
    assert_eq!((rows(&database), snapshot(&two.site.path("pki"))), (before, folders));
    let ids =
        |name: &str| Vec::from_iter(plan[name].as_array().unwrap().iter().map(|it| &it["id"]));
    assert_eq!(ids("conflicts"), ["banned2", "gone2", "twins"]);
    assert_eq!(ids("revoked"), ["gone1"]);
    assert_eq!(plan["keys"], json!({"accepted": 2, "pending": 0, "rejected": 0, "denied": 1}));
    assert_eq!((&plan["same"], &plan["unusable"]), (&json!(1), &json!(["README"])));
    assert!(Daemon::refusal(&two.site.state).contains("saltgate store move-in --dry-run"));

    two.run("store move-in").ok().says(&fingerprint(pem(1))).says(&fingerprint(pem(2)));
    two.run("store move-in").ok().says("has moved in already, as two");
    let kept = two.site.path("state/replaced").read_dir().unwrap().next().unwrap().unwrap().path();
    assert_eq!(
        ["database", "here"].map(|it| fs::read_to_string(kept.join(it).join("twins")).unwrap()),
        [pem(1), pem(2)]
    );
    let two = two.start("auto_accept = true");
    one.rotate_when_asked();
    for host in [&one, &two] {
        for (id, key) in [("both", 0), ("only1", 0), ("only2", 0), ("later", 2)] {
            assert!(host.sign_in(id, key).is_accepted(), "{id}");
        }
        for (id, key) in [("twins", 1), ("twins", 2), ("banned2", 1), ("gone2", 2)] {
            assert_eq!(host.sign_in(id, key), Reply::Pending, "{id}");
        }
        assert!(!host.keys().iter().any(|key| key.ends_with("gone1")));
    }
    two.run("doctor").says("twins is reserved");
    two.run("key -d twins -y").ok();
    assert!(one.sign_in("twins", 2).is_accepted());
}

#[test]
fn a_key_that_is_deleted_between_the_move_and_the_start_stays_deleted() {
    let database = Database::fresh();
    let one =
        Idle::new(&database, "one").with_keys(&[("accepted", "web1", 0), ("accepted", "web2", 1)]);
    one.run("store move-in").ok();
    fs::remove_file(one.site.path("pki/minions/web1")).unwrap();
    one.start("").settle();
    assert_eq!(database.keys(), ["accepted/web2"]);
}

#[test]
fn tokens_history_and_audit_log_go_in_and_come_back_out_with_the_keys() {
    let database = Database::fresh();
    let [mut one, two] =
        ["one", "two"].map(|name| Idle::new(&database, name).with_keys(&[("accepted", "web1", 0)]));
    let token = on_plain_files(&mut one, |idle| {
        let _engine = idle.site.engine("3007.17");
        let mut daemon = Daemon::start(&idle.site.state);
        assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
        daemon.signal(rustix::process::Signal::TERM);
        daemon.wait();
        token(&idle.site.state, "--uses 3")
    });
    one.run("store move-in").ok().says("with 1 join tokens");
    // It has nothing new, as after a shared folder was copied.
    let [mut one, mut two] = [one, two].map(|idle| idle.start(""));
    two.run("why web1").ok().says("on one,");
    two.run("audit").ok().says("master=one");
    assert!(offer("web2", 1, token.as_str()).send_to(two.front.address()).is_accepted());
    one.run("store move-out").fails_with("already serving");
    one.front.stop_daemon();
    assert!(two.sign_in("web1", 0).is_accepted());
    two.run("key -d web2 -y").ok();

    let go_alone = |host: &mut Host| {
        host.front.site.store = None;
        host.front.site.configure("");
        host.restart();
    };
    one.run("store move-out").ok().says("The join tokens stay with the other masters: two.");
    assert_eq!(files(one.state()), rows(&database));
    two.front.stop_daemon();
    two.run("store move-out").ok().says("Join tokens: 1.");
    database.sql("DROP SCHEMA saltgate CASCADE");
    for (host, count) in [(&mut one, 0), (&mut two, 1)] {
        go_alone(host);
        assert!(host.sign_in("web1", 0).is_accepted());
        assert_eq!(tokens(host.state()).len(), count);
        host.run("audit web2").ok().says("master=two");
    }
    let history: Value = two.run("why web1 --json").ok().out.parse().unwrap();
    assert_eq!(history["sign_ins"][0]["count"], 3);
    assert_eq!(offer("web2", 1, token.as_str()).send_to(two.front.address()), Reply::Pending);
    assert!(offer("web3", 2, token.as_str()).send_to(two.front.address()).is_accepted());
}

#[test]
fn a_move_that_was_cut_short_stops_the_daemon_until_it_is_run_again() {
    let database = Database::with_schema();
    let (one, empty) =
        (Idle::new(&database, "one").with_keys(&[("accepted", "web1", 0)]), database.dump());
    one.run("store move-in").ok();
    for has_committed in [true, false] {
        one.site.state.write("state/unfinished-merge", "");
        if !has_committed {
            database.sql("DROP SCHEMA saltgate CASCADE");
            database.restore(&empty);
        }
        assert!(Daemon::refusal(&one.site.state).contains("its move is unfinished"));
        one.run("store move-in").ok();
        assert_eq!(database.keys(), ["accepted/web1"]);
        assert_eq!(database.sql("SELECT name FROM saltgate.masters"), "one");
    }
}

#[test]
fn a_master_joins_only_its_own_fleet_and_never_leaves_it_by_accident() {
    let database = Database::fresh();
    let signing = |name| {
        let idle = Idle::with(&database, json!({"id": name, "master_sign_pubkey": true}));
        idle.site.state.write("pki/master_sign.pub", pem(3));
        idle
    };
    let (mut one, two, stranger) =
        (signing("salt"), signing("salt"), Idle::new(&database, "other"));
    two.site.state.write("pki/master.pub", pem(2));
    stranger.site.state.write("pki/master.pub", pem(1));
    one.run("key -d web1 -y").fails_with("state");
    one.run("store move-in").ok();
    two.run("store move-in").ok().says("Moved in as salt-2");
    stranger.run("store move-in").fails_with("another master key, and share no signing key");
    let member = Idle::with(&database, json!({"cluster_id": "c1", "cluster_pki_dir": "/nowhere"}));
    assert!(
        Daemon::refusal(&member.site.state).contains("does not work for a member of a cluster")
    );

    one.run("restore backup.tar.gz").fails_with("does not work on a master that shares a database");
    on_plain_files(&mut one, |idle| {
        assert!(Daemon::refusal(&idle.site.state).contains("are in postgres://"));
        idle.run("key -d web1 -y").fails_with("name that with --store");
    });
}

#[test]
fn a_backup_of_a_master_is_restored_as_plain_files_when_the_database_is_lost() {
    let (database, [one, _]) = Host::pair(&["web1"], "");
    let (file, _token) = (one.state().path("backup.tar.gz"), token(one.state(), ""));
    let taken: Value =
        one.run(&format!("backup {} --json", file.display())).ok().out.parse().unwrap();
    assert_eq!((&taken["keys"]["accepted"], &taken["tokens"]), (&json!(1), &json!(1)));
    let mut new = Idle::new(&database, "new");
    on_plain_files(&mut new, |idle| {
        let signer = taken["signed_by"].as_str().unwrap();
        let log = idle.site.state.write("audit.jsonl", one.run("audit --json").ok().out);
        let (file, log) = (file.display(), log.display());
        idle.run(&format!("restore {file} -y --signed-by {signer} --audit-log {log}")).ok();
        assert_eq!(
            (files(&idle.site.state), tokens(&idle.site.state).len()),
            (files(one.state()), 1)
        );
    });
}
