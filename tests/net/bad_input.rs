//! Requests and streams that no minion would send.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use rmpv::Value;

use crate::support::{Client, Daemon, Minion, Reply, State, Wire, pack};

fn map(entries: &[(&str, Value)]) -> Value {
    Value::Map(entries.iter().map(|(key, value)| ((*key).into(), value.clone())).collect())
}

#[track_caller]
fn assert_closed(stream: &mut TcpStream) {
    let end = stream.read_to_end(&mut Vec::new()).map(drop).map_err(|error| error.kind());
    assert!(matches!(end, Ok(()) | Err(ErrorKind::ConnectionReset)), "{end:?}");
}

#[test]
fn a_malformed_request_gets_bad_load_and_costs_nobody_anything() {
    let state = State::new("auto_accept = true\nrsa_threads = 1");
    let daemon = Daemon::start(&state);
    let good = || Minion::new("web1").request();
    let many = Value::Map((0..300).map(|n| (n.to_string().into(), Value::Nil)).collect());
    let requests = [
        pack(&"hello".into()),
        pack(&Value::Ext(78, vec![1, 2, 3])),
        [vec![0x91; 100_000], vec![0xc0]].concat(),
        pack(&map(&[])),
        pack(&map(&[("enc", "clear".into())])),
        pack(&map(&[("enc", "clear".into()), ("load", 5.into())])),
        pack(&map(&[("enc", "rot13".into()), ("load", map(&[("cmd", "_auth".into())]))])),
        good().without("cmd").bytes(),
        good().without("id").bytes(),
        good().without("pub").bytes(),
        good().without("nonce").bytes(),
        good().set("id", 5).bytes(),
        good().set("pub", Value::Nil).bytes(),
        good().set("token", 5).bytes(),
        good().set("enc_algo", 5).bytes(),
        good().set("nonce", "0".repeat(65)).bytes(),
        good().set("padding", vec![0; 70_000]).bytes(),
        good().set("autosign_grains", many).bytes(),
        good().repeat("id", "other").bytes(),
        good().set("cmd", "ping").repeat("cmd", b"_auth".to_vec()).bytes(),
    ];
    for wire in Wire::ALL {
        let mut client = Client::connect(daemon.address, wire);
        for (n, request) in requests.iter().enumerate() {
            assert_eq!(client.exchange(request).as_str(), Some("bad load"), "{wire:?} {n}");
        }
        assert!(good().set("future", Value::Ext(78, vec![1])).send_on(&mut client).is_accepted());
    }
    assert_eq!(state.keys(), ["accepted/web1"]);
}

#[test]
fn a_body_that_is_not_msgpack_gets_bad_load_where_the_framing_holds() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let good = Minion::new("web1").request().bytes();
    for wire in [Wire::ZeroMq, Wire::WebSocket] {
        let mut client = Client::connect(daemon.address, wire);
        for body in [&b""[..], b"\xc1", &good[..100], &[&good[..], b"x"].concat()] {
            assert_eq!(client.exchange(body).as_str(), Some("bad load"));
        }
    }
}

#[test]
fn no_id_reaches_a_path_and_each_is_logged_escaped() {
    let state = State::new("open_mode = true");
    let daemon = Daemon::start(&state);
    let long = "a".repeat(256);
    let cases: [(&[u8], Reply, &str); 9] = [
        (b"../../../escape", Reply::Refused, "slash"),
        (b"/etc/passwd", Reply::Refused, "slash"),
        (b"a\\b", Reply::Refused, "backslash"),
        (b"..", Reply::Refused, "dot"),
        (b".hidden", Reply::Refused, ".hidden"),
        (b"", Reply::Refused, "empty"),
        (long.as_bytes(), Reply::Refused, "longer than 255"),
        (b"a\0\x1b[2J\nFORGED", Reply::bad_load(), "NUL"),
        (b"\xff\xfe", Reply::bad_load(), "xfe"),
    ];
    for (id, expected, logged) in cases {
        assert_eq!(Minion::new("").request().set("id", id).send_to(daemon.address), expected);
        daemon.logged(&["refused", logged]);
    }
    assert_eq!(state.keys(), [""; 0]);
    assert!(!state.dir().join("escape").exists());
    for id in [&long[1..], "w\u{e9}b *", "a\x1b[2J\nFORGED"] {
        assert!(Minion::new(id).sign_in(daemon.address).is_accepted());
    }
    let log = daemon.log();
    assert!(!log.contains(['\0', '\x1b']) && !log.contains("\nFORGED"), "{log}");
}

