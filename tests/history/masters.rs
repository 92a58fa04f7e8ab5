//! `saltgate prune` needs evidence from every master that a minion may use.

use std::time::UNIX_EPOCH;

use serde_json::json;

use super::{database, ids, json_of, pretend_watched, run};
use crate::front::mock::{Master, Rig, Site};
use crate::support::operator::{pem, state_with};
use crate::support::{Daemon, Key, Minion, State, Wire, wait_until};

fn now() -> i64 {
    UNIX_EPOCH.elapsed().unwrap().as_micros().try_into().unwrap()
}

/// A master that has seen `ids` sign in, and whose saltgate has then watched on these days.
fn master_that_saw(ids: &[&str], days: &[(i64, i64)]) -> Site {
    let site = Site::new(Wire::ZeroMq, json!({}));
    ["alive", "gone"].iter().for_each(|id| site.enrol(id));
    let mut rig = site.run("");
    ids.iter().for_each(|id| drop(Minion::new(id).sign_in(rig.address())));
    rig.stop_daemon();
    pretend_watched(&rig.site.state, days);
    rig.site
}

/// Saves `text` on `site`, and gives the flag that names it.
fn give(site: &Site, name: &str, text: impl AsRef<[u8]>) -> String {
    site.state.write(name, text);
    format!("--other-master={}", site.path(name).display())
}

fn export(site: &Site) -> String {
    run("prune", &site.state, &["--export"]).ok().out
}

fn unseen(site: &Site, masters: &[&str]) -> Vec<String> {
    ids(&json_of("prune", &site.state, &[&["--unseen", "90d"], masters].concat())["unseen"])
}

#[test]
fn only_a_minion_that_all_masters_watched_stay_away_is_deleted() {
    let here = master_that_saw(&["alive", "gone"], &[(0, 200)]);
    let refusal = run("prune", &here.state, &["--unseen", "90d", "-y"]);
    refusal.fails_with("--unseen 90d --only-master\n");
    assert_eq!(unseen(&here, &["--only-master"]), ["alive", "gone"]);

    let other = master_that_saw(&["alive"], &[(0, 50), (60, 150)]);
    let day_100 = now() + 100 * 86_400_000_000;
    database(&other.state).execute("UPDATE sightings SET last = ?1", [day_100]).unwrap();
    let saved = format!("\u{feff}{}\r\n", export(&other).replace('\n', "\r\n"));
    let second = give(&here, "second.json", saved);
    assert_eq!(unseen(&here, &[&second]), ["gone"]);

    // Each two of them have watched for long enough, but not all three at once.
    let third = give(&here, "third.json", export(&master_that_saw(&[], &[(70, 200)])));
    assert_eq!(unseen(&here, &[&third]), ["alive", "gone"]);
    run("prune", &here.state, &["--unseen", "90d", "-y", &second, &third])
        .ok()
        .says("on all masters at once");

    let _engine = here.engine("3007.17");
    let done = json_of("prune", &here.state, &["--unseen", "90d", "-y", &second]);
    assert_eq!(done["deleted"], json!(["gone"]));
    assert!(here.path("pki/minions/alive").exists());
}

#[test]
fn an_export_of_format_1_is_read_and_one_that_proves_nothing_is_refused() {
    let here = master_that_saw(&["alive", "gone"], &[(0, 100)]);
    let old = include_str!("../fixtures/sightings-1/salt2.json");
    let new = old.replace("1234567890000000", &now().to_string());
    let good = give(&here, "good.json", &new);
    assert_eq!(unseen(&here, &[&good]), ["gone"]);
    for (text, cause) in [
        (old, "over an hour old"),
        (&new, "given twice"),
        (&export(&here), "is of this master"),
        (&new[..new.len() - 9], "cut short"),
        (&new.replace("sightings 1", "sightings 2"), "use a newer saltgate"),
        (&new.replace("]]", "], [1, 2]]"), "out of order"),
    ] {
        let (bad, flags) = (give(&here, "bad.json", text), ["--unseen", "90d", "-y"]);
        let masters = if text == old { vec![&*bad] } else { vec![&*good, &bad] };
        run("prune", &here.state, &[&flags[..], &masters].concat()).fails_with(cause);
    }
    assert!(here.path("pki/minions/gone").exists());
}

#[test]
fn alone_it_asks_for_the_masters_once_the_master_key_is_shared() {
    let exported = state_with(&[]);
    drop(Daemon::start(&exported));
    run("prune", &exported, &["--unseen", "90d"]).ok();
    let pki = exported.path("pki");
    run("export", &exported, &[pki.to_str().unwrap()]).ok();
    let imported = State::empty();
    run("import", &imported, &[pki.to_str().unwrap()]).ok();
    let signed = state_with(&[("accepted", "web1", 0)]);
    signed.write("state/master_sign.pem", &Key::nth(1).private_pem);
    for state in [exported, imported, signed] {
        run("prune", &state, &["--unseen", "90d"]).fails_with("which masters there are");
        run("prune", &state, &["--unseen", "90d", "--only-master"]).ok();
    }
}

/// Has the daemon write its history, and says whether `moment` is watched.
fn is_watched(state: &State, moment: i64) -> bool {
    run("minions", state, &[]).ok();
    let query = "SELECT EXISTS (SELECT 1 FROM watches WHERE start < ?1 AND ?1 < end)";
    database(state).query_row(query, [moment], |row| row.get(0)).unwrap()
}

fn assert_watched_only_while_up(state: &State, master: &mut Master) {
    wait_until("a watch", || is_watched(state, now()));
    master.stop();
    wait_until("the watch to end", || !is_watched(state, now()));
    let down =
        Vec::from_iter((0..20).map(|_| now()).inspect(|&it| assert!(!is_watched(state, it))));
    let rows = database(state).query_row("SELECT count(*) FROM watches", [], |row| row.get(0));
    assert!(rows.is_ok_and(|rows: u32| rows < 5), "a gap pushes out watched time");
    master.start();
    wait_until("a new watch", || is_watched(state, now()));
    assert!(!down.into_iter().any(|moment| is_watched(state, moment)));
}

#[test]
fn time_in_which_the_master_was_down_is_not_watched() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    assert_watched_only_while_up(&rig.site.state, &mut rig.site.master);

    let mut upstream = Master::reserve(Wire::ZeroMq);
    upstream.start();
    let state = State::in_memory(&format!("upstream = '{}'", upstream.address));
    state.put_key("accepted", "web1", pem(0));
    let _daemon = Daemon::start(&state);
    assert_watched_only_while_up(&state, &mut upstream);
}
