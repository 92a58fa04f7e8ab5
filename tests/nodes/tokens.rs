//! Join tokens that several nodes share. `enrolment::tokens` has the rules of both stores.

use std::sync::{Arc, OnceLock};

use tokio_postgres::NoTls;

use crate::support::enrolment::{command, http_hook, offer, token, tokens};
use crate::support::operator::key;
use crate::support::{Client, Daemon, Database, Minion, Node, Reply, State, Wire, wait_until};

#[test]
fn each_use_is_spent_once_across_nodes_and_never_comes_back() {
    let database = Database::fresh();
    let nodes = Node::several::<3>(&database, "");
    let state = &nodes[0].state;
    for uses in [1, 7] {
        let token = token(state, &format!("--uses {uses}"));
        let id = |n| format!("m{uses}-{n}");
        let requests = Vec::from_iter((0..60).map(|n| offer(&id(n), 0, &*token)));
        let address = |n: usize| nodes[n % 3].daemon.address;
        let mut clients = Vec::from_iter((0..60).map(|n| Client::connect(address(n), Wire::Tcp)));
        (0..60).for_each(|n| clients[n].send(&requests[n].bytes()).unwrap());
        let mut won = |n: usize| requests[n].read(&clients[n].receive().unwrap()).is_accepted();
        let winners = Vec::from_iter((0..60).filter(|&n| won(n)));
        assert_eq!(winners.len(), uses);
        assert_eq!(tokens(state).last().unwrap()["used"], uses);

        let (n, again) = (winners[0], &requests[winners[0]]);
        assert!((0..3).all(|node| again.send_to(address(node)).is_accepted()));
        key(state, &format!("-d {} -y", id(n))).ok();
        wait_until("the deletion", || again.send_to(address(n + 1)) == Reply::Pending);
        assert!(!database.dump().contains(&token[4..20]));
    }
    assert_eq!(state.listed_keys().iter().filter(|key| key.starts_with("accepted/")).count(), 6);
    assert_eq!(command(state, "audit").ok().out.matches(" action=use ").count(), 8);
}

#[test]
fn a_token_that_is_revoked_after_its_check_admits_nobody() {
    let (database, later) = (Database::fresh(), Arc::new(OnceLock::<(State, String)>::new()));
    let known = Arc::clone(&later);
    let hook = http_hook(4, None, move |_, question| {
        let (state, token) = known.get().unwrap();
        if question["token"].is_string() {
            command(state, &format!("token revoke {token}")).ok();
        }
    });
    let settings = format!("[hook]\nurl = 'http://{hook}'\ntimeout_ms = 3000");
    let state = State::node(&database.url(), &settings);
    let (daemon, secret) = (Daemon::start(&state), token(&state, ""));
    let (state, secret) = later.get_or_init(|| (state, secret));
    assert_eq!(offer("web1", 0, &**secret).send_to(daemon.address), Reply::Pending);
    daemon.logged(&["web1", "unknown or revoked"]);
    assert_eq!(state.listed_keys(), ["pending/web1"]);
}

#[test]
fn a_known_minions_token_is_not_looked_up_and_a_failed_lookup_stores_nothing() {
    let database = Database::fresh();
    let Node { daemon, state, link } = &Node::start(&database, "auto_accept = true");
    let token = token(state, "--uses 2");
    let known = offer("web1", 0, &*token);
    assert!((0..2).all(|_| known.send_to(daemon.address).is_accepted()));
    let before = link.queries();
    assert!((0..300).all(|_| known.send_to(daemon.address).is_accepted()));
    // The node's own heartbeat goes on meanwhile.
    assert!(link.queries() - before < 300);

    database.sql("ALTER TABLE saltgate.tokens RENAME record TO away");
    assert!(known.send_to(daemon.address).is_accepted());
    assert_eq!(offer("web2", 0, &*token).send_to(daemon.address), Reply::Pending);
    assert_eq!(state.listed_keys(), ["accepted/web1"]);
    database.sql("ALTER TABLE saltgate.tokens RENAME away TO record");
    assert!(offer("web2", 0, &*token).send_to(daemon.address).is_accepted());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_flood_of_wrong_tokens_holds_one_connection() {
    let database = Database::fresh();
    let Node { daemon, state, link: _link } = &Node::start(&database, "");
    let good = offer("good", 0, token(state, ""));
    let (locker, connection) = tokio_postgres::connect(&database.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    locker.batch_execute("BEGIN; LOCK saltgate.tokens").await.unwrap();
    let send = |n| {
        let mut client = Client::connect(daemon.address, Wire::Tcp);
        client.send(&offer(&format!("m{n}"), 0, format!("sgt_{n}")).bytes()).unwrap();
        client
    };
    let _flood = Vec::from_iter((0..40).map(send));
    let waiting = "SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'";
    wait_until("a lookup", || database.sql(waiting) != "0");
    assert_eq!(Minion::new("plain").sign_in(daemon.address), Reply::Pending);
    assert_eq!(database.sql("SELECT count(*) FROM saltgate.keys WHERE id = 'plain'"), "1");
    assert_eq!(database.sql(waiting), "1");
    locker.batch_execute("ROLLBACK").await.unwrap();
    assert!(good.send_to(daemon.address).is_accepted());
}

#[test]
fn tokens_are_bounded_in_number_and_swept() {
    let database = Database::fresh();
    let state = State::node(&database.url(), "");
    token(&state, "");
    let count = || database.sql("SELECT count(*) FROM saltgate.tokens");
    database.sql(
        "INSERT INTO saltgate.tokens SELECT to_hex(n), record, expires
        FROM saltgate.tokens, generate_series(1, 9999) AS n",
    );
    command(&state, "token create").fails_with("10000 live tokens");
    let expire = "UPDATE saltgate.tokens SET expires = expires - 7200000 WHERE length(name) = 1";
    database.sql(expire);
    token(&state, "");
    assert_eq!(count(), "9986");
    database.sql("UPDATE saltgate.tokens SET expires = 0 WHERE length(name) < 16");
    token(&state, "");
    assert_eq!(count(), "3");
}