#[test]
fn a_stream_that_cannot_be_followed_is_closed() {
    let state = State::new("auto_accept = true\n[limits]\nstall_seconds = 3600");
    let daemon = Daemon::start(&state);
    let curve = [&b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01CURVE"[..], &[0; 47]].concat();
    let endless_headers = [&b"GET / HTTP/1.1\r\n"[..], &[b'a'; 9000]].concat();
    let openings: [&[u8]; 8] = [
        b"SSH-2.0-OpenSSH\r\n",
        b"\x16\x03\x01\x02\x00",
        b"GET / HTTP/1.1\r\nHost: x\r\n\r\n",
        &endless_headers,
        &curve,
        b"\x82\xc1",
        b"\x81\xa1a\x01",
        b"\x82\xa4head\xdb\xff\xff\xff\xff",
    ];
    for opening in openings {
        let mut stream = Client::socket(daemon.address).unwrap();
        stream.write_all(opening).unwrap();
        assert_closed(&mut stream);
    }
    let endless_parts = b"\x01\x00".repeat(600);
    let frames: [(Wire, &[u8]); 5] = [
        (Wire::ZeroMq, b"\x02\xff\xff\xff\xff\xff\xff\xff\xff"),
        (Wire::ZeroMq, &endless_parts),
        (Wire::WebSocket, b"\x82\xff\x7f\xff\xff\xff\xff\xff\xff\xff\0\0\0\0"),
        (Wire::WebSocket, b"\x82\x01\xc0"),
        (Wire::WebSocket, b"\x80\x80\0\0\0\0"),
    ];
    for (wire, frame) in frames {
        let mut client = Client::connect(daemon.address, wire);
        client.stream().write_all(frame).unwrap();
        assert_closed(client.stream());
    }
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
}

#[test]
fn slow_openings_and_unfinished_messages_have_a_deadline_and_idle_connections_do_not() {
    let state = State::new("auto_accept = true\n[limits]\nstall_seconds = 2");
    let daemon = Daemon::start(&state);
    let mut idle = Client::connect(daemon.address, Wire::ZeroMq);
    let mut half_message = Client::connect(daemon.address, Wire::ZeroMq);
    half_message.stream().write_all(b"\x01\x00\x00\x10abc").unwrap();
    let openings = [&b""[..], b"\xff\0", b"GET /", b"\x82\xa4he"].map(|opening| {
        let mut stream = Client::socket(daemon.address).unwrap();
        stream.write_all(opening).unwrap();
        stream
    });
    openings.into_iter().for_each(|mut stream| assert_closed(&mut stream));
    assert_closed(half_message.stream());
    assert!(Minion::new("web1").request().send_on(&mut idle).is_accepted());
}

#[test]
fn large_unfinished_messages_cannot_shut_sign_ins_out() {
    let limits = "stall_seconds = 3600\nmessage_bytes = 100000\nbuffered_bytes = 100000";
    let state = State::new(&format!("auto_accept = true\n[limits]\n{limits}"));
    let daemon = Daemon::start(&state);
    let _hoarders = [(); 3].map(|()| {
        let mut stream = Client::socket(daemon.address).unwrap();
        let _ = stream.write_all(&[&b"\x82\xa4body\xda\xff\xff"[..], &[0; 60_000]].concat());
        stream
    });
    daemon.logged(&["closed a connection", "buffered_bytes"]);
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
}

#[test]
fn other_requests_get_silence_and_one_warning() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let clear = |cmd: &str| map(&[("enc", "clear".into()), ("load", map(&[("cmd", cmd.into())]))]);
    let sealed = map(&[("enc", "aes".into()), ("load", vec![7_u8; 200_000].into())]);
    for wire in Wire::ALL {
        let mut client = Client::connect(daemon.address, wire);
        for request in [&clear("_prep_auth_info"), &clear("_send_pub"), &clear("wheel"), &sealed] {
            client.send(&pack(request)).unwrap();
        }
        // The first reply on the connection is this one's.
        assert!(Minion::new("web1").request().send_on(&mut client).is_accepted());
    }
    assert_eq!(daemon.log().matches("more than a sign-in").count(), 1);
}

#[test]
fn heartbeats_are_answered() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let exchanges: [(Wire, &[u8], &[u8]); 2] = [
        (Wire::ZeroMq, b"\x04\x09\x04PING\0\0hi", b"\x04\x07\x04PONGhi"),
        (Wire::WebSocket, b"\x89\x82\0\0\0\0hi", b"\x8a\x02hi"),
    ];
    for (wire, ping, pong) in exchanges {
        let (mut client, mut answer) = (Client::connect(daemon.address, wire), vec![0; pong.len()]);
        client.stream().write_all(ping).unwrap();
        client.stream().read_exact(&mut answer).unwrap();
        assert_eq!(answer, pong);
    }
}
