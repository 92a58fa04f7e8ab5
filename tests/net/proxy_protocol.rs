//! The PROXY protocol: who may name a client, and what becomes of the name.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use rustix::process::Signal;

use crate::support::{Client, Daemon, Minion, Monitor, SelfSigned, State, Wire, wait_until};

const LISTED: &str = "proxy_protocol_from = ['fd00::/8', '127.0.0.1']";
const TEXT: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 4506\r\n";
const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const ENDS: &[u8] = b"\xc0\0\x02\x08\xc0\0\x02\x01\x9c\x40\x11\x9a";

/// A header of version 2.
fn binary(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    let length = u16::try_from(body.len()).unwrap().to_be_bytes();
    [SIGNATURE, &[command, family], &length, body].concat()
}

fn state(settings: &str) -> State {
    State::new(&format!(
        "auto_accept = true\nlog.level = 'debug'\n{}\n{settings}",
        Monitor::SETTING
    ))
}

fn after(header: &[u8], to: SocketAddr) -> TcpStream {
    let mut socket = Client::socket(to).unwrap();
    socket.write_all(header).unwrap();
    socket
}

/// Signs in, and checks the address that is logged for it.
#[track_caller]
fn assert_seen_as(daemon: &Daemon, client: &mut Client<impl Read + Write>, address: &str) {
    let id = format!("m{:x}", rand::random::<u64>());
    assert!(Minion::new(&id).request().send_on(client).is_accepted());
    let line = daemon.logged(&["sign-in", &id]);
    assert!(line.split(' ').any(|word| word == format!("address={address}")), "{line}");
}

