//! Sign-ins that an RSA thread answers together, and the choice of the back end.

use std::process::Command;
use std::sync::Arc;

use saltgate::internal::Config;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::store::{Action, Change};
use saltgate_proto::crypto::Backend;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::{Outcome, ShedCause};

use crate::support::{
    Client, Daemon, Embedded, Key, Minion, Monitor, Reply, Request, State, Turnstile, Wire,
    wait_until,
};

/// A server whose one RSA thread can be held, and panics at the id `doomed`.
struct Rig {
    server: Embedded,
    turnstile: Arc<Turnstile>,
    _state: State,
}

impl Rig {
    fn for_each_vector_backend(minions: &[&Minion<'_>], test: impl Fn(&Self)) {
        let backends = Backend::ALL.into_iter().chain([Backend::PlainIfma]);
        for rsa_backend in backends.filter(|each| each.kernel().is_some()) {
            let state = State::in_memory(&format!("rsa_threads = 1\n{}", Monitor::SETTING));
            for minion in minions {
                state.put_key("accepted", &minion.id, &minion.key.public_pem);
            }
            let turnstile = Arc::<Turnstile>::default();
            let held = Arc::clone(&turnstile);
            let work = move |id: Option<&MinionId>| match id.map(MinionId::as_str) {
                Some("doomed") => std::panic::resume_unwind(Box::new("injected fault")),
                _ => held.pass(),
            };
            let hooks = TestHooks { work: Some(Arc::new(work)), ..TestHooks::default() };
            let config = Config { rsa_backend, ..Embedded::config(&state).unwrap() };
            test(&Self { server: Embedded::start_with(config, hooks), turnstile, _state: state });
        }
    }

    /// Holds the thread until all wait, each on a connection of its own.
    fn queue(
        &self,
        requests: &[Request<'_>],
        meanwhile: impl FnOnce(&mut Vec<Client>),
    ) -> Vec<Client> {
        let send = |request: &Request<'_>| {
            let mut client = Client::connect(self.server.address, Wire::WebSocket);
            client.send(&request.bytes()).unwrap();
            client
        };
        let mut lure = None;
        let held = self.turnstile.catch(|| lure = Some(send(&Minion::new("lure").request())));
        let mut clients = Vec::new();
        for request in requests {
            clients.push(send(request));
            wait_until("its place", || self.gate().queue_depth() == clients.len());
        }
        meanwhile(&mut clients);
        drop(held);
        lure.unwrap().receive().unwrap();
        clients
    }

    fn together(&self, requests: &[Request<'_>], meanwhile: impl FnOnce()) -> Vec<Reply> {
        let clients = self.queue(requests, |_| meanwhile());
        let read = |(request, mut client): (&Request<'_>, Client)| {
            request.read(&client.receive().unwrap())
        };
        requests.iter().zip(clients).map(read).collect()
    }

    fn gate(&self) -> &saltgate_core::sign_in::Auth {
        self.server.server.auth().unwrap()
    }
}

/// Whether each was accepted with its token.
fn complete(replies: &[Reply]) -> Vec<bool> {
    replies
        .iter()
        .map(|reply| matches!(reply, Reply::Accepted(grant) if grant.token_returned))
        .collect()
}

#[test]
fn each_minion_of_a_mixed_batch_gets_what_it_would_get_alone() {
    let keys = [Key::generate(3072), Key::generate(2176)];
    let known = [
        Minion::new("a"),
        Minion { sha224: true, ..Minion::with_key("b", &keys[0]) },
        Minion { with_token: false, ..Minion::with_key("c", Key::nth(1)) },
        Minion::with_key("d", &keys[1]),
        Minion::with_key("e", Key::nth(2)),
    ];
    let [a, b, c, d, e] = &known;
    let requests = [
        a.request().set("token", vec![1_u8; 256]),
        b.request(),
        c.request(),
        d.request(),
        e.request().set("token", vec![0xff_u8; 256]),
        Minion::new("stranger").request(),
        a.request(),
        Minion::with_key("a", Key::nth(1)).request(),
        e.request(),
    ];
    Rig::for_each_vector_backend(&known.each_ref(), |rig| {
        let alone = requests.each_ref().map(|request| request.send_to(rig.server.address));
        assert_eq!(complete(&alone), [0, 1, 0, 1, 0, 0, 1, 0, 1].map(|bit| bit == 1));
        assert_eq!(rig.together(&requests, || {}), alone);
    });
}

#[test]
fn a_panic_or_a_revocation_costs_only_its_own_sign_in() {
    let minions = ["a", "doomed", "revoked", "b"].map(Minion::new);
    Rig::for_each_vector_backend(&minions.each_ref(), |rig| {
        let replies = rig.together(&minions.each_ref().map(Minion::request), || {
            let (store, id) = (rig.gate().store(), MinionId::stored(b"revoked").unwrap());
            let action = Action::Delete(store.current(&id).unwrap().unwrap());
            assert!(store.apply(&[Change { id, action }])[0].is_ok());
        });
        assert_eq!(complete(&replies), [true, false, false, true]);
        assert_eq!(replies[1..3], [Reply::bad_load(), Reply::Pending]);
        wait_until("the panic to be counted", || rig.server.metrics().rsa_restarts.get() == 1);
    });
}

#[test]
fn a_minion_that_hangs_up_is_left_out_of_its_batch() {
    let minion = Minion::new("a");
    Rig::for_each_vector_backend(&[&minion], |rig| {
        let clients = rig.queue(&[(); 3].map(|()| minion.request()), |clients| {
            clients.remove(1);
            wait_until("the hang-up", || {
                rig.server.counted(Outcome::Shed(ShedCause::Abandoned)) == 1
            });
        });
        clients.into_iter().for_each(|mut client| assert!(client.receive().unwrap().is_map()));
        assert_eq!(rig.server.metrics().replies_built.get(), 3);
    });
}

#[test]
fn a_fault_in_the_lanes_sends_nothing_is_counted_and_brings_in_aws_lc() {
    // With tokens it strikes a decryption, and without them a signature.
    for with_token in [true, false] {
        let minion = Minion { with_token, ..Minion::new("a") };
        Rig::for_each_vector_backend(&[&minion], |rig| {
            let requests = [(); 3].map(|()| minion.request());
            let replies = rig.together(&requests, || rig.gate().master().key.inject_fault());
            assert_eq!(replies[0], Reply::bad_load(), "WebSocket's stand-in for silence");
            assert_eq!([replies[1].is_accepted(), replies[2].is_accepted()], [true; 2]);
            assert_eq!(rig.server.counted(Outcome::Failed), 1);
            let samples = rig.server.monitor().scrape();
            assert_eq!(samples["saltgate_rsa_faults_total"], 1.0);
            assert_eq!(samples["saltgate_rsa_backend{backend=aws-lc}"], 1.0);
            assert!(rig.together(&requests, || {}).iter().all(Reply::is_accepted));
        });
    }
}

#[test]
fn a_signature_shares_its_pass_with_the_token_of_a_later_sign_in() {
    let minions = ["first", "later"].map(Minion::new);
    Rig::for_each_vector_backend(&minions.each_ref(), |rig| {
        let send = |minion: &Minion<'_>| {
            let mut client = Client::connect(rig.server.address, Wire::WebSocket);
            client.send(&minion.request().bytes()).unwrap();
            client
        };
        let mut clients = Vec::new();
        let held = rig.turnstile.catch(|| clients.push(send(&minions[0])));
        clients.push(send(&minions[1]));
        wait_until("its place", || rig.gate().queue_depth() == 1);
        // A lone operation goes to AWS-LC, so only a shared pass can meet this fault.
        rig.gate().master().key.inject_fault();
        drop(held);
        let is_answered = clients.iter_mut().map(|client| client.receive().unwrap().is_map());
        assert_eq!(Vec::from_iter(is_answered), [false, true]);
        assert_eq!(rig.server.metrics().rsa_faults.get(), 1);
    });
}

#[test]
fn a_fault_at_start_up_brings_in_aws_lc_before_any_sign_in() {
    let state = State::new(&format!("auto_accept = true\n{}", Monitor::SETTING));
    let config = Config { rsa_backend: Backend::PlainIfma, ..Embedded::config(&state).unwrap() };
    let server =
        Embedded::start_with(config, TestHooks { rsa_fault: true, ..TestHooks::default() });
    let samples = server.monitor().scrape();
    assert_eq!(samples["saltgate_rsa_faults_total"], 1.0);
    assert_eq!(samples["saltgate_rsa_backend{backend=aws-lc}"], 1.0);
    assert!(Minion::new("a").sign_in(server.address).is_accepted());
}

#[test]
fn the_log_and_a_metric_name_the_back_end_and_a_missing_one_is_refused() {
    for backend in Backend::ALL.into_iter().chain([Backend::Auto]) {
        let state =
            State::new(&format!("rsa_backend = '{}'\n{}", backend.name(), Monitor::SETTING));
        if !backend.is_available() {
            assert!(Daemon::refusal(&state).contains("this processor lacks it"));
            continue;
        }
        let daemon = Daemon::start(&state);
        let mut raised = daemon.monitor().scrape();
        raised.retain(|name, value| name.starts_with("saltgate_rsa_") && *value != 0.0);
        let gauge = |it: Backend| format!("saltgate_rsa_backend{{backend={}}}", it.name());
        let used =
            Backend::ALL.into_iter().find(|&it| raised.get(&gauge(it)) == Some(&1.0)).unwrap();
        assert_eq!(raised.len(), 1, "{raised:?}");
        assert!(used == backend || (backend == Backend::Auto && used != Backend::Portable));
        daemon.logged(&["started", &format!("rsa_backend=\"{}\"", used.name())]);
    }
}

#[test]
fn the_version_names_the_widest_back_end_that_the_processor_has() {
    let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let known = [("avx512ifma", "avx512-ifma"), ("avx512f", "avx512"), ("avx2", "avx2")];
    let name =
        known.iter().find(|(flag, _)| flags.contains(flag)).map_or("aws-lc", |found| found.1);
    let output = Command::new(env!("CARGO_BIN_EXE_saltgate")).arg("--version").output().unwrap();
    let expected = format!("saltgate {}\nRSA back end: {name}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}
