//! What docs/threat-model.md claims and no other test shows, and that the tests named in
//! docs/security-tests.md exist.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use rmpv::Value;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use saltgate_proto::wire::request::Request;

use crate::support::{Client, Daemon, Key, Minion, Reply, State, Wire, pack};

#[test]
fn every_test_that_the_page_names_exists() {
    let read = |name: &str| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
    let page = read("docs/security-tests.md").unwrap();
    let advisories: Vec<_> = page.lines().filter(|line| line.contains("CVE-")).collect();
    assert!(!advisories.is_empty() && advisories.iter().all(|line| line.contains(".rs::")));
    for (file, test) in page.split('`').filter_map(|quoted| quoted.split_once("::")) {
        let heading = match file {
            _ if file.ends_with(".py") => format!("def {test}("),
            _ if file.starts_with("tests/contract/") => format!("\nfn {test}(mode: Mode)"),
            _ => format!("]\nfn {test}("),
        };
        assert!(read(file).expect(file).contains(&heading), "{file}::{test}");
    }
}

#[test]
fn each_kind_of_reply_is_signed_for_its_own_nonce() {
    let state = State::new("max_accepted_keys = 1");
    let ids = ["accepted", "pending", "rejected"];
    ids.iter().for_each(|id| drop(state.put_key(id, id, &Key::nth(0).public_pem)));
    state.put_key("accepted", "damaged", "");
    let daemon = Daemon::start(&state);
    let mut client = Client::connect(daemon.address, Wire::Tcp);
    let minions = ids.into_iter().chain(["damaged", "past-the-cap", "bad/id"]).map(Minion::new);
    for minion in minions.chain([Minion::with_key("accepted", Key::nth(1))]) {
        let [first, second] = ["one", "two"].map(|nonce| {
            let reply = client.exchange(&minion.request().set("nonce", nonce).bytes());
            let [load, sig] = ["load", "sig"].map(|name| reply[name].as_slice().unwrap().to_vec());
            assert_eq!(rmpv::decode::read_value(&mut &load[..]).unwrap()["nonce"], nonce.into());
            assert!(minion.verifies(&minion.master, &load, &sig), "{}", minion.id);
            (load, sig)
        });
        assert!(!minion.verifies(&minion.master, &second.0, &first.1), "{}", minion.id);
    }
}

#[test]
fn an_encrypted_request_is_never_opened_or_taken_for_a_sign_in() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let mut client = Client::connect(daemon.address, Wire::Tcp);
    let sign_in = Minion::new("web1").request();
    assert!(sign_in.send_on(&mut client).is_accepted());
    let inner = Minion::new("web2").request().set("tok", vec![1_u8; 256]).bytes();
    let load = rmpv::decode::read_value(&mut &inner[..]).unwrap()["load"].clone();
    for load in [pack(&load).into(), load] {
        let envelope = [("enc", "aes".into()), ("id", "web1".into()), ("version", 3.into())];
        let entries = envelope.into_iter().chain([("load", load)]);
        let request = pack(&Value::Map(entries.map(|(key, value)| (key.into(), value)).collect()));
        assert!(matches!(Request::parse(&request), Ok(Request::Other)));
        client.send(&request).unwrap();
    }
    // The next reply on the connection is this one's.
    assert!(sign_in.send_on(&mut client).is_accepted());
    assert_eq!(state.keys(), ["accepted/web1"]);
}

/// Lets the daemon's heap grow by `bytes` and no more. Past that, an allocation aborts it.
fn cap_memory(daemon: &Daemon, bytes: u64) {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let data = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
    let limit = Some(data.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024 + bytes);
    let pid = Pid::from_raw(daemon.pid().try_into().unwrap());
    prlimit(pid, Resource::Data, Rlimit { current: limit, maximum: limit }).unwrap();
}

#[test]
fn input_past_each_limit_is_refused_under_a_memory_cap() {
    const CAP: usize = 24 << 20;
    let state = State::new("auto_accept = true\nrsa_threads = 1\n[limits]\nstall_seconds = 3600");
    let daemon = Daemon::start(&state);
    let good = || Minion::new("web1").request();
    assert!(good().send_to(daemon.address).is_accepted());
    cap_memory(&daemon, CAP as u64);

    // A start, and what follows it for as long as the daemon listens. No deadline helps it here.
    let fragment = [&b"\x00\xfd\0\0\0\0"[..], &[0; 125]].concat();
    let streams: [(Option<Wire>, &[u8], &[u8]); 10] = [
        (None, b"GET / HTTP/1.1\r\n", b"a: b\r\n"),
        (Some(Wire::Tcp), b"\x82\xa4body\xc6\x7f\xff\xff\xff", b"a"),
        (Some(Wire::Tcp), b"\x82\xa4body\xdd\x7f\xff\xff\xff", b"\xc0"),
        (Some(Wire::Tcp), b"\x82\xa4body", b"\x91"),
        (Some(Wire::ZeroMq), b"\x02\0\0\0\0\x7f\xff\xff\xff", b"a"),
        (Some(Wire::ZeroMq), b"\x06\0\0\0\0\x7f\xff\xff\xff", b"a"),
        (Some(Wire::ZeroMq), b"", b"\x01\x01a"),
        (Some(Wire::WebSocket), b"\x82\xff\0\0\0\0\x7f\xff\xff\xff\0\0\0\0", b"a"),
        (Some(Wire::WebSocket), b"\x89\xff\0\0\0\0\x7f\xff\xff\xff\0\0\0\0", b"a"),
        (Some(Wire::WebSocket), b"\x02\x80\0\0\0\0", &fragment),
    ];
    for (wire, start, filler) in streams {
        let mut stream = match wire {
            Some(wire) => Client::connect(daemon.address, wire).stream().try_clone().unwrap(),
            None => Client::socket(daemon.address).unwrap(),
        };
        stream.write_all(start).unwrap();
        let piece = filler.repeat(65_536 / filler.len());
        let end = (0..4 * CAP / piece.len()).try_for_each(|_| stream.write_all(&piece));
        let kind = end.expect_err("it took all of the stream").kind();
        assert!(matches!(kind, ErrorKind::BrokenPipe | ErrorKind::ConnectionReset), "{kind}");
    }

    let nils = |count| Value::Map(vec![(Value::Nil, Value::Nil); count]);
    let fields = [
        ("nonce", "n".repeat(65).into(), Reply::bad_load()),
        ("padding", vec![0_u8; 900_000].into(), Reply::bad_load()),
        ("autosign_grains", nils(257), Reply::bad_load()),
        ("id", "a".repeat(256).into(), Reply::Refused),
        ("pub", (Key::nth(0).public_pem.clone() + &"\n".repeat(16_384)).into(), Reply::Refused),
    ];
    for (name, value, expected) in fields {
        assert_eq!(good().set(name, value).send_to(daemon.address), expected, "{name}");
    }
    assert!(good().send_to(daemon.address).is_accepted());
}
