use rustix::process::Signal;
use serde_json::{Value, json};

use super::{UNRULY, UNRULY_SHOWN, json, run};
use crate::front::mock::{Rig, clear};
use crate::support::operator::{fingerprint, pem, put_unusable_files, state_with};
use crate::support::{Client, Daemon, Minion, Reply, State, Wire, wait_for, wait_until};

fn status(state: &State) -> Value {
    json(run("status", state, &[&"--json"]))
}

#[test]
fn it_shows_rate_latency_sources_and_where_pending_keys_came_from() {
    let state = state_with(&[("accepted", "web1", 0), ("rejected", "old", 1)]);
    let daemon = Daemon::start(&state);
    let mut noisy = Client::connect_from([127, 0, 0, 2].into(), daemon.address, Wire::Tcp);
    for id in ["web9", "web9", UNRULY] {
        assert_eq!(Minion::new(id).request().send_on(&mut noisy), Reply::Pending);
    }
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());

    let now = wait_for("the second to end", || {
        let now = status(&state);
        let seconds = now["last_minute"].as_array().unwrap().iter();
        (seconds.map(|count| count.as_u64().unwrap()).sum::<u64>() == 4).then_some(now)
    });
    assert_eq!((&now["pid"], &now["listen"]), (&json!(daemon.pid()), &json!([daemon.address])));
    assert_eq!([&now["sign_ins"]["pending"], &now["sign_ins"]["accepted"]], [3, 1]);
    assert_eq!(now["keys"], json!({"accepted": 1, "pending": 2, "rejected": 1, "denied": 0}));
    assert_eq!([&now["master"], &now["obstacle"]], [&Value::Null; 2]);
    assert!(now["per_second"]["accepted"].as_f64() > Some(0.0), "{now}");
    assert!(now["latency_seconds"]["p50"].as_f64() > Some(0.0), "{now}");
    let sources = json!([
        {"address": "127.0.0.2", "sign_ins": 3, "unaccepted": 3},
        {"address": "127.0.0.1", "sign_ins": 1, "unaccepted": 0},
    ]);
    // Once in 2048 runs the two share a slot, and the quieter one goes unseen.
    assert!(now["sources"] == sources || now["sources"] == json!([sources[0]]), "{now}");
    let newest = ["id", "address", "fingerprint"].map(|field| now["pending"][0][field].as_str());
    assert_eq!(newest, [UNRULY, "127.0.0.2", &fingerprint(pem(0))].map(Some));

    let text = run("status", &state, &[]).ok().says("1 accepted, 2 pending, 1 rejected");
    text.says(&format!("{UNRULY_SHOWN} from 127.0.0.2\n")).says("127.0.0.2: 3 lately, 3 not");
}

#[test]
fn odd_files_and_a_crowd_of_pending_keys_give_a_short_reply() {
    let state = state_with(&[]);
    for number in 0..30 {
        state.put_key("pending", &format!("web{number}"), pem(0));
    }
    put_unusable_files(|id| state.key_path("pending", id));
    let _daemon = Daemon::start(&state);
    let now = status(&state);
    assert_eq!(now["keys"]["pending"], 38);
    let named = now["pending"].as_array().unwrap();
    assert_eq!(named.len(), 20);
    assert!(named.iter().any(|key| key["id"] == "fifo" && key["fingerprint"].is_null()), "{now}");
}

#[test]
fn it_fails_unless_a_daemon_is_ready() {
    let state = state_with(&[]);
    run("status", &state, &[]).fails_with("no saltgate is serving");
    let mut daemon = Daemon::start(&state);
    std::fs::remove_dir_all(state.dir().join("keys")).unwrap();
    run("status", &state, &[]).fails_with("not ready: the key store cannot be read");
    daemon.signal(Signal::KILL);
    daemon.wait();
    run("status", &state, &[&"--json"]).fails_with("no saltgate is serving");
}

#[test]
fn in_front_of_a_master_it_shows_the_relay_and_who_answers() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    assert_eq!(Minion::new("web9").sign_in(rig.address()), Reply::Pending);
    let (_client, _taken) = (rig.send(&clear("ping")), rig.next());
    let now = status(&rig.site.state);
    let master = json!({
        "address": rig.site.master.address, "salt_config": rig.site.path("etc"),
        "unreachable": false, "requests": 1, "passing": null, "left": [],
        "event_backlog": now["master"]["event_backlog"].as_i64().unwrap(),
    });
    assert_eq!((&now["master"], &now["keys"]["accepted"]), (&master, &json!(1)));
    assert_eq!(now["pending"][0]["id"], "web9");

    rig.engine = None;
    let says = |part| run("status", &rig.site.state, &[]).out.contains(part);
    wait_until("the reason", || says("it gets sign-ins: the engine does not answer"));
    rig.reload("mode = 'pass'");
    assert!(says("it gets sign-ins: the mode is pass"));
}
