//! Many rounds of one outcome on every transport, each round on a new connection.

use std::io;
use std::sync::Arc;

use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Step;
use saltgate_proto::outcome::{Outcome, ShedCause};

use crate::links::{AnyClient, Link, send_half};
use crate::support::{
    Client, Embedded, Key, Minion, SelfSigned, State, Turnstile, Wire, wait_until,
};
use crate::usage::Baseline;

/// The most rounds on each transport that wait side by side.
const LARGEST_BATCH: u64 = 200;

struct Rig {
    server: Embedded,
    certificate: SelfSigned,
    state: State,
}

impl Rig {
    fn new(settings: &str, hooks: TestHooks) -> Self {
        let state =
            State::in_memory(&format!("rsa_threads = 1\n{settings}\n{}", SelfSigned::TABLE));
        let certificate = SelfSigned::install(&state);
        state.put_key("accepted", "known", &Key::nth(0).public_pem);
        Self { server: Embedded::start(&state, hooks), certificate, state }
    }

    /// `count` connections on each transport, each opened when it is asked for.
    fn clients(&self, count: u64) -> impl Iterator<Item = io::Result<AnyClient>> {
        let links = (0..count).flat_map(|_| Link::ALL);
        links.map(|link| link.open(self.server.address, &self.certificate))
    }

    /// Has `batch` play all the rounds, and checks that `counted` rose by one for each.
    fn repeat(&self, rounds: u64, counted: impl Fn() -> u64, batch: impl Fn(u64)) {
        let size = rounds.min(LARGEST_BATCH);
        let play = || {
            let expected = counted() + size * Link::ALL.len() as u64;
            batch(size);
            wait_until("each round to be counted", || counted() >= expected);
            assert_eq!(counted(), expected);
        };
        let baseline = Baseline::take(&self.server).warm_up(play);
        (0..rounds.div_ceil(size)).for_each(|_| play());
        baseline.assert_regained();
    }

    fn repeat_exchange(&self, rounds: u64, request: &[u8], outcome: Outcome, after: impl Fn()) {
        let batch = |size| {
            for client in self.clients(size) {
                client.unwrap().exchange(request);
                after();
            }
        };
        self.repeat(rounds, || self.server.counted(outcome), batch);
    }

    /// Runs `case` while the only RSA thread is stuck, so that every sign-in stays in the queue.
    fn with_stuck_worker(settings: &str, case: impl FnOnce(&Self)) {
        let turnstile = Arc::<Turnstile>::default();
        let rig = Self::new(settings, turnstile.before_each_job());
        let mut first = Client::connect(rig.server.address, Wire::Tcp);
        let _stuck = turnstile.catch(|| first.send(&request("known")).unwrap());
        case(&rig);
    }
}

/// Without a token, which would double the RSA work.
fn request(id: &str) -> Vec<u8> {
    Minion { with_token: false, ..Minion::new(id) }.request().bytes()
}

pub fn accepted(rounds: u64) {
    let with_token = Minion::new("known").request().bytes();
    Rig::new("", TestHooks::default()).repeat_exchange(
        rounds,
        &with_token,
        Outcome::Accepted,
        || {},
    );
}

pub fn accepted_at_first_contact(rounds: u64) {
    let rig = Rig::new("auto_accept = true", TestHooks::default());
    let forget = || std::fs::remove_file(rig.state.key_path("accepted", "new")).unwrap();
    rig.repeat_exchange(rounds, &request("new"), Outcome::Accepted, forget);
}

pub fn pending(rounds: u64) {
    let rig = Rig::new("", TestHooks::default());
    rig.repeat_exchange(rounds, &request("new"), Outcome::Pending, || {});
}

pub fn denied(rounds: u64) {
    let impostor = Minion::with_key("known", Key::nth(1)).request().bytes();
    Rig::new("", TestHooks::default()).repeat_exchange(rounds, &impostor, Outcome::Denied, || {});
}

pub fn malformed(rounds: u64) {
    let keyless = Minion::new("known").request().without("pub").bytes();
    Rig::new("", TestHooks::default()).repeat_exchange(rounds, &keyless, Outcome::Malformed, || {});
}

pub fn store_error(rounds: u64) {
    // The last sync, so that each round writes, locks, renames and takes all of it back.
    let disk = Arc::new(|step: Step<'_>| match step {
        Step::Sync(path) if path.ends_with("/accepted") => Err(rustix::io::Errno::IO.into()),
        _ => Ok(()),
    });
    let rig =
        Rig::new("auto_accept = true", TestHooks { disk: Some(disk), ..TestHooks::default() });
    rig.repeat_exchange(rounds, &request("new"), Outcome::Retry, || {});
    assert_eq!(rig.state.dir().join("staging").read_dir().unwrap().count(), 0);
}

pub fn timed_out_sending(rounds: u64) {
    let rig = Rig::new("[limits]\nstall_seconds = 1", TestHooks::default());
    let batch = |size| {
        // On a busy machine the opening itself may time out, which counts the same.
        let mut clients = Vec::new();
        for mut client in rig.clients(size).flatten() {
            let _ = send_half(&mut client);
            clients.push(client);
        }
        assert!(clients.iter_mut().all(|client| client.receive().is_err()));
    };
    rig.repeat(rounds, || rig.server.metrics().closed_slow.get(), batch);
}

pub fn timed_out_in_the_queue(rounds: u64) {
    Rig::with_stuck_worker("[limits]\nsign_in_wait_seconds = 2", |rig| {
        let expired = || rig.server.counted(Outcome::Shed(ShedCause::Expired));
        let request = request("known");
        rig.repeat(rounds, expired, |size| {
            let (before, mut clients) = (expired(), Vec::new());
            for client in rig.clients(size) {
                let mut client = client.unwrap();
                client.send(&request).unwrap();
                clients.push(client);
            }
            wait_until("all to expire", || expired() == before + clients.len() as u64);
        });
        assert_eq!(rig.server.server.auth().unwrap().queue_depth(), 0);
    });
}

pub fn hung_up_sending(rounds: u64) {
    let rig = Rig::new("", TestHooks::default());
    let (open, seen) = (|| rig.server.server.port.connections().open(), std::cell::Cell::new(0));
    let batch = |size| {
        let mut clients = Vec::new();
        for client in rig.clients(size) {
            let mut client = client.unwrap();
            send_half(&mut client).unwrap();
            clients.push(client);
            // In small groups, so that none of them meets the server's own deadline first.
            if clients.len() == 5 * Link::ALL.len() {
                wait_until("the server to hold them", || open() == clients.len());
                seen.set(seen.get() + open() as u64);
                clients.clear();
                wait_until("the server to let go", || open() == 0);
            }
        }
    };
    rig.repeat(rounds, || seen.get(), batch);
    let metrics = rig.server.metrics();
    assert_eq!((metrics.requests.get(), metrics.closed_malformed.get()), (0, 0));
}

pub fn hung_up_in_the_queue(rounds: u64) {
    Rig::with_stuck_worker("", |rig| {
        let abandoned = || rig.server.counted(Outcome::Shed(ShedCause::Abandoned));
        let request = request("known");
        let queued = || rig.server.server.auth().unwrap().queue_depth();
        rig.repeat(rounds, abandoned, |size| {
            for _ in 0..size / 5 {
                let mut clients: Vec<_> = rig.clients(5).map(Result::unwrap).collect();
                clients.iter_mut().for_each(|client| client.send(&request).unwrap());
                wait_until("all to be queued", || queued() == clients.len());
                drop(clients);
                wait_until("the queue to empty", || queued() == 0);
            }
        });
    });
}
