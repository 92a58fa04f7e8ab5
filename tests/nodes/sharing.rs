//! What all nodes agree on.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::TRUST;
use crate::support::operator::{key, pem};
use crate::support::{
    Client, Daemon, Database, Grant, Key, Minion, Node, Reply, Wire, wait_for, wait_until,
};

fn grant(node: &Node, id: &str) -> Grant {
    wait_for("a grant", || match Minion::new(id).sign_in(node.daemon.address) {
        Reply::Accepted(grant) => Some(grant),
        _ => None,
    })
}

#[test]
fn all_nodes_hand_out_the_same_keys_across_restarts_and_a_dump_holds_none() {
    let database = Database::fresh();
    let [one, mut other] = Node::several(&database, "auto_accept = true");
    let first = grant(&one, "web1");
    assert_eq!(grant(&other, "web1"), first);
    drop(other.daemon);
    other.daemon = Daemon::start(&other.state);
    assert_eq!(grant(&other, "web1"), first);
    assert_ne!(grant(&other, "web2").session, first.session);

    let elsewhere = grant(&Node::start(&Database::fresh(), "auto_accept = true"), "web1");
    assert!(elsewhere.aes != first.aes && elsewhere.session != first.session);
    let dump = database.dump();
    assert!(dump.contains("web1"));
    for secret in [first.aes, first.session] {
        let raw = BASE64_STANDARD.decode(&secret).unwrap();
        let mut parts = raw.chunks(8).chain(secret.chunks(16)).map(hex::encode);
        assert!(!parts.any(|part| dump.contains(&part)));
        assert!(!dump.contains(str::from_utf8(&secret[..16]).unwrap()));
    }
}

#[test]
fn a_revocation_brings_one_rotation_whose_key_the_revoked_minion_never_gets() {
    let database = Database::fresh();
    let nodes: [_; 3] = Node::several(&database, "");
    ["stays", "goes"].into_iter().for_each(|id| database.put_key("accepted", id, pem(0)));
    let before = nodes.each_ref().map(|node| grant(node, "goes").aes);
    // This one hears nothing, and may go on for a second with what it knows.
    nodes[2].link.freeze();
    key(&nodes[0].state, "-d goes -y").ok();
    for node in nodes.iter().chain(&nodes[2..]) {
        if let Reply::Accepted(grant) = Minion::new("goes").sign_in(node.daemon.address) {
            assert_eq!(grant.aes, before[0]);
        }
    }
    std::thread::sleep(TRUST);
    assert!(!nodes.iter().any(|it| Minion::new("goes").sign_in(it.daemon.address).is_accepted()));

    nodes[2].link.mend();
    wait_until("the rotation", || nodes.iter().all(|node| grant(node, "stays").aes != before[0]));
    let after = nodes.each_ref().map(|node| grant(node, "stays").aes);
    assert!(after[0] == after[1] && after[1] == after[2]);
    let lines = crate::support::saltgate("audit", &nodes[1].state).arg("--json").output().unwrap();
    assert_eq!(String::from_utf8(lines.stdout).unwrap().matches("\"rotation\"").count(), 1);
}

#[test]
fn of_rivals_for_one_id_on_two_nodes_exactly_one_wins_and_the_cap_holds_across_nodes() {
    let database = Database::fresh();
    let nodes: [_; 2] = Node::several(&database, "auto_accept = true\nmax_accepted_keys = 15");
    let race = |ids: [&str; 2]| {
        let requests = [0, 1].map(|n| Minion::with_key(ids[n], Key::nth(n)).request());
        let mut clients =
            nodes.each_ref().map(|it| Client::connect(it.daemon.address, Wire::ZeroMq));
        (0..2).for_each(|n| clients[n].send(&requests[n].bytes()).unwrap());
        let replies = [0, 1].map(|n| requests[n].read(&clients[n].receive().unwrap()));
        let winner = replies.iter().position(Reply::is_accepted).unwrap();
        assert_eq!(database.key_text("accepted", ids[winner]), pem(winner).trim());
        replies[1 - winner].clone()
    };
    for round in 0..14 {
        assert_eq!(race([&*format!("web{round}"); 2]), Reply::Refused);
    }
    assert_eq!(race(["last", "too many"]), Reply::Ret("full".into()));
    let accepted = |node: &Node| node.daemon.monitor().scrape()["saltgate_keys{state=accepted}"];
    wait_until("the count", || nodes.iter().all(|node| accepted(node) == 15.0));
}

#[test]
fn a_warm_sign_in_makes_no_query() {
    const ROUNDS: usize = 150;
    let node = Node::start(&Database::fresh(), "auto_accept = true\nhistory = false");
    let [known, denied] = [0, 1].map(|number| Minion::with_key("web1", Key::nth(number)).request());
    for request in [&known, &denied, &denied] {
        request.send_to(node.daemon.address);
    }
    let mut client = Client::connect(node.daemon.address, Wire::ZeroMq);
    let (before, start) = (node.link.queries(), std::time::Instant::now());
    for request in [known.bytes(), denied.bytes()].iter().cycle().take(2 * ROUNDS) {
        client.exchange(request);
    }
    // The node asks for news four times a second, whatever else happens.
    let polls = usize::try_from(start.elapsed().as_millis() / 250).unwrap() + 8;
    assert!(node.link.queries() - before <= polls, "{}", node.link.queries() - before);
    assert!(polls < ROUNDS, "too slow to show anything");
}

#[test]
fn a_node_that_is_further_behind_than_the_list_of_changes_forgets_all() {
    let database = Database::fresh();
    let node = Node::start(&database, "");
    database.put_key("accepted", "web1", pem(0));
    grant(&node, "web1");
    database.sql("DELETE FROM saltgate.keys; DELETE FROM saltgate.changes");
    std::thread::sleep(TRUST);
    assert_eq!(Minion::new("web1").sign_in(node.daemon.address), Reply::Pending);
}

#[test]
fn a_damaged_row_means_retry_and_is_kept_and_named() {
    let database = Database::fresh();
    let node = Node::start(&database, "auto_accept = true");
    database.put_key("accepted", "web\x1b1", &pem(0)[..200]);
    assert_eq!(Minion::new("web\x1b1").sign_in(node.daemon.address), Reply::Pending);
    assert!(!node.daemon.logged(&["retry", "the accepted key of web"]).contains('\x1b'));
    assert_eq!(database.key_text("accepted", "web\x1b1"), pem(0)[..200]);
}
