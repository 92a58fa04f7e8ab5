//! Calls of the policy hook, most of which fail or hang.

use std::fs;

use saltgate_core::sign_in::TestHooks;

use crate::support::enrolment::{hook_processes, http_hook, install_hook};
use crate::support::{Client, Embedded, Minion, State, Wire, wait_until};
use crate::usage::Baseline;

const KINDS: [&str; 10] =
    ["hold", "other", "fail", "junk", "silent", "flood", "killed", "hang", "litter", "hang2"];
const LIMITS: &str = "timeout_ms = 100\nconcurrency = 16";

/// The last minion of each ten hangs up during its call.
fn call(server: &Embedded, calls: u64) {
    let requests = KINDS.map(|id| Minion { with_token: false, ..Minion::new(id) }.request());
    for _ in 0..calls / 10 {
        let mut clients = KINDS.map(|_| Client::connect(server.address, Wire::Tcp));
        clients.iter_mut().zip(&requests).for_each(|(to, it)| to.send(&it.bytes()).unwrap());
        for (client, request) in clients.iter_mut().zip(&requests).take(7) {
            assert!(!request.read(&client.receive().unwrap()).is_accepted());
        }
        let [.., mut hanging, mut littering, leaving] = clients;
        drop(leaving);
        hanging.receive().and(littering.receive()).unwrap();
    }
}

fn assert_no_leak(server: &Embedded, calls: u64) {
    let baseline = Baseline::take(server).warm_up(|| call(server, 20));
    call(server, calls);
    baseline.assert_regained();
}

pub fn program(calls: u64) {
    let state = State::in_memory(&format!("[hook]\nprogram = 'hook'\n{LIMITS}"));
    install_hook(&state);
    assert_no_leak(&Embedded::start(&state, TestHooks::default()), calls);
    assert!(hook_processes(&state).0 > 0);
    wait_until("the hook's processes to end", || hook_processes(&state).1 == 0);
    let no_child = rustix::process::wait(rustix::process::WaitOptions::NOHANG);
    assert_eq!(no_child.err(), Some(rustix::io::Errno::CHILD));
    let asked = fs::read_to_string(state.path("asked")).unwrap().lines().count();
    print!("{asked} questions read ");
}

pub fn service(calls: u64) {
    let service = http_hook(2 * usize::try_from(calls).unwrap(), None, |_, _| {});
    let state = State::in_memory(&format!("[hook]\nurl = 'http://{service}'\n{LIMITS}"));
    assert_no_leak(&Embedded::start(&state, TestHooks::default()), calls);
}