/// Checks that the daemon hangs up without a word.
#[track_caller]
fn assert_closed(mut socket: TcpStream) {
    let read = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(read, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{read:?}");
}

fn closed(daemon: &Daemon, cause: &str) -> f64 {
    daemon.monitor().scrape()[&format!("saltgate_closed_connections_total{{cause={cause}}}")]
}

#[test]
fn the_named_client_is_the_source_on_every_transport() {
    let state = state(LISTED);
    let daemon = Daemon::start(&state);
    let v6 = |source: &str| {
        let source = source.parse::<std::net::Ipv6Addr>().unwrap().octets();
        binary(0x21, 0x21, &[&source[..], &[1; 20]].concat())
    };
    let largest = [ENDS, b"\x04\x0f\xe1", &[0; 0xfe1]].concat();
    let cases = [
        (TEXT.to_vec(), "192.0.2.7"),
        (b"PROXY TCP6 2001:db8::7 2001:db8::1 40000 4506\r\n".to_vec(), "2001:db8::7"),
        (binary(0x21, 0x11, ENDS), "192.0.2.8"),
        (binary(0x21, 0x11, &largest), "192.0.2.8"),
        (v6("2001:db8::8"), "2001:db8::8"),
        (v6("::ffff:192.0.2.9"), "192.0.2.9"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.0.1"),
        (b"PROXY UNKNOWN a b c d e f g\r\n".to_vec(), "127.0.0.1"),
        (binary(0x20, 0x11, ENDS), "127.0.0.1"),
        (binary(0x20, 0x11, b""), "127.0.0.1"),
    ];
    for (header, address) in cases {
        for wire in Wire::ALL {
            let mut client = Client::over(after(&header, daemon.address), wire).unwrap();
            assert_seen_as(&daemon, &mut client, address);
        }
    }
}

#[test]
fn a_header_may_trickle_in_or_come_with_the_request() {
    let state = state(LISTED);
    let daemon = Daemon::start(&state);
    let mut socket = Client::socket(daemon.address).unwrap();
    for byte in TEXT {
        socket.write_all(&[*byte]).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_seen_as(&daemon, &mut Client::over(socket, Wire::ZeroMq).unwrap(), "192.0.2.7");

    let request = Minion::new("web1").request();
    let all = [TEXT, b"\x82\xa4head\x81\xa3mid\x01\xa4body", &request.bytes()].concat();
    let reply = Client::Tcp(after(&all, daemon.address), 1).receive().unwrap();
    assert!(request.read(&reply).is_accepted());
}

#[test]
fn the_header_comes_before_tls() {
    let state = state(&format!("{LISTED}\n{}\nallow_plain = false", SelfSigned::TABLE));
    let certificate = SelfSigned::install(&state);
    let daemon = Daemon::start(&state);
    let stream = certificate.handshake(after(TEXT, daemon.address)).unwrap();
    assert_seen_as(&daemon, &mut Client::over(stream, Wire::Tcp).unwrap(), "192.0.2.7");
    assert!(certificate.connect(daemon.address).is_err());

    assert_closed(after(&[TEXT, b"\xff"].concat(), daemon.address));
    daemon.logged(&["closed a connection", "address=192.0.2.7", "allow_plain"]);
}

#[test]
fn a_listed_peer_must_send_a_good_header() {
    let state = state(LISTED);
    let daemon = Daemon::start(&state);
    let cases = [
        b"\xff\0\0\0\0\0\0\0\x01\x7f".to_vec(),
        b"PROXY TCP4 192.0.2.7 192.0.2.1 40000\r\n".to_vec(),
        b"PROXY TCP4 2001:db8::7 192.0.2.1 40000 4506\r\n".to_vec(),
        b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 4506\n".to_vec(),
        b"PROXY TCP4 \xff\r\n".to_vec(),
        [&b"PROXY UNKNOWN "[..], &[b'x'; 93]].concat(),
        binary(0x31, 0x11, ENDS),
        binary(0x22, 0x11, ENDS),
        binary(0x21, 0x21, ENDS),
        [SIGNATURE, b"\x21\x11\x0f\xf1"].concat(),
    ];
    for (count, header) in (1..).zip(cases) {
        assert_closed(after(&header, daemon.address));
        wait_until("the count", || closed(&daemon, "proxy") == f64::from(count));
    }
    daemon.logged(&["address=127.0.0.1", "sent no header"]);
    // A client's own header, behind the balancer's, is only junk.
    assert_closed(after(&[TEXT, &binary(0x21, 0x11, ENDS)].concat(), daemon.address));
    daemon.logged(&["address=192.0.2.7", "none of Salt's transports"]);
}

#[test]
fn an_unfinished_header_meets_the_opening_deadline() {
    let state = state(&format!("{LISTED}\nlimits.stall_seconds = 1"));
    let daemon = Daemon::start(&state);
    for socket in [&TEXT[..20], SIGNATURE].map(|part| after(part, daemon.address)) {
        assert_closed(socket);
    }
    wait_until("the count", || closed(&daemon, "slow") == 2.0);
}

#[test]
fn health_checks_are_quiet() {
    let state = state(LISTED);
    let daemon = Daemon::start(&state);
    let before = daemon.log();
    for header in [&b""[..], b"PROXY UNKNOWN\r\n", &binary(0x20, 0, b""), TEXT] {
        let socket = after(header, daemon.address);
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        assert_closed(socket);
    }
    wait_until("them to end", || daemon.monitor().scrape()["saltgate_connections"] == 0.0);
    let counted = ["saltgate_closed_connections", "saltgate_sign_ins"];
    for (name, value) in daemon.monitor().scrape() {
        assert!(value == 0.0 || !counted.iter().any(|each| name.starts_with(each)), "{name}");
    }
    assert_eq!(daemon.log(), before);
}

#[test]
fn only_listed_peers_may_name_a_client_and_the_list_is_reloaded() {
    let state = state("");
    let daemon = Daemon::start(&state);
    for header in [TEXT, &binary(0x21, 0x11, ENDS)] {
        assert_closed(after(header, daemon.address));
    }
    wait_until("the count", || closed(&daemon, "proxy") == 2.0);
    daemon.logged(&["address=127.0.0.1", "not in proxy_protocol_from"]);

    let settings = std::fs::read_to_string(state.config_file()).unwrap();
    state.configure(&format!("{settings}proxy_protocol_from = ['127.0.0.0/31']"));
    daemon.signal(Signal::HUP);
    daemon.logged(&["INFO reloaded"]);
    let mut proxied = Client::over(after(TEXT, daemon.address), Wire::ZeroMq).unwrap();
    assert_seen_as(&daemon, &mut proxied, "192.0.2.7");

    let unlisted = |wire| Client::connect_from(IpAddr::from([127, 0, 0, 2]), daemon.address, wire);
    assert_seen_as(&daemon, &mut unlisted(Wire::ZeroMq), "127.0.0.2");
    let mut socket = unlisted(Wire::Tcp).stream().try_clone().unwrap();
    socket.write_all(TEXT).unwrap();
    assert_closed(socket);
    daemon.logged(&["address=127.0.0.2", "not in proxy_protocol_from"]);
}
