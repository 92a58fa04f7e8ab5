//! Whenever minions cannot sign in, enrol or return jobs, `status`, `doctor` and the metrics say so.

use super::run;
use crate::front::mock::Rig;
use crate::support::enrolment::install_hook;
use crate::support::operator::{key, state_with};
use crate::support::{Daemon, Minion, Monitor, Reply, State, Wire, wait_until};

/// Accepted minions can still be served in each case, so a balancer must keep the daemon.
#[track_caller]
fn assert_faulty(state: &State, daemon: &Daemon, cause: &str, words: &str) {
    run("status", state, &[]).fails_with(words).says("FAULTY");
    run("doctor", state, &[]).fails_with("problem").says(words);
    let sample = format!("saltgate_fault{{cause={cause}}}");
    wait_until("the metric", || daemon.monitor().scrape()[&sample] == 1.0);
    assert_eq!(daemon.monitor().ask("GET /readyz").0, 200);
}

fn configured(settings: &str) -> State {
    let state = state_with(&[("accepted", "web1", 0)]);
    state.configure(&format!("{}\n{settings}", Monitor::SETTING));
    state
}

#[test]
fn a_full_or_read_only_disk_is_a_fault() {
    let disks = [
        ("mount -t tmpfs -o ro none FOLDER", "Read-only file system"),
        (
            "mount -t tmpfs -o size=4k none FOLDER && head -c 4096 /dev/zero > FOLDER/x",
            "No space left",
        ),
    ];
    for (setup, words) in disks {
        let state = configured("");
        let setup = setup.replace("FOLDER", state.path("state/staging").to_str().unwrap());
        let daemon = Daemon::confined(&state, &setup);
        assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
        assert_faulty(&state, &daemon, "disk", words);
    }
}

#[test]
fn so_are_a_lost_rule_file_a_failing_hook_and_a_full_cap_until_they_are_mended() {
    let state =
        configured("autoreject_file = 'out'\nmax_accepted_keys = 2\n[hook]\nprogram = 'hook'");
    install_hook(&state);
    let rules = state.write("out", "old*\n");
    let daemon = Daemon::start(&state);
    let is_well = || run("status", &state, &[]).code == 0;
    assert!(is_well());

    std::fs::remove_file(rules).unwrap();
    assert_faulty(&state, &daemon, "rules", "/out");
    state.write("out", "old*\n");
    wait_until("the file to be read", is_well);

    assert_eq!(Minion::new("fail1").sign_in(daemon.address), Reply::Pending);
    assert_faulty(&state, &daemon, "hook", "the policy hook fails");
    assert!(Minion::new("accept1").sign_in(daemon.address).is_accepted());
    assert_faulty(&state, &daemon, "full", "max_accepted_keys");
    key(&state, "-d accept1 -y").ok();
    assert!(is_well());
}

#[test]
fn so_is_a_master_that_is_down_even_if_nobody_has_asked_for_it() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    run("status", &rig.site.state, &[]).ok();
    rig.stop_master();
    run("status", &rig.site.state, &[]).fails_with("cannot reach").says("UNREACHABLE");
    run("doctor", &rig.site.state, &[]).fails_with("problem").says("cannot reach");
    rig.await_metric("fault{cause=master}", 1);
    rig.start_master();
    run("status", &rig.site.state, &[]).ok();
}

#[test]
fn so_is_a_store_that_fails_a_sign_in_until_that_minion_gets_in() {
    let state = configured("");
    let daemon = Daemon::start(&state);
    state.put_key("accepted", "web1", "torn");
    assert_eq!(Minion::new("web1").sign_in(daemon.address), Reply::Pending);
    assert_faulty(&state, &daemon, "store", "the store failed for web1");
    state.put_key("accepted", "web1", crate::support::operator::pem(0));
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
    run("status", &state, &[]).ok();
}
