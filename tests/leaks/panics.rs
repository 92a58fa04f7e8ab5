//! A panic fails one request, is counted, and leaves nothing behind.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Step;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::Outcome;

use crate::support::{Client, Embedded, Key, Minion, Reply, State, Wire, wait_until};
use crate::usage::Baseline;

const PANICS: u64 = 20;

/// Unwinds like any panic, but prints nothing.
fn inject_panic() -> ! {
    std::panic::resume_unwind(Box::new("injected fault"))
}

/// Runs `doom` again and again, while another minion keeps signing in on one connection.
fn survive(hooks: TestHooks, outcome: Outcome, counted: fn(&Embedded) -> u64, doom: fn(&Embedded)) {
    let state = State::in_memory("rsa_threads = 1\nauto_accept = true");
    state.put_key("accepted", "doomed", &Key::nth(0).public_pem);
    let server = Embedded::start(&state, hooks);
    let mut connection = Client::connect(server.address, Wire::ZeroMq);
    let mut bystander =
        || assert!(Minion::new("bystander").request().send_on(&mut connection).is_accepted());
    bystander();
    let baseline = Baseline::take(&server);
    for round in 1..=PANICS {
        doom(&server);
        wait_until("the panic to be counted", || counted(&server) == round);
        wait_until("the request's outcome", || server.counted(outcome) == round);
        bystander();
    }
    baseline.assert_regained();
    assert_eq!(server.metrics().requests.get(), 1 + 2 * PANICS);
    assert!(Minion::new("newcomer").sign_in(server.address).is_accepted());
}

pub fn in_rsa_threads() {
    let threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = Arc::clone(&threads);
    let work = Arc::new(move |id: Option<&MinionId>| {
        seen.lock().insert(std::thread::current().id());
        if id.is_some_and(|id| id.as_str() == "doomed") {
            inject_panic();
        }
    });
    let hooks = TestHooks { work: Some(work), ..TestHooks::default() };
    let counted = |server: &Embedded| server.metrics().rsa_restarts.get();
    survive(hooks, Outcome::Failed, counted, |server| {
        let mut client = Client::connect(server.address, Wire::WebSocket);
        assert_eq!(Minion::new("doomed").request().send_on(&mut client), Reply::bad_load());
    });
    assert_eq!(threads.lock().len() as u64, 1 + PANICS, "each panic brings a new thread");
}

pub fn in_the_key_writer() {
    // At the rename, so that the shard's lock is held.
    let disk = Arc::new(|step: Step<'_>| match step {
        Step::Rename(_, to) if to.ends_with("/unwritable") => inject_panic(),
        _ => Ok(()),
    });
    let hooks = TestHooks { disk: Some(disk), ..TestHooks::default() };
    let counted = |server: &Embedded| server.metrics().key_writer_restarts.get();
    survive(hooks, Outcome::Retry, counted, |server| {
        assert_eq!(Minion::new("unwritable").sign_in(server.address), Reply::Pending);
        let staging = server.server.auth().unwrap().store().disk().path().join("staging");
        assert_eq!(staging.read_dir().unwrap().count(), 0, "a staged key was left behind");
    });
}

pub fn in_connection_tasks() {
    // A stored key is read on the connection's own task.
    let disk = Arc::new(|step: Step<'_>| match step {
        Step::Read(path) if path.ends_with("/doomed") => inject_panic(),
        _ => Ok(()),
    });
    let hooks = TestHooks { disk: Some(disk), ..TestHooks::default() };
    let counted = |server: &Embedded| server.metrics().connection_panics.get();
    survive(hooks, Outcome::Failed, counted, |server| {
        let mut client = Client::connect(server.address, Wire::ZeroMq);
        client.send(&Minion::new("doomed").request().bytes()).unwrap();
        assert_eq!(client.receive().unwrap_err().kind(), std::io::ErrorKind::UnexpectedEof);
    });
}
