//! What the master's event bus is told, by sign-ins and by `saltgate key --salt-config`.

use std::fs;
use std::io::Read;
use std::os::unix::net::{UnixListener, UnixStream};

use rmpv::Value;
use rmpv::decode::read_value;
use serde_json::json;

use super::mock::{MASTER_ID, Rig, Site};
use crate::support::operator::pem;
use crate::support::{Key, Minion, PATIENCE, Reply, Wire, wait_for};

fn listen(site: &Site) -> UnixListener {
    let path = site.path("sock/master_event_pull.ipc");
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(path).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

fn accept(listener: &UnixListener) -> UnixStream {
    let (stream, _) = wait_for("a writer of events", || listener.accept().ok());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// The next event's data, which must have this tag, `act` and id.
#[track_caller]
fn expect(stream: &mut UnixStream, [tag, act, id]: [&str; 3]) -> Value {
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut bytes).unwrap();
    let mut rest = &bytes[..];
    let frame = read_value(&mut rest).unwrap();
    assert!(rest.is_empty() && frame["head"] == Value::Map(Vec::new()) && frame["body"].is_bin());
    let body = frame["body"].as_slice().unwrap().strip_prefix(format!("{tag}\n\n").as_bytes());
    let data = read_value(&mut body.expect("the tag")).unwrap();
    assert_eq!([&data["act"], &data["id"]], [&act.into(), &id.into()]);
    data
}

#[test]
fn an_older_bus_gets_events_with_no_length_ahead() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    let (listener, engine) = (listen(&site), site.engine("3006.25"));
    let rig = site.run_with(Some(engine), "");
    let assert_bare = |tag: &[u8]| {
        let frame = read_value(&mut accept(&listener)).unwrap();
        assert!(frame["body"].as_slice().is_some_and(|body| body.starts_with(tag)), "{frame}");
    };
    Minion::new("web2").sign_in(rig.address());
    assert_bare(b"salt/auth");
    rig.site.key("-a web2 -y");
    assert_bare(b"salt/key");
}

#[test]
fn each_decision_is_a_salt_auth_event_to_which_a_request_adds_nothing() {
    for (release, stamp_length) in [("3007.17", 26), ("3008.6", 32)] {
        let site = Site::new(Wire::ZeroMq, json!({}));
        site.state.write("pki/minions_rejected/banned", pem(0));
        let (listener, engine) = (listen(&site), site.engine(release));
        let rig = site.run_with(Some(engine), "");
        let cases = [
            ("web1", 0, "accept", true),
            ("new\n\nline", 0, "pend", true),
            ("banned", 0, "reject", false),
            ("web1", 1, "denied", false),
        ];
        for (id, key, ..) in cases {
            let request = Minion::with_key(id, Key::nth(key)).request();
            request
                .set("tag", "salt/job")
                .set("act", "accept")
                .set("extra", 1)
                .send_to(rig.address());
        }
        let mut stream = accept(&listener);
        for (id, key, act, result) in cases {
            let data = expect(&mut stream, ["salt/auth", act, id]);
            assert_eq!([&data["result"], &data["pub"]], [&result.into(), &pem(key).trim().into()]);
            assert_eq!(data["_stamp"].as_str().unwrap().len(), stamp_length);
            assert_eq!(data.as_map().unwrap().len(), 5, "{data}");
        }
        assert!(rig.site.path("pki/minions_pre/new\n\nline").exists());
    }
}

#[test]
fn a_bus_that_is_away_costs_only_its_events() {
    let rig = Rig::new(Wire::ZeroMq, "");
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    rig.await_metric("dropped_bus_events_total", 1);
    for id in ["web2", "web3"] {
        let listener = listen(&rig.site);
        assert_eq!(Minion::new(id).sign_in(rig.address()), Reply::Pending);
        let mut stream = accept(&listener);
        expect(&mut stream, ["salt/auth", "pend", id]);
        stream.shutdown(std::net::Shutdown::Both).unwrap();
    }
}

#[test]
fn with_auth_events_off_there_are_none() {
    let mut rig = Site::new(Wire::ZeroMq, json!({"auth_events": false})).run("");
    let listener = listen(&rig.site);
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    rig.await_ticks(1);
    rig.stop_daemon();
    assert!(listener.accept().is_err());
}

