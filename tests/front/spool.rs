//! A job return that has to wait is on disk until the master has answered it.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;

use super::mock::{Load, Rig};
use crate::support::{Daemon, Wire, wait_for, wait_until};

const SPOOL: &str = "state/returns.spool";
const ONE_AT_A_TIME: &str = "[relay]\nwindow = 1";

fn spool(rig: &Rig) -> Vec<u8> {
    fs::read(rig.site.path(SPOOL)).unwrap_or_default()
}

#[track_caller]
fn await_on_disk(rig: &Rig, body: &[u8]) {
    wait_until("the return on disk", || spool(rig).windows(body.len()).any(|part| part == body));
}

/// Sends a return whose minion then leaves, and waits until it is on disk.
#[track_caller]
fn leave_return(rig: &Rig, jid: &str) -> Vec<u8> {
    let body = Load::job_return(jid).sealed();
    let _client = rig.send(&body);
    await_on_disk(rig, &body);
    body
}

fn kill(rig: &mut Rig) {
    rig.daemon.signal(Signal::KILL);
    rig.daemon.wait();
}

fn kill_and_start(rig: &mut Rig) {
    kill(rig);
    rig.daemon = Daemon::start(&rig.site.state);
}

#[track_caller]
fn assert_master_gets_just(rig: &Rig, bodies: &[&[u8]]) {
    bodies.iter().for_each(|body| rig.next().expect(body).answer("stored"));
    wait_until("the spool to go", || !rig.site.path(SPOOL).exists());
    rig.assert_master_got_nothing();
}

#[test]
fn kills_lose_no_return_that_waited_and_bring_back_none_that_was_answered() {
    let mut rig = Rig::new(Wire::ZeroMq, ONE_AT_A_TIME);
    rig.stop_master();
    let [first, second, _] = ["1", "2", "3"].map(|jid| leave_return(&rig, jid));
    let resent = leave_return(&rig, "3");
    // The second time, they are returns that were loaded at the start.
    (0..2).for_each(|_| kill_and_start(&mut rig));
    let before = spool(&rig).len();
    rig.start_master();
    rig.next().expect(&first).answer("stored");
    let _held = rig.next().expect(&second);
    wait_until("the answer on disk", || spool(&rig).len() > before);
    kill_and_start(&mut rig);
    assert_master_gets_just(&rig, &[&second, &resent]);
}

#[test]
fn a_return_that_a_slow_master_held_when_it_died_is_sent_again() {
    for wire in Wire::ALL {
        let mut rig = Rig::new(wire, "");
        let body = leave_return(&rig, "1");
        let _held = rig.next().expect(&body);
        kill_and_start(&mut rig);
        let held = rig.next().expect(&body);
        rig.stop_master();
        drop(held);
        rig.daemon.logged(&["cannot reach the master"]);
        rig.start_master();
        assert_master_gets_just(&rig, &[&body]);
    }
}

#[test]
fn a_proxy_with_no_master_behind_it_uses_up_no_tries() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    proxy.set_nonblocking(true).unwrap();
    let mut rig = Rig::new(Wire::Tcp, ONE_AT_A_TIME);
    rig.stop_daemon();
    rig.stop_master();
    rig.site.set(serde_json::json!({"ret_port": proxy.local_addr().unwrap().port()}));
    rig.daemon = Daemon::start(&rig.site.state);
    let body = leave_return(&rig, "1");
    (0..20).for_each(|_| drop(wait_for("a connection", || proxy.accept().ok())));
    kill(&mut rig);
    rig.site.set(serde_json::json!({}));
    rig.start_master();
    rig.daemon = Daemon::start(&rig.site.state);
    assert_master_gets_just(&rig, &[&body]);
}

#[test]
fn a_torn_tail_loses_only_itself_and_later_returns_are_kept() {
    let mut rig = Rig::new(Wire::ZeroMq, ONE_AT_A_TIME);
    rig.stop_master();
    let [whole, _] = ["1", "2"].map(|jid| leave_return(&rig, jid));
    kill(&mut rig);
    let bytes = spool(&rig);
    rig.site.state.write(SPOOL, &bytes[..bytes.len() - 9]);
    rig.daemon = Daemon::start(&rig.site.state);
    let later = leave_return(&rig, "3");
    kill_and_start(&mut rig);
    rig.start_master();
    assert_master_gets_just(&rig, &[&whole, &later]);
}

#[test]
fn a_failing_disk_stops_no_return_and_is_written_once_it_works() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    fs::remove_dir(rig.site.path("state/staging")).unwrap();
    rig.site.state.write("state/staging", "in the way");
    let body = Load::job_return("1").sealed();
    let _client = rig.send(&body);
    let _held = rig.next().expect(&body);
    rig.daemon.logged(&["cannot keep job returns on disk", "returns.spool", "Not a directory"]);
    rig.assert_relayed(&Load::job_return("2").sealed());
    fs::remove_file(rig.site.path("state/staging")).unwrap();
    rig.daemon.logged(&["can be kept on disk again"]);
    kill_and_start(&mut rig);
    assert_master_gets_just(&rig, &[&body]);
}

#[test]
fn a_spool_that_cannot_be_read_is_left_alone_and_stops_nothing() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    rig.stop_daemon();
    std::os::unix::fs::symlink("elsewhere", rig.site.path(SPOOL)).unwrap();
    rig.daemon = Daemon::start(&rig.site.state);
    rig.daemon.logged(&["cannot keep job returns on disk"]);
    rig.assert_relayed(&Load::job_return("1").sealed());
    rig.stop_daemon();
    assert!(rig.site.path(SPOOL).is_symlink());
}

#[test]
fn a_spool_of_format_2_is_delivered_with_the_tries_that_are_left() {
    let mut rig = Rig::new(Wire::ZeroMq, ONE_AT_A_TIME);
    rig.stop_daemon();
    rig.site.state.write(SPOOL, include_bytes!("../fixtures/returns-2/returns.spool"));
    rig.daemon = Daemon::start(&rig.site.state);
    let resent = rig.next();
    assert!(resent.body.ends_with(b"resent"));
    resent.answer("stored");
    assert!(rig.next().body.ends_with(b"last try"));
    rig.daemon.logged(&["a job return is given up"]);
    assert_master_gets_just(&rig, &[]);
}
