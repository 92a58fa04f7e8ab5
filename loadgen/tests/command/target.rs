//! Runs against a server that outlives them.

use tokio::net::TcpSocket;

use crate::support::{Server, loadgen};

#[test]
fn a_seed_brings_the_same_fleet_back_and_the_advice_removes_it() {
    let server = Server::start("--auto-accept");
    let seed = server.load("--minions 6").json(0)["seed"].clone();
    let again = format!("--minions 6 --seed {seed} --scenario rotation --enrolled");
    assert_eq!(server.load(&again).json(0)["verified"], 6);
    let ran = server.load(&format!("{again} --master-pub {}", server.master_pub()));
    assert_eq!(ran.json(0)["verified"], 6);
    assert_eq!(server.accepted_keys(), 6);

    assert_ne!(server.load("--minions 1").json(0)["seed"], seed);
    assert!(ran.stderr.contains("share their primes") && ran.stderr.contains("salt-key -y -d"));
    let (_, advised) = ran.stderr.split_once("saltgate key --state-dir DIR").unwrap();
    server.key(&advised.replace('\'', ""));
    assert_eq!(server.accepted_keys(), 1);
}

#[test]
fn pending_keys_time_out_with_a_remedy_and_rejected_ones_give_up() {
    let server = Server::start("");
    let ran = server.load("--minions 3 --seed 1 --timeout 3");
    let report = ran.json(1);
    assert!(report["ended"] == "timeout" && report["signed_in"] == 0);
    assert!(report["failures"]["pending"].as_u64() > Some(0) && report["latency_ms"].is_null());
    assert!(ran.stderr.contains("leaves keys pending") && ran.stderr.contains("salt-key -y -a"));

    let report = server.load("--minions 3 --seed 1 --timeout 0.5 --scenario rotation").json(1);
    assert!(report["ended"] == "enrolment-failed" && report["requests"] == 0);

    server.key("-y -r *-000000");
    server.key("-y -A");
    let report = server.load("--minions 3 --seed 1").json(1);
    assert_eq!(report["ended"], "gave-up");
    assert_eq!([&report["signed_in"], &report["failures"]["refused"]], [2, 1]);
}

#[test]
fn another_masters_key_lets_nobody_in() {
    let (server, other) = (Server::start("--auto-accept"), Server::start(""));
    let ran = server.load(&format!("--minions 1 --timeout 3 --master-pub {}", other.master_pub()));
    assert!(ran.json(1)["failures"]["master_key_changed"].as_u64() > Some(0));
}

#[test]
fn a_dead_target_is_named_at_once() {
    // Bound but not listening, so the port is ours and refuses connections.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let ran = loadgen(&format!("--json --target {address}"));
    let report = ran.json(1);
    assert!(report["ended"] == "unreachable" && report["signed_in"] == 0);
    assert!(ran.stderr.contains(&format!("cannot reach {address}")));
    assert!(!ran.stderr.contains("delete"));
}
