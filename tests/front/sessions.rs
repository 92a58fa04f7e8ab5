//! The master's session files and publish key are the only truth.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::mock::{Load, Rig, SESSION, Site, new_key};
use crate::support::operator::{pem, snapshot};
use crate::support::{Daemon, Key, Minion, Reply, Wire, wait_until};

const FILE: &str = "cache/sessions/web1";

fn session(rig: &Rig) -> String {
    String::from_utf8(Minion::new("web1").sign_in(rig.address()).grant().session).unwrap()
}

fn on_disk(rig: &Rig) -> String {
    fs::read_to_string(rig.site.path(FILE)).unwrap()
}

fn age(rig: &Rig, seconds: u64) {
    let then = SystemTime::now() - Duration::from_secs(seconds);
    File::open(rig.site.path(FILE)).unwrap().set_modified(then).unwrap();
}

fn session_of_next_holder(rig: &Rig) -> String {
    let reply = Minion::with_key("web1", Key::nth(1)).sign_in(rig.address());
    String::from_utf8(reply.grant().session).unwrap()
}

/// Saves web1's key file, at a later tick of the file system's clock than its session file's.
fn save_key(rig: &Rig, text: &str) {
    let changed = |name| rig.site.path(name).metadata().map(|it| (it.ctime(), it.ctime_nsec()));
    wait_until("a later time", || {
        rig.site.state.write("pki/minions/web1", text);
        changed("pki/minions/web1").unwrap() > changed(FILE).unwrap()
    });
}

fn restart(rig: &mut Rig) {
    rig.stop_daemon();
    rig.daemon = Daemon::start(&rig.site.state);
}

#[test]
fn an_ids_next_holder_gets_a_new_session_key_and_the_same_key_saved_again_does_not() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    assert_eq!(session(&rig), SESSION);
    save_key(&rig, &pem(0).replace('\n', "\r\n"));
    assert_eq!(session(&rig), SESSION);
    restart(&mut rig);
    assert_eq!(session(&rig), SESSION);

    // Workers look for a later time, even after the clock was set back.
    let ahead = SystemTime::now() + Duration::from_secs(600);
    save_key(&rig, pem(1));
    File::open(rig.site.path(FILE)).unwrap().set_modified(ahead).unwrap();
    let second = session_of_next_holder(&rig);
    assert!(second != SESSION && second == on_disk(&rig));
    assert!(rig.site.path(FILE).metadata().unwrap().modified().unwrap() > ahead);
    restart(&mut rig);
    assert_eq!(session_of_next_holder(&rig), second);

    rig.stop_daemon();
    save_key(&rig, pem(0));
    rig.daemon = Daemon::start(&rig.site.state);
    assert!(![SESSION, &second].contains(&session(&rig).as_str()));
}

#[test]
fn a_session_that_the_master_handed_out_before_the_key_changed_is_renewed() {
    let rig = Rig::new(Wire::ZeroMq, "");
    save_key(&rig, pem(1));
    assert_ne!(session_of_next_holder(&rig), SESSION);
}

#[test]
fn where_workers_would_not_notice_the_file_stays() {
    for release in ["3006.30", "3007.14", "3008.2"] {
        let site = Site::new(Wire::ZeroMq, json!({}));
        let engine = site.engine(release);
        let rig = site.run_with(Some(engine), "");
        assert_eq!(session(&rig), SESSION);
        save_key(&rig, pem(1));
        assert_eq!(session_of_next_holder(&rig), SESSION, "{release}");
    }
}

#[test]
fn a_record_of_a_holder_of_format_1_is_believed() {
    let rig = Rig::new(Wire::ZeroMq, "");
    let key = Key::from_pem(include_str!("../fixtures/state-1/web1.pem").into());
    let record = include_str!("../fixtures/session-holder-1/web1");
    rig.site.state.write("cache/.saltgate-session-holders/web1", record);
    save_key(&rig, &key.public_pem);
    let grant = Minion::with_key("web1", &key).sign_in(rig.address()).grant();
    assert_eq!(grant.session, SESSION.as_bytes());
}

#[test]
fn a_missing_file_is_made_private_and_then_reused_untouched() {
    let rig = Rig::new(Wire::ZeroMq, "");
    fs::remove_file(rig.site.path(FILE)).unwrap();
    let key = session(&rig);
    assert!(key == on_disk(&rig) && key != SESSION);
    assert_eq!(rig.site.path(FILE).metadata().unwrap().mode() & 0o777, 0o600);
    let before = snapshot(&rig.site.path("cache/sessions"));
    assert_eq!(before.len(), 2);
    assert_eq!(session(&rig), key);
    rig.assert_relayed(&Load::new("_pillar").sealed_with(&key, 3));
    assert_eq!(Minion::new("web2").sign_in(rig.address()), Reply::Pending);
    assert_eq!(snapshot(&rig.site.path("cache/sessions")), before);
}

#[test]
fn after_another_process_renews_the_file_the_next_reply_holds_its_key() {
    let rig = Rig::new(Wire::ZeroMq, "");
    assert_eq!(session(&rig), SESSION);
    let (in_place, by_rename) = (new_key(), new_key());
    fs::write(rig.site.path(FILE), &in_place).unwrap();
    assert_eq!(session(&rig), in_place);
    rig.site.state.write(FILE, &by_rename);
    assert_eq!(session(&rig), by_rename);
    rig.assert_refused(&Load::new("_pillar").sealed());
    rig.assert_relayed(&Load::new("_pillar").sealed_with(&by_rename, 3));
}

#[test]
fn a_file_is_renewed_only_when_expired_and_while_the_master_has_no_request_of_its_minion() {
    let rig = Site::new(Wire::ZeroMq, json!({"publish_session": 1000})).run("");
    age(&rig, 500);
    assert_eq!(session(&rig), SESSION);
    let mut client = rig.send(&Load::new("_pillar").sealed());
    let busy = rig.next();
    age(&rig, 1001);
    assert_eq!(Minion::new("web1").sign_in(rig.address()), Reply::Pending);
    assert_eq!(on_disk(&rig), SESSION);
    busy.answer("done");
    client.receive().unwrap();
    let renewed = session(&rig);
    assert!(renewed == on_disk(&rig) && renewed != SESSION);
}

#[test]
fn a_file_that_a_worker_is_writing_is_left_alone_until_it_is_clearly_abandoned() {
    let rig = Rig::new(Wire::ZeroMq, "");
    fs::write(rig.site.path(FILE), "").unwrap();
    let soon = SystemTime::now() + Duration::from_secs(600);
    File::open(rig.site.path(FILE)).unwrap().set_modified(soon).unwrap();
    assert_eq!(Minion::new("web1").sign_in(rig.address()), Reply::Pending);
    assert_eq!(on_disk(&rig), "");
    age(&rig, 60);
    assert_eq!(session(&rig), on_disk(&rig));
}

#[test]
fn each_sign_in_gets_the_publish_key_that_the_master_has_at_that_moment() {
    let rig = Rig::new(Wire::ZeroMq, "");
    for _ in 0..10 {
        rig.engine().rotate();
        let grant = Minion::new("web1").sign_in(rig.address()).grant();
        assert_eq!(grant.aes, rig.engine().key().as_bytes());
    }
    assert_eq!(rig.metric("rotations_total"), 9.0);
    rig.daemon.logged(&["publish key rotated", "master"]);
    rig.assert_master_got_nothing();
}
