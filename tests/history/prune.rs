//! `saltgate prune` takes only what it has watched stay away.

use std::io::Read;

use rustix::process::Signal;
use serde_json::json;

use super::{HOSTILE, assert_inert, audit_lines, ids, json_of, pretend_watched, run};
use crate::support::operator::{Ran, pem, start, state_with};
use crate::support::{Daemon, Key, Minion, State, saltgate};

fn unseen(state: &State, flags: &[&str]) -> Vec<String> {
    ids(&json_of("prune", state, flags)["unseen"])
}

#[test]
fn it_shows_asks_and_takes_a_never_seen_minion_only_with_the_flag() {
    let names = [HOSTILE, "back", "direct", "failing", "impersonated"];
    let state = state_with(&names.map(|id| ("accepted", id, 0)));
    state.put_key("rejected", "banned", pem(0));
    state.put_key("accepted", "reserved", "no key");
    let mut daemon = Daemon::start(&state);
    for id in [HOSTILE, "back", "failing"] {
        assert!(Minion::new(id).sign_in(daemon.address).is_accepted());
    }
    Minion::with_key("impersonated", Key::nth(1)).sign_in(daemon.address);
    daemon.signal(Signal::TERM);
    daemon.wait();
    run("prune", &state, &["--unseen", "90d", "-y"]).ok().says("watching for only");

    // A hundred days go by, and in the last of them one minion tries and fails.
    pretend_watched(&state, &[(0, 100)]);
    let database = super::database(&state);
    let row = "'failing', '10.0.0.1', 'too_old', x'', 0, 0, (SELECT max(end) FROM watches), 1, 'tcp', 2, NULL";
    database.execute(&format!("INSERT INTO sightings VALUES ({row})"), []).unwrap();
    let before = state.keys();
    assert_eq!(unseen(&state, &["--unseen", "90d"]), [HOSTILE, "back"]);
    let with_flag = unseen(&state, &["--unseen", "90d", "--include-never-seen"]);
    assert_eq!(with_flag, [HOSTILE, "back", "direct", "impersonated"]);
    assert_eq!(unseen(&state, &["--unseen", "101d", "--include-never-seen"]), [""; 0]);
    let prune = || start(saltgate("prune", &state).args(["--unseen", "90d"]));
    for answer in ["", "\n", "n\n"] {
        assert_inert(&Ran::answered(prune(), answer).ok().says("back").says("never seen: 2"));
    }
    assert_eq!(state.keys(), before);

    // One comes back while the question is open.
    let mut asking = prune();
    let mut shown =
        std::io::BufReader::new(asking.stdout.as_mut().unwrap()).bytes().map(Result::unwrap);
    assert!(shown.any(|byte| byte == b'?'));
    database
        .execute("UPDATE sightings SET last = (SELECT max(end) FROM watches) WHERE id = 'back'", [])
        .unwrap();
    assert_inert(&Ran::answered(asking, "y\n").ok().says("deleted"));
    assert_eq!(state.keys(), before[1..]);
    let last = audit_lines(&state.dir(), "operators").pop().unwrap();
    assert_eq!([&last["id"], &last["via"]], [HOSTILE, "saltgate prune"]);
    assert!(state.dir().join("rotate").metadata().unwrap().len() > 0);

    let done = json_of("prune", &state, &["--unseen", "90d", "--include-never-seen", "-y", "d*"]);
    assert_eq!(done["deleted"], json!(["direct"]));
}

#[test]
fn time_counts_only_while_the_daemon_ran_and_since_the_key_was_accepted() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let mut daemon = Daemon::start(&state);
    Minion::new("web1").sign_in(daemon.address);
    daemon.signal(Signal::TERM);
    daemon.wait();
    for (days, expected) in
        [(&[(0, 10), (300, 379)][..], 0), (&[(0, 10), (300, 381)], 1), (&[(-400, 89)], 0)]
    {
        pretend_watched(&state, days);
        assert_eq!(unseen(&state, &["--unseen", "90d"]).len(), expected, "{days:?}");
    }
    // It was last seen long ago, but its key has just been accepted again.
    super::database(&state).execute("UPDATE sightings SET first = 0, last = 0", []).unwrap();
    assert_eq!(unseen(&state, &["--unseen", "90d", "--include-never-seen"]).len(), 0);
}

#[test]
fn a_running_daemon_is_asked_first_and_without_its_history_nothing_goes() {
    let state = state_with(&[("accepted", "gone", 0), ("accepted", "here", 0)]);
    let daemon = Daemon::start(&state);
    assert!(
        ["gone", "here"].iter().all(|id| Minion::new(id).sign_in(daemon.address).is_accepted())
    );
    // As if `here` had never come, and the next hundred days had been watched.
    assert_eq!(unseen(&state, &["--unseen", "90d"]), [""; 0]);
    let database = super::database(&state);
    database.execute("DELETE FROM sightings WHERE id = 'here'", []).unwrap();
    let watch =
        "INSERT INTO watches SELECT max(end) + 3600000000, max(end) + 8640000000000 FROM watches";
    database.execute(watch, []).unwrap();
    assert_eq!(unseen(&state, &["--unseen", "90d"]), ["gone"]);
    // Only minions that were seen are listed, so the command knows of this sign-in at once.
    Minion::new("here").sign_in(daemon.address);
    assert_eq!(unseen(&state, &["--unseen", "90d"]), ["gone", "here"]);
    drop(daemon);

    state.configure("history = false");
    let _daemon = Daemon::start(&state);
    run("prune", &state, &["--unseen", "1s", "-y"]).fails_with("history = false");
    assert_eq!(state.keys().len(), 2);
}
