//! A key that goes away is followed by one request for a rotation.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;

use super::mock::{MASTER_ID, Rig, SESSION, Site};
use crate::support::operator::{pem, snapshot};
use crate::support::{Daemon, Wire, pem_with, wait_until};

const KEY: &str = "pki/minions/web1";
const RECORD: &str = "state/accepted.keys";
const REQUEST: &str = "cache/.dfn";

/// A name, the master's `rotate_aes_key`, saltgate's settings, and what happens to the keys.
type Case = (&'static str, bool, &'static str, fn(&Site));

/// Runs the cases side by side, since each takes seconds of waiting.
fn start(cases: &[Case]) -> Vec<(&'static str, Rig)> {
    let run = |&(name, rotates, settings, _): &Case| {
        (name, Site::new(Wire::ZeroMq, json!({"rotate_aes_key": rotates})).run(settings))
    };
    let rigs: Vec<_> = cases.iter().map(run).collect();
    for ((_, rig), (.., act)) in rigs.iter().zip(cases) {
        // One query at the start, and then a whole tick.
        wait_until("the keys to be watched", || rig.engine().queries() >= 3);
        act(&rig.site);
    }
    rigs
}

fn remove(site: &Site, name: &str) {
    fs::remove_file(site.path(name)).unwrap();
}

fn rename(site: &Site, from: &str, to: &str) {
    fs::rename(site.path(from), site.path(to)).unwrap();
}

fn leave_request(site: &Site, id: &str) {
    site.state.write("request", id);
    site.state.chmod("request", 0o400);
    rename(site, "request", REQUEST);
}

fn is_valid(request: &Path) -> bool {
    request.metadata().is_ok_and(|file| file.mode() == 0o100_400)
        && fs::read_to_string(request).unwrap() == MASTER_ID
}

#[test]
fn a_key_that_goes_by_any_route_is_followed_by_a_request() {
    let rigs = start(&[
        ("deleted", true, "", |site| remove(site, KEY)),
        ("rejected", true, "", |site| rename(site, KEY, "pki/minions_rejected/web1")),
        ("renamed over", true, "", |site| drop(site.state.write(KEY, pem(1)))),
        ("overwritten", true, "", |site| fs::write(site.path(KEY), pem(1)).unwrap()),
        ("emptied", true, "", |site| fs::write(site.path(KEY), "").unwrap()),
        ("folder moved", true, "", |site| rename(site, "pki/minions", "pki/old")),
        ("folder deleted", true, "", |site| fs::remove_dir_all(site.path("pki/minions")).unwrap()),
        ("gone at once", true, "", |site| {
            site.state.write("cache/sessions/brief", SESSION);
            site.state.write("pki/minions/brief", pem(1));
            remove(site, "pki/minions/brief");
        }),
        ("after a rotation", true, "", |site| {
            leave_request(site, MASTER_ID);
            remove(site, REQUEST);
            remove(site, KEY);
        }),
        ("behind a request that the master ignores", true, "", |site| {
            leave_request(site, "old_name");
            remove(site, KEY);
        }),
    ]);
    for (name, rig) in rigs {
        wait_until(name, || is_valid(&rig.site.path(REQUEST)));
    }
}

#[test]
fn no_request_is_made_without_need() {
    let rigs = start(&[
        ("rotate_aes_key is off", false, "", |site| remove(site, KEY)),
        ("shadow mode", true, "mode = 'shadow'", |site| remove(site, KEY)),
        ("one is pending", true, "", |site| {
            leave_request(site, MASTER_ID);
            remove(site, KEY);
        }),
        ("one has happened", true, "", |site| {
            leave_request(site, MASTER_ID);
            remove(site, KEY);
            remove(site, REQUEST);
        }),
        ("the same key again", true, "", |site| drop(site.state.write(KEY, pem(0).trim()))),
        ("accepted as 3008 does it", true, "", |site| {
            site.state.write("pki/minions/tmpab12", pem(1));
            rename(site, "pki/minions/tmpab12", "pki/minions/web2");
        }),
        ("a pending key went", true, "", |site| {
            site.state.write("pki/minions_pre/web2", pem(1));
            remove(site, "pki/minions_pre/web2");
        }),
    ]);
    for (name, mut rig) in rigs {
        // A stopping daemon asks at once for whatever is owed.
        rig.stop_daemon();
        assert_eq!(rig.site.path(REQUEST).exists(), name == "one is pending", "{name}");
        assert!(!rig.daemon.log().contains("new publish key"), "{name}");
    }
}

#[test]
fn a_stop_does_not_forget_a_rotation() {
    let (_, mut rig) = start(&[("", true, "", |site| remove(site, KEY))]).remove(0);
    rig.stop_daemon();
    assert!(is_valid(&rig.site.path(REQUEST)));
}

#[test]
fn a_request_that_cannot_be_written_stays_owed_and_is_made_once() {
    let block: fn(&Site) = |site| {
        fs::create_dir(site.path(REQUEST)).unwrap();
        remove(site, KEY);
    };
    let (_, mut rig) = start(&[("", true, "", block)]).remove(0);
    rig.daemon.logged(&["cannot rotate after keys are removed"]);
    rename(&rig.site, REQUEST, "aside");
    wait_until("the request", || is_valid(&rig.site.path(REQUEST)));
    assert_eq!(snapshot(&rig.site.path("cache/.saltgate-staging")).len(), 1);
    remove(&rig.site, REQUEST);
    rig.stop_daemon();
    assert!(!rig.site.path(REQUEST).exists());
}

/// Acts while the daemon is stopped, and says whether its next run asked for a rotation.
fn asks_after(rig: &mut Rig, act: impl FnOnce(&Site)) -> bool {
    act(&rig.site);
    rig.daemon = Daemon::start(&rig.site.state);
    rig.stop_daemon();
    let asked = is_valid(&rig.site.path(REQUEST));
    asked.then(|| remove(&rig.site, REQUEST));
    asked
}

#[test]
fn a_key_that_goes_between_two_runs_is_followed_by_one_request() {
    let (_, mut rig) = start(&[("", true, "", |_| {})]).remove(0);
    rig.stop_daemon();
    assert!(!asks_after(&mut rig, |site| drop(site.state.write("pki/minions/web2", pem(1)))));
    assert!(asks_after(&mut rig, |site| remove(site, "pki/minions/web2")));
    assert!(!asks_after(&mut rig, |_| {}));
    assert!(asks_after(&mut rig, |site| drop(site.state.write(KEY, pem(1)))));
    assert!(asks_after(&mut rig, |site| drop(site.state.write(RECORD, "damaged"))));
    assert!(!asks_after(&mut rig, |_| {}));
}

#[test]
fn a_record_of_format_1_is_read() {
    let (_, mut rig) = start(&[("", true, "", |_| {})]).remove(0);
    rig.stop_daemon();
    let restore = |site: &Site| {
        site.state.write(RECORD, include_bytes!("../fixtures/accepted-1/accepted.keys"));
    };
    assert!(asks_after(&mut rig, restore));
    rig.site.state.write("pki/minions/old", pem_with(65537, 256));
    assert!(!asks_after(&mut rig, restore));
}
