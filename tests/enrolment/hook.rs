//! The policy hook, as a program and as an HTTP service.

use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::enrolment::{
    audit, hook_processes, http_hook, install_hook, offer, send_from, token, tokens,
};
use crate::support::operator::{fingerprint, pem, state_with};
use crate::support::{Client, Daemon, Minion, Monitor, Reply, SelfSigned, State, Wire, wait_until};

fn with_program(settings: &str, hook_settings: &str) -> State {
    let state = State::in_memory(&format!("{settings}\n[hook]\nprogram = 'hook'\n{hook_settings}"));
    install_hook(&state);
    state
}

fn questions(state: &State) -> Vec<Value> {
    let asked = fs::read_to_string(state.path("asked")).unwrap_or_default();
    asked.lines().map(|line| line.parse().unwrap()).collect()
}

/// The daemon has `auto_accept`, so only the hook can keep a key out.
fn assert_obeyed(state: &State, daemon: &Daemon, failures: &[(&str, &str)]) {
    let sign_in = |id| send_from(2, &Minion::new(id).request(), daemon.address);
    assert!(sign_in("accept").is_accepted() && sign_in("other").is_accepted());
    assert_eq!([sign_in("reject"), sign_in("hold")], [Reply::Refused, Reply::Pending]);
    for (id, reason) in failures {
        assert_eq!(sign_in(id), Reply::Pending, "{id}");
        assert!(state.key_path("pending", id).exists());
        daemon.logged(&[&format!("\"{id}\""), "the policy hook failed", reason]);
    }
    let admissions = audit(state, "admissions");
    assert_eq!([&admissions[0]["by"], &admissions[0]["address"]], ["hook", "127.0.0.2"]);
    assert_eq!([&admissions[1]["by"], &audit(state, "attempts")[0]["by"]], ["autosign", "hook"]);
}

#[test]
fn a_program_decides_and_any_failure_leaves_the_key_pending() {
    let state = with_program("auto_accept = true", "");
    let daemon = Daemon::start(&state);
    let failures = [
        ("fail", "[2J inventory"),
        ("junk", "not a JSON object"),
        ("silent", "not a JSON object"),
        ("flood", "over 4096 bytes"),
        ("killed", "signal: 9"),
        ("hang", "no answer within 2000 ms"),
    ];
    assert_obeyed(&state, &daemon, &failures);
    assert!(!daemon.log().contains('\x1b'));
    assert_eq!(Minion::new("litter").sign_in(daemon.address), Reply::Pending);
    daemon.logged(&["litter", "the policy hook holds it"]);
    wait_until("the hook's processes to end", || hook_processes(&state) == (3, 0));
    fs::remove_file(state.path("hook")).unwrap();
    assert_eq!(Minion::new("accept2").sign_in(daemon.address), Reply::Pending);
}

#[test]
fn a_service_decides_and_any_failure_leaves_the_key_pending() {
    let heads = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&heads);
    let service = http_hook(11, None, move |head, _| heard.lock().push(head));
    let hook = format!("[hook]\nurl = 'http://{service}/ask?site=1'\nbearer_file = 'bearer'");
    let state = State::in_memory(&format!("auto_accept = true\n{hook}"));
    state.write("bearer", "hunter2\n");
    let daemon = Daemon::start(&state);
    let failures = [
        ("fail", "500"),
        ("moved", "302"),
        ("junk", "not a JSON object"),
        ("silent", "closed"),
        ("flood", "length limit"),
        ("killed", "its answer"),
        ("hang", "no answer within 2000 ms"),
        ("accept2", "cannot connect"),
    ];
    assert_obeyed(&state, &daemon, &failures);
    let head = heads.lock()[0].clone();
    for part in ["POST /ask?site=1 HTTP/1.1", "application/json", "authorization: Bearer hunter2"] {
        assert!(head.contains(part), "{head}");
    }
    assert!(!daemon.log().contains("hunter2") && !daemon.log().contains("site=1"));
}

#[test]
fn over_https_only_the_named_authority_is_believed() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider);
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    let tls = tls.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    let service = http_hook(2, Some(tls.into()), |_, _| {});
    let state =
        State::in_memory(&format!("[hook]\nurl = 'https://{service}'\nca_certs = 'server.crt'"));
    SelfSigned::install(&state);
    let daemon = Daemon::start(&state);
    assert_eq!(Minion::new("accept").sign_in(daemon.address), Reply::Pending);
    daemon.logged(&["the policy hook failed", "certificate"]);
    drop(daemon);
    state.write("server.crt", made.cert.pem());
    assert!(Minion::new("accept").sign_in(Daemon::start(&state).address).is_accepted());
}

