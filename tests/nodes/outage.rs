//! A node that loses its database.

use super::TRUST;
use crate::support::operator::{key, pem};
use crate::support::{Daemon, Database, Link, Minion, Node, Postgres, Reply, State, wait_until};

fn gets_in(node: &Node, id: &str) -> bool {
    Minion::new(id).sign_in(node.daemon.address).is_accepted()
}

fn warm_node(database: &Database, settings: &str) -> Node {
    let node = Node::start(database, settings);
    ["stays", "goes"].into_iter().for_each(|id| database.put_key("accepted", id, pem(0)));
    assert!(gets_in(&node, "stays") && gets_in(&node, "goes") && node.is_ready());
    node
}

fn goes_through_an_outage(fail: fn(&Link)) {
    let database = Database::fresh();
    let node = warm_node(&database, "");
    let lost = || node.daemon.monitor().scrape()["saltgate_database_lost"];
    fail(&node.link);
    database.remove_key("accepted", "goes");
    std::thread::sleep(TRUST);
    for id in ["goes", "stays", "new"] {
        assert_eq!(Minion::new(id).sign_in(node.daemon.address), Reply::Pending, "{id}");
    }
    wait_until("it to say so", || !node.is_ready() && lost() == 1.0);
    assert_eq!(node.daemon.monitor().ask("GET /healthz").0, 200);
    node.daemon.logged(&["retry", &database.name]);

    node.link.mend();
    wait_until("it to recover", || node.is_ready() && gets_in(&node, "stays"));
    assert!(!gets_in(&node, "goes") && lost() == 0.0);
    assert_eq!(database.keys(), ["accepted/stays", "pending/goes"]);
}

#[test]
fn after_a_closed_connection_it_trusts_nothing_says_retry_and_recovers() {
    goes_through_an_outage(Link::cut);
}

#[test]
fn after_silence_it_trusts_nothing_says_retry_and_recovers() {
    goes_through_an_outage(Link::freeze);
}

#[test]
fn connections_that_a_firewall_has_forgotten_are_replaced() {
    let node = warm_node(&Database::fresh(), "auto_accept = true");
    node.link.strand();
    wait_until("a new minion to get in", || gets_in(&node, "new"));
}

#[test]
fn a_database_that_is_made_anew_under_a_node_opens_no_id() {
    let database = Database::fresh();
    let node = warm_node(&database, "auto_accept = true");
    database.sql("DROP SCHEMA saltgate CASCADE");
    let _stranger = Node::start(&database, "");
    wait_until("it to notice", || {
        !gets_in(&node, &format!("{:x}", rand::random::<u64>()))
            && node.daemon.log().contains("no longer the database")
    });
    assert!(!gets_in(&node, "new") && !node.is_ready());
    assert_eq!(database.keys(), [""; 0]);
}

#[test]
fn an_answered_accept_outlives_a_crash_even_if_the_server_is_set_not_to_wait() {
    let lazy = ["--set=synchronous_commit=off", "--set=wal_writer_delay=10s"];
    let database = Postgres::private(&lazy).database();
    let node = Node::start(&database, "auto_accept = true");
    assert!(gets_in(&node, "web1"));
    database.server.crash();
    key(&node.state, "-L").fails_with(&database.name);
    database.server.start();
    assert_eq!(database.keys(), ["accepted/web1"]);
    wait_until("it to recover", || gets_in(&node, "web2"));
}

#[test]
fn a_database_is_not_served_while_a_restore_into_it_is_unfinished() {
    let database = Database::fresh();
    let node = warm_node(&database, "auto_accept = true");
    let dump = database.dump();
    database.sql("DROP SCHEMA saltgate CASCADE");
    key(&node.state, "-L").fails_with("it is empty");
    let (before_keys, rest) = dump.split_at(dump.find("COPY saltgate.keys ").unwrap());
    database.restore(before_keys);
    std::thread::sleep(TRUST);
    wait_until("it to notice", || {
        assert!(!gets_in(&node, &format!("{:x}", rand::random::<u64>())));
        node.daemon.log().contains("restore unfinished")
    });
    assert!(Daemon::refusal(&State::node(&database.url(), "")).contains("restore unfinished"));
    database.restore(rest);
    wait_until("it to recover", || gets_in(&node, "stays"));
    assert_eq!(database.keys(), ["accepted/goes", "accepted/stays"]);
}

#[test]
fn a_first_host_that_connects_and_says_nothing_is_passed_over() {
    let database = Database::fresh();
    let (first, second) = (database.link(), database.server.address());
    let url =
        database.url().replace(&format!("@{second}"), &format!("@{},{second}", first.address));
    let state = State::node(&url, "auto_accept = true");
    let daemon = Daemon::start(&state);
    assert!(first.queries() > 0);
    first.freeze();
    wait_until("a new minion", || Minion::new("new").sign_in(daemon.address).is_accepted());
    drop(daemon);
    assert!(Minion::new("new").sign_in(Daemon::start(&state).address).is_accepted());
}

#[test]
fn an_answer_that_arrives_late_lets_nobody_in() {
    let database = Database::fresh();
    let node = Node::start(&database, "[limits]\ncached_keys = 0");
    database.put_key("accepted", "web1", pem(0));
    // Each fetch of a key sees the table as it was, and then takes longer than it is good for.
    database.sql(
        "ALTER TABLE saltgate.keys ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY slow ON saltgate.keys USING (pg_sleep(1.1) IS NOT NULL)",
    );
    assert!(!gets_in(&node, "web1"));
}
