//! Nodes derive their secrets from the master key, and must agree at each step.

use super::{counts, sign_in, start};
use crate::support::enrolment::command;
use crate::support::operator::pem;
use crate::support::{Daemon, Database, Node, State};

#[test]
fn nodes_agree_at_each_step_also_one_that_was_down_at_the_end() {
    let database = Database::fresh();
    let [one, two, Node { daemon, state: late, link: _link }] = Node::several(&database, "");
    database.put_key("accepted", "web1", pem(0));
    let secrets = |key, daemon: &Daemon| {
        let grant = sign_in("web1", key, daemon.address);
        (grant.aes, grant.session)
    };
    let [old, new] = &start(&one.state, "");
    let during = secrets(old, &one.daemon);
    for node in [&one.daemon, &two.daemon, &daemon] {
        assert_eq!(secrets(new, node), during);
    }
    assert_eq!(secrets(old, &two.daemon), during);
    secrets(new, &two.daemon);
    assert!(!database.dump().contains("PRIVATE KEY"));
    drop(daemon);

    assert_eq!(counts(&one.state), [0, 1, 0]);
    command(&two.state, "rekey finish -y").ok();
    let after = secrets(new, &one.daemon);
    assert!(after.0 != during.0 && after.1 != during.1);
    assert_eq!(secrets(new, &two.daemon), after);
    assert_eq!(secrets(new, &Daemon::start(&late)), after);
    command(&one.state, "fsck").ok();

    let stale = State::node(&database.url(), "");
    assert!(Daemon::refusal(&stale).contains("copy master.pem and master.pub"));
}

#[test]
fn a_node_takes_over_no_record_that_a_master_key_has_not_sealed() {
    let database = Database::fresh();
    let node = Node::start(&database, "");
    database.put_key("accepted", "web1", pem(0));
    let [old, _] = start(&node.state, "");
    database.sql(
        "UPDATE saltgate.fleet SET rekey_serial = 2, rekey = replace(replace(rekey, \
         '\"is_finished\":false', '\"is_finished\":true'), '\"serial\":1', '\"serial\":2')",
    );
    node.daemon.logged(&["was not written by saltgate"]);
    sign_in("web1", &old, node.daemon.address);
}

#[test]
fn a_host_of_another_fleet_leaves_the_databases_change_alone() {
    let (database, stray) = (Database::fresh(), State::in_memory(""));
    drop(Daemon::start(&stray));
    start(&stray, "");
    command(&stray, "rekey finish -y").ok();
    let node = Node::start(&database, "");
    let [_, new] = start(&node.state, "");
    stray.name_store(&database);
    assert!(Daemon::refusal(&stray).contains("another master key"));
    drop(node.daemon);
    database.put_key("accepted", "web1", pem(0));
    sign_in("web1", &new, Daemon::start(&node.state).address);
}