#[test]
fn the_question_is_json_without_the_token_and_no_shell_reads_it() {
    let state = with_program("", "arguments = ['$(touch owned); x']");
    let daemon = Daemon::try_start(&state, |command| _ = command.env("SALTGATE_KEY_PASS", "pass"));
    let (daemon, token) = (daemon.unwrap(), token(&state, ""));
    let id = "x\"; touch owned; `touch owned`\n'";
    assert_eq!(offer("hold", 0, &*token).send_to(daemon.address), Reply::Pending);
    assert_eq!(offer("fail", 0, &*token).send_to(daemon.address), Reply::Pending);
    assert!(send_from(2, &offer(id, 0, &*token), daemon.address).is_accepted());
    let expected = json!({
        "version": 1, "id": id, "address": "127.0.0.2", "fingerprint": fingerprint(pem(0)),
        "public_key": pem(0).trim(), "grains": {"rack": "r7"}, "token": tokens(&state)[0]["name"],
    });
    assert_eq!(questions(&state)[2..], [expected]);
    assert_eq!(fs::read_to_string(state.path("argument")).unwrap(), "$(touch owned); x");
    assert!(!state.path("owned").exists());
}

#[test]
fn the_hook_is_not_asked_about_what_is_decided_already() {
    let rules = "autoreject_file = 'out'\n[[rule]]\naction = 'hold'\nid = 'accept1'\n\
                 [[rule]]\naction = 'accept'";
    let state = state_with(&[("accepted", "reject1", 0), ("rejected", "accept2", 0)]);
    state.put_key("pending", "reject2", pem(1));
    state.configure(&format!("{rules}\n[hook]\nprogram = 'hook'"));
    state.write("out", "accept3\n");
    install_hook(&state);
    let daemon = Daemon::start(&state);
    let gets_in = |id| Minion::new(id).sign_in(daemon.address).is_accepted();
    assert!(gets_in("reject1"));
    assert_eq!(["accept1", "accept2", "accept3", "reject2"].map(gets_in), [false; 4]);
    assert_eq!(questions(&state).len(), 0);
    assert_eq!(["hold", "other"].map(gets_in), [false, true]);
}

#[test]
fn an_answer_that_rested_on_a_token_does_not_outlive_its_loss_to_a_rival() {
    let state = with_program("", "");
    let (daemon, token) = (Daemon::start(&state), token(&state, ""));
    let requests = ["bearer1", "bearer2", "bearer3"].map(|id| offer(id, 0, &*token));
    let address = daemon.address;
    std::thread::scope(|scope| {
        requests.iter().for_each(|request| drop(scope.spawn(move || request.send_to(address))));
    });
    assert_eq!(state.keys().iter().filter(|key| key.starts_with("accepted/")).count(), 1);
}

#[test]
fn calls_are_capped_and_hanging_ones_hold_up_no_known_minion() {
    let state = with_program(Monitor::SETTING, "concurrency = 2\ntimeout_ms = 3000");
    let daemon = Daemon::start(&state);
    state.put_key("accepted", "web1", pem(0));
    let requests = Vec::from_iter((0..6).map(|n| Minion::new(&format!("hang{n}")).request()));
    let mut clients = Vec::new();
    for request in &requests {
        clients.push(Client::connect(daemon.address, Wire::Tcp));
        clients.last_mut().unwrap().send(&request.bytes()).unwrap();
    }
    wait_until("two calls", || hook_processes(&state).0 == 4);
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
    assert_eq!(hook_processes(&state), (4, 4));
    for (request, mut client) in requests.iter().zip(clients) {
        assert_eq!(request.read(&client.receive().unwrap()), Reply::Pending);
    }
    assert_eq!(questions(&state).len(), 2);
    assert_eq!(daemon.monitor().scrape()["saltgate_hook_calls_total{result=failed}"], 6.0);
}

#[test]
fn a_hook_that_could_never_work_stops_the_start() {
    for (settings, remedy) in [
        ("", "either program or url"),
        ("program = 'hook --ask'", "with no arguments"),
        ("program = 'hook.sh'", "not executable"),
        ("program = 'hook'\ntimeout_ms = 5000", "1 to 3000"),
        ("program = 'hook'\nconcurrency = 0", "1 to 16"),
        ("url = 'localhost:80'", "write http://"),
        ("url = 'http://localhost:99999'", "write http://"),
        ("url = 'http://me:hunter2@localhost'", "bearer_file"),
        ("url = 'https://localhost'", "ca_certs"),
    ] {
        let state = State::in_memory(&format!("[hook]\n{settings}"));
        install_hook(&state);
        let log = Daemon::refusal(&state);
        assert!(log.contains(remedy) && !log.contains("hunter2"), "{log}");
    }
}
