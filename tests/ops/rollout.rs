//! What tells an operator whether it is safe to go on.

use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use super::doctor::{assert_finds, findings};
use super::{json, run};
use crate::front::mock::{Load, Rig, Site};
use crate::front::modes::master_says;
use crate::history::{diagnoses, ids, json_of, why};
use crate::support::enrolment::{offer, token};
use crate::support::operator::{key, pem, state_with};
use crate::support::{Daemon, Key, Minion, Reply, State, Wire, wait_until};

fn status(state: &State) -> Value {
    json(run("status", state, &[&"--json"]))
}

#[test]
fn shadow_mode_counts_its_comparisons_and_doctor_says_when_to_switch() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    ["web2", "web3"].iter().for_each(|id| site.enrol(id));
    let mut rig = site.run("mode = 'shadow'");
    let state = &rig.site.state;
    assert_eq!(rig.metric("mode{mode=shadow}") - rig.metric("mode{mode=answer}"), 1.0);
    let metrics = rig.daemon.monitor().scrape();
    let backends = metrics.iter().filter(|(name, _)| name.starts_with("saltgate_rsa_backend"));
    assert_eq!(backends.map(|(_, value)| value).sum::<f64>(), 1.0);

    (0..3).for_each(|_| master_says(&rig, &Minion::new("web1"), "aes", "key"));
    assert_finds(state, "shadow", &["do not switch", "(1, and 2 are needed)"]);
    master_says(&rig, &Minion::new("web2"), "aes", "key");
    run("doctor", state, &[]).says("safe to switch to answering: the master agreed on all 4");

    (0..2).for_each(|_| master_says(&rig, &Minion::new("new\x1b"), "aes", "key"));
    let named = "new\\u{1b}: the master said accepted, and saltgate would say pending";
    let text = run("status", state, &[]).ok().says("DISAGREES").says("6 sign-ins compared, 2 dis");
    assert_eq!(text.out.matches(named).count(), 1, "{text:?}");
    assert_finds(state, "shadow", &["do not switch", "2 of 6", named]);
    assert_eq!(rig.metric("shadow_comparisons_total"), 6.0);

    rig.reload("mode = 'shadow'");
    assert_eq!(status(state)["shadow"]["compared"], 0);
    rig.engine = None;
    let state = &rig.site.state;
    wait_until("the obstacle", || status(state)["shadow"]["obstacle"].is_string());
    assert_finds(state, "shadow", &["do not switch", "could not answer", "engine"]);
    rig.reload("");
    assert_eq!(status(state)["shadow"], Value::Null);
}

#[test]
fn accepted_minions_that_are_locked_out_are_shown_until_they_get_in() {
    let state = state_with(&["web1", "web2", "web3"].map(|id| ("accepted", id, 0)));
    let daemon = Daemon::start(&state);
    let old = |id, key| Minion { version: 2, ..Minion::with_key(id, Key::nth(key)) };
    for id in ["web1", "web2", "web3"] {
        assert!(Minion::new(id).sign_in(daemon.address).is_accepted());
    }
    Minion::new("web1").request().set("token", vec![7_u8; 256]).send_to(daemon.address);
    // Neither a stranger nor an impostor is an accepted minion.
    for minion in [old("web2", 0), old("web3", 1), old("stranger", 0)] {
        minion.sign_in(daemon.address);
    }
    assert_eq!(ids(&json_of("minions", &state, &["--locked-out"])), ["web1", "web2"]);
    assert_eq!(ids(&json_of("minions", &state, &["--outcome", "bad_token"])), ["web1"]);
    run("minions", &state, &[]).says("bad_token (locked out)");
    let text = run("status", &state, &[]).ok().says("LOCKED OUT").says("2 of the accepted");
    text.says("web1: it knows another master key").says("web2: its protocol version is too old");
    assert_finds(&state, "locked_out", &["problem", "locked out: 2", "web1"]);
    daemon.logged(&["web1", "another master key", "not about a join token"]);

    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
    key(&state, "-yd web2").ok();
    wait_until("the history", || status(&state)["locked_out"]["count"] == 0);
    assert_eq!(findings(&state, "locked_out"), [""; 0]);
}

#[test]
fn a_replace_token_clears_the_denied_copy_of_its_own_key_and_no_other() {
    let state = state_with(&[("accepted", "web1", 0), ("accepted", "web2", 0)]);
    let daemon = Daemon::start(&state);
    for (id, denied) in [("web1", 1), ("web2", 2)] {
        assert_eq!(Minion::with_key(id, Key::nth(denied)).sign_in(daemon.address), Reply::Refused);
        run("why", &state, &[&id]).says("minion exits").says("systemctl restart salt-minion");
        let replacing = offer(id, 1, token(&state, &format!("--replace {id}")));
        assert!(replacing.send_to(daemon.address).is_accepted());
    }
    assert_eq!(state.keys(), ["accepted/web1", "accepted/web2", "denied/web2"]);
}

#[test]
fn why_tells_a_minions_spent_use_from_a_spent_token() {
    let state = state_with(&[]);
    let (daemon, text) = (Daemon::start(&state), token(&state, "--uses 2"));
    let send = |id| offer(id, 0, &*text).send_to(daemon.address);
    assert!(send("web1").is_accepted() && send("web2").is_accepted());
    key(&state, "-yd web1").ok();
    state.settle();
    assert_eq!([send("web1"), send("web3")], [Reply::Pending, Reply::Pending]);
    run("why", &state, &[&"web1"]).says("this minion's one use").says("needs a new token");
    run("why", &state, &[&"web3"]).says("note: join token").says("is spent");
}

#[test]
fn why_names_a_master_that_is_down_and_explains_requests() {
    let mut rig = Rig::new(Wire::ZeroMq, "mode = 'pass'");
    rig.assert_relayed(&Load::from("web1", "_pillar").sealed());
    run("why", &rig.site.state, &[&"web1"]).says("\"request\" is no sign-in");
    rig.stop_master();
    let client = rig.send(&Minion::new("web1").request().bytes());
    wait_until("the sign-in", || rig.metric("relay_requests") > 0.0);
    drop(client);
    let state = &rig.site.state;
    wait_until("the diagnosis", || diagnoses(&why(state, "web1"))[0] == "master_silent");
    run("why", state, &[&"web1"]).says("the master was down");
}

#[test]
fn status_shows_the_events_that_a_stalled_bus_has_not_taken() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    let bus = UnixListener::bind(site.path("sock/master_event_pull.ipc")).unwrap();
    // Long ids fill the socket sooner.
    let id = "w".repeat(250);
    site.state.write(format!("pki/minions_rejected/{id}"), pem(0));
    let rig = site.run("");
    let (state, request) = (&rig.site.state, Minion::new(&id).request().bytes());
    let mut client = rig.connect();
    wait_until("a backlog", || {
        (0..50).for_each(|_| drop(client.exchange(&request)));
        status(state)["master"]["event_backlog"].as_i64() > Some(10)
    });
    drop(bus);
    wait_until("its end", || run("status", state, &[]).out.contains("Events      0 waiting"));
}

crate::support::also_on_postgres![
    accepted_minions_that_are_locked_out_are_shown_until_they_get_in,
    a_replace_token_clears_the_denied_copy_of_its_own_key_and_no_other,
    why_tells_a_minions_spent_use_from_a_spent_token,
];
