//! Which programs may be a hook, and which answers are believed.

use std::process::Command;

use crate::support::enrolment::install_hook;
use crate::support::operator::give_away;
use crate::support::{Daemon, Minion, Reply, State};

const SETTINGS: &str = "[hook]\nprogram = 'hook'";

#[test]
fn a_program_that_a_stranger_could_change_stops_the_start() {
    let state = State::in_memory(SETTINGS);
    install_hook(&state);
    for mode in [0o757, 0o775] {
        state.chmod("hook", mode);
        let log = Daemon::refusal(&state);
        assert!(log.contains("hook.program") && log.contains("chmod it to 755"), "{log}");
    }
    state.chmod("hook", 0o755);
    let owner = give_away(&state.path("hook"));
    assert!(Daemon::refusal(&state).contains(&format!("it belongs to user {owner}")));
}

#[test]
fn so_does_a_list_of_authorities() {
    let state = State::in_memory("[hook]\nurl = 'https://localhost'\nca_certs = 'ca.crt'");
    state.write("ca.crt", "");
    state.chmod("ca.crt", 0o664);
    let log = Daemon::refusal(&state);
    assert!(log.contains("hook.ca_certs") && log.contains("chmod it to 644"), "{log}");
}

#[test]
fn an_action_is_one_word_and_nothing_that_holds_it() {
    let state = State::in_memory(SETTINGS);
    let script = state.write("hook.sh", "#!/bin/sh\nexec cat \"${0%/*}/answer\"\n");
    let mut install = Command::new("install");
    assert!(install.arg(script).arg(state.path("hook")).status().unwrap().success());
    let daemon = Daemon::start(&state);
    let sign_in = |action: &str| {
        state.write("answer", format!(r#"{{"action": {action}}}"#));
        Minion::new("web1").sign_in(daemon.address)
    };
    for action in [r#"{"accept": null}"#, r#"["accept"]"#, "0", r#""hold", "action": "accept""#] {
        assert_eq!(sign_in(action), Reply::Pending, "{action}");
    }
    assert!(sign_in(r#""accept""#).is_accepted());
}
