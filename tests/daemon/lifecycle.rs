//! Starting, logging and stopping.

use rustix::process::Signal;

use crate::support::{Client, Daemon, Key, Minion, State, Wire, wait_until};

#[test]
fn sigterm_answers_what_was_taken_in_and_then_exits() {
    let state = State::new("auto_accept = true\n[limits]\nsign_ins_per_second = 5");
    let mut daemon = Daemon::start(&state);
    let _idle = Client::connect(daemon.address, Wire::ZeroMq);
    let requests = [0, 1, 2, 3, 4].map(|n| Minion::new(&format!("m{n}")).request());
    let clients = requests.each_ref().map(|request| {
        let mut client = Client::connect(daemon.address, Wire::ZeroMq);
        client.send(&request.bytes()).unwrap();
        client
    });
    wait_until("the requests to arrive", || state.keys().len() == 5);
    daemon.signal(Signal::TERM);
    for (request, mut client) in requests.iter().zip(clients) {
        assert!(request.read(&client.receive().unwrap()).is_accepted());
    }
    assert!(daemon.wait().success());
    assert!(!daemon.log().contains("did not finish"));
}

#[test]
fn the_json_log_has_one_object_on_each_line_and_no_secret() {
    let state = State::new("auto_accept = true\n[log]\nformat = 'json'\nlevel = 'debug'");
    let daemon = Daemon::start(&state);
    let grant = Minion::new("a\"\n}").sign_in(daemon.address).grant();
    let line: serde_json::Value = serde_json::from_str(&daemon.logged(&["\"sign-in\""])).unwrap();
    assert_eq!(
        [&line["outcome"], &line["id"], &line["address"]],
        ["accepted", "a\"\\n}", "127.0.0.1"]
    );
    let log = daemon.log();
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
    let private = Key::master().private_pem.lines().nth(9).unwrap();
    for secret in [&grant.aes[..], &grant.session, private.as_bytes()] {
        assert!(!log.contains(str::from_utf8(secret).unwrap()));
    }
}

#[test]
fn a_port_in_use_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let started =
        Daemon::try_start(&State::new(""), |command| _ = command.args(["--listen", &address]));
    assert!(started.err().unwrap().contains(&format!("cannot listen on {address}")));
}

#[test]
fn a_folder_that_is_not_ours_to_use_is_refused() {
    let salt = State::new("");
    salt.write("state/minions/web1", &Key::nth(0).public_pem);
    assert!(Daemon::refusal(&salt).contains("saltgate import"));
    let newer = State::new("");
    newer.write("state/format", "saltgate state 2\n");
    assert!(Daemon::refusal(&newer).contains("newer saltgate"));
    let open = State::new("");
    open.chmod("state", 0o777);
    assert!(Daemon::refusal(&open).contains("anyone can write"));
    let emptied = State::new("");
    emptied.write("state/format", "saltgate state 1\n");
    assert!(Daemon::refusal(&emptied).contains("keys folder is gone"));
}
