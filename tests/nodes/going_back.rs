//! A database that is restored, or retired for another, undoes no revocation.

use crate::support::enrolment::{command, offer, token};
use crate::support::operator::{key, pem};
use crate::support::{Daemon, Database, Key, Minion, Node, Reply, State, wait_until};

fn copied(state: &State) -> usize {
    let copy = std::fs::read_to_string(state.path("state/revocations.jsonl"));
    copy.unwrap_or_default().lines().skip(1).count()
}

fn go_back(database: &Database, dump: &str) {
    database.sql("DROP SCHEMA saltgate CASCADE");
    database.restore(dump);
}

#[test]
fn nodes_apply_again_the_revocations_that_they_had_seen() {
    for is_stopped in [false, true] {
        let database = Database::fresh();
        let Node { daemon, state, link: _link } =
            Node::start(&database, "rotation_merge_seconds = 0");
        for id in ["deleted", "by-hand", "rejected", "back"] {
            database.put_key("accepted", id, pem(0));
        }
        database.put_key("accepted", "stays", pem(1));
        let [revoked, used] = [(); 2].map(|()| token(&state, ""));
        let stays =
            |daemon: &Daemon| Minion::with_key("stays", Key::nth(1)).sign_in(daemon.address);
        let (old_key, dump) = (stays(&daemon).grant().aes, database.dump());

        assert!(offer("joined", 1, &*used).send_to(daemon.address).is_accepted());
        assert_eq!(Minion::new("stranger").sign_in(daemon.address), Reply::Pending);
        key(&state, "-d deleted -y").ok();
        key(&state, "-r rejected,stranger --include-accepted -y").ok();
        database.remove_key("accepted", "by-hand");
        command(&state, &format!("token revoke {revoked}")).ok();
        wait_until("the node's copy", || copied(&state) == 6);

        let daemon = (!is_stopped).then_some(daemon);
        go_back(&database, &dump);
        let daemon = daemon.unwrap_or_else(|| Daemon::start(&state));
        wait_until("the node to serve again", || {
            assert!(!Minion::new("rejected").sign_in(daemon.address).is_accepted());
            daemon.log().contains("went back in time") && stays(&daemon).is_accepted()
        });
        let expected =
            ["accepted/back", "accepted/stays", "rejected/rejected", "rejected/stranger"];
        assert_eq!(database.keys(), expected);
        wait_until("a rotation", || stays(&daemon).grant().aes != old_key);
        let gets_in = |id, token: &str| offer(id, 1, token).send_to(daemon.address).is_accepted();
        assert!(!gets_in("x", &revoked) && !gets_in("y", &used) && gets_in("joined", &used));
        command(&state, "audit deleted").ok().says("went back in time");

        // The copy has followed, so it does for a second time, and undoes no later decision.
        assert_eq!(Minion::new("deleted").sign_in(daemon.address), Reply::Pending);
        key(&state, "-a deleted -y").ok();
        let dump = database.dump();
        key(&state, "-d back -y").ok();
        let copy = state.path("state/revocations.jsonl");
        wait_until("the copy", || std::fs::read_to_string(&copy).unwrap().contains("\"back\""));
        go_back(&database, &dump);
        wait_until("it again", || daemon.log().matches("went back in time").count() == 2);
        let keys = database.keys();
        assert!(
            keys.contains(&"accepted/deleted".into()) && !keys.contains(&"accepted/back".into())
        );
    }
}

#[test]
fn a_node_leaves_a_primary_that_has_become_read_only() {
    let (old, new) = (crate::support::Postgres::private(&[]).database(), Database::fresh());
    // Both must have one name and one password, as a primary and its standby do.
    old.server.sql(&format!("ALTER DATABASE {} RENAME TO {}", old.name, new.name));
    old.server.sql(&format!("ALTER ROLE {} PASSWORD '{}'", new.user(), new.password()));
    let old = Database { name: new.name.clone(), ..old };
    let hosts = format!("@{},{}", old.server.address(), new.server.address());
    let state = State::node(&new.url().replace(&format!("@{}", new.server.address()), &hosts), "");
    let daemon = Daemon::start(&state);
    old.put_key("accepted", "web1", pem(0));
    old.put_key("accepted", "stays", pem(0));
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());

    new.restore(&old.dump());
    old.server.sql("ALTER SYSTEM SET default_transaction_read_only = on");
    old.server.sql("SELECT pg_reload_conf()");
    wait_until("the reload", || old.sql("SHOW transaction_read_only") == "on");
    key(&state, "-d web1 -y").ok();
    std::thread::sleep(super::TRUST);
    assert!(!Minion::new("web1").sign_in(daemon.address).is_accepted());
    wait_until("the new primary", || Minion::new("stays").sign_in(daemon.address).is_accepted());
    assert_eq!(old.keys(), ["accepted/stays", "accepted/web1"]);
}

#[test]
fn a_lost_accept_brings_a_rotation_and_a_stricter_policy_stays() {
    let database = Database::fresh();
    let lenient = Node::start(&database, "auto_accept = true\nrotation_merge_seconds = 0");
    let sign_in = |id| Minion::new(id).sign_in(lenient.daemon.address);
    let (old_key, dump) = (sign_in("stays").grant().aes, database.dump());
    assert!(sign_in("lost").is_accepted());
    go_back(&database, &dump);
    wait_until(
        "a rotation",
        || matches!(sign_in("stays"), Reply::Accepted(it) if it.aes != old_key),
    );

    let strict = Node::start(&database, "");
    command(&strict.state, "policy adopt").ok();
    wait_until("the copies", || copied(&strict.state) + copied(&lenient.state) == 2);
    go_back(&database, &dump);
    wait_until("the policy", || {
        !database.sql("SELECT policy FROM saltgate.fleet").contains("auto_accept")
    });
    wait_until("the node to serve", || sign_in("stays").is_accepted());
    assert_eq!(sign_in("new"), Reply::Pending);
}