#[test]
fn the_key_command_works_on_the_masters_keys_as_salt_key_does() {
    let rig = Site::new(Wire::ZeroMq, json!({"auth_events": false})).run("");
    let (site, web2) = (&rig.site, Minion::new("web2"));
    let listener = listen(site);
    assert_eq!(web2.sign_in(rig.address()), Reply::Pending);
    site.key("-L").ok().says("Accepted Keys:\nweb1\nDenied Keys:\nUnaccepted Keys:\nweb2\n");
    site.key("-a web2 -y").ok();
    expect(&mut accept(&listener), ["salt/key", "accept", "web2"]);
    assert!(site.path("pki/minions/web2").exists() && !site.path("cache/.dfn").exists());
    assert!(web2.sign_in(rig.address()).is_accepted());

    let cached =
        ["web1", "web2"].map(|id| site.state.write(format!("cache/minions/{id}/data.p"), ""));
    site.key("-d web2 -y").ok();
    expect(&mut accept(&listener), ["salt/key", "delete", "web2"]);
    assert_eq!(cached.map(|path| path.exists()), [true, false]);
    assert_eq!(fs::read_to_string(site.path("cache/.dfn")).unwrap(), MASTER_ID);
    assert_eq!(web2.sign_in(rig.address()), Reply::Pending);
}

#[test]
fn the_key_command_leaves_alone_a_master_with_another_key_driver() {
    let site = Site::new(Wire::ZeroMq, json!({"keys.cache_driver": "mmap_key"}));
    site.key("-d web1 -y").fails_with("use salt-key");
    assert!(site.path("pki/minions/web1").exists());
}

#[test]
fn the_key_command_accepts_no_file_of_the_masters_that_holds_two_keys() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    site.state.write("pki/minions_pre/web2", format!("{}{}", pem(1), pem(2)));
    site.key("-a web2 -y").says("invalid key for web2").says("more than one key");
    assert!(!site.path("pki/minions/web2").exists());
}

#[test]
fn a_held_key_fires_no_pend_event() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    crate::support::enrolment::install_hook(&site.state);
    let listener = listen(&site);
    let rig = site.run("[[rule]]\naction = 'hold'\nid = 'db*'\n[hook]\nprogram = 'hook'");
    let mut events = crate::daemon::events::Subscriber::start(&rig.site.state);
    let cases =
        [("db1", "hold"), ("db1", "hold"), ("hold1", "hold"), ("fail1", "hold"), ("new", "pend")];
    for (id, act) in cases {
        assert_eq!(Minion::new(id).sign_in(rig.address()), Reply::Pending);
        assert_eq!(events.next_of("sign_in")["held"].as_bool(), (act == "hold").then_some(true));
    }
    let mut stream = accept(&listener);
    for (id, act) in cases {
        assert_eq!(expect(&mut stream, ["salt/auth", act, id])["result"], (act == "pend").into());
    }
}

#[test]
fn a_replace_token_is_a_salt_key_event_even_with_auth_events_off() {
    use crate::support::enrolment::{offer, token};
    let rig = Site::new(Wire::ZeroMq, json!({"auth_events": false})).run("");
    let (site, listener) = (&rig.site, listen(&rig.site));
    assert!(offer("web2", 0, token(&site.state, "")).send_to(rig.address()).is_accepted());
    assert_eq!(Minion::with_key("web1", Key::nth(1)).sign_in(rig.address()), Reply::Refused);
    assert!(site.path("pki/minions_denied/web1").exists());
    let replacing = offer("web1", 1, token(&site.state, "--replace web1"));
    assert!(replacing.send_to(rig.address()).is_accepted());
    expect(&mut accept(&listener), ["salt/key", "accept", "web1"]);
    assert!(!site.path("pki/minions_denied/web1").exists());
}

#[test]
fn the_key_command_needs_no_rotation_from_a_stopped_master_but_does_from_a_running_one() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    ["web2", "web3"].iter().for_each(|id| site.enrol(id));
    let cached = site.state.write("cache/minions/web1/data.p", "");
    site.key("-yd web1 --out-file /").fails_with("--out-file");
    site.key("-yd web1 -u no-such-user").fails_with("--user");
    assert!(site.path("pki/minions/web1").exists());
    site.key("-yd web1 --preserve-minions=True").ok();
    assert!(cached.exists() && !site.path("pki/minions/web1").exists());

    let bus = listen(&site);
    site.key("-yd web2").fails_with("new publish key");
    drop(bus);
    site.master.start();
    site.key("-yd web3").fails_with("new publish key");
}

#[test]
fn the_key_command_chooses_by_a_fingerprint_of_the_masters_hash_type() {
    let mut site = Site::new(Wire::ZeroMq, json!({"hash_type": "SHA512"}));
    site.state.write("pki/minions_pre/a", pem(1));
    site.state.write("pki/minions_pre/b", pem(2));
    let finger = site.key("-f b").ok().out.split_whitespace().last().unwrap().to_owned();
    assert_eq!(finger.split(':').count(), 64);
    site.key("-a b").says(&finger);
    site.key(&format!("-ya a --with-finger {finger}")).ok().says("does not match");
    site.key(&format!("-yA --with-finger {finger}")).ok();
    assert_eq!(["a", "b"].map(|id| site.path("pki/minions").join(id).exists()), [false, true]);

    site.set(json!({"hash_type": "blake2b"}));
    site.key("-F").fails_with("hash_type, blake2b");
    site.key("-f b --hash-type sha512").ok().says(&finger);
    site.key("-ya a").ok();
}
