//! What happens to requests that cannot all be served.

use std::io::Read;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use saltgate_core::sign_in::TestHooks;
use saltgate_proto::id::MinionId;
use saltgate_proto::outcome::{Outcome, ShedCause};

use crate::support::{Client, Daemon, Embedded, Key, Minion, Reply, State, Wire, wait_until};

/// A server with one RSA thread, which stands still while `stall` is locked for writing.
pub fn stalling_server(state: &State, stall: &Arc<RwLock<()>>) -> Embedded {
    state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    let stall = Arc::clone(stall);
    let hook = move |_: Option<&MinionId>| drop(stall.read());
    let server =
        Embedded::start(state, TestHooks { work: Some(Arc::new(hook)), ..TestHooks::default() });
    assert!(Minion::new("web1").sign_in(server.address).is_accepted());
    server
}

/// Gives the RSA thread a request to stand still on.
pub fn occupy(server: &Embedded) -> Client {
    let (taken, mut client) =
        (server.metrics().replies_built.get(), Client::connect(server.address, Wire::Tcp));
    client.send(&Minion::new("web1").request().bytes()).unwrap();
    wait_until("the thread", || server.metrics().replies_built.get() > taken);
    client
}

#[test]
fn no_rsa_is_done_for_a_minion_that_hung_up_or_resent() {
    let (state, stall) = (State::new("rsa_threads = 1"), Arc::default());
    let server = stalling_server(&state, &stall);
    let stalled = stall.write().unwrap();
    let _first = occupy(&server);
    let request = Minion::new("web1").request();
    for wire in Wire::ALL {
        Client::connect(server.address, wire).send(&request.bytes()).unwrap();
    }
    let mut resender = Client::connect(server.address, Wire::Tcp);
    (0..5).for_each(|_| resender.send(&request.bytes()).unwrap());
    wait_until("the cancellations", || server.counted(Outcome::Shed(ShedCause::Abandoned)) == 7);
    drop(stalled);
    assert!(request.read(&resender.receive().unwrap()).is_accepted());
    assert_eq!(server.metrics().replies_built.get(), 3);
}

#[test]
fn what_is_shed_gets_silence_and_on_websocket_bad_load() {
    let (state, stall) = (
        State::new("rsa_threads = 1\n[limits]\nqueue = 1\nsign_in_wait_seconds = 4"),
        Arc::default(),
    );
    let server = stalling_server(&state, &stall);
    let stalled = stall.write().unwrap();
    let _first = occupy(&server);
    let request = Minion::new("web1").request();
    let mut clients = Wire::ALL.map(|wire| Client::connect(server.address, wire));
    clients[0].send(&request.bytes()).unwrap();
    wait_until("a full queue", || server.server.auth().unwrap().queue_depth() == 1);
    clients[1].send(&request.bytes()).unwrap();
    assert_eq!(request.send_on(&mut clients[2]), Reply::bad_load());
    wait_until("the deadline", || server.counted(Outcome::Shed(ShedCause::Expired)) == 1);
    assert_eq!(server.counted(Outcome::Shed(ShedCause::QueueFull)), 2);
    drop(stalled);
    // Nothing was sent meanwhile, so each connection's next reply is for its next request.
    for client in &mut clients {
        assert!(Minion::new("web1").request().send_on(client).is_accepted());
    }
}

#[test]
fn a_minion_that_waits_longer_than_salts_default_is_answered() {
    let (state, stall) = (State::new("rsa_threads = 1"), Arc::default());
    let server = stalling_server(&state, &stall);
    let stalled = stall.write().unwrap();
    let _first = occupy(&server);
    let request = Minion::new("web1").request();
    let mut clients = Wire::ALL.map(|wire| Client::connect(server.address, wire));
    clients.iter_mut().for_each(|client| client.send(&request.bytes()).unwrap());
    let mut leaving = Client::connect(server.address, Wire::ZeroMq);
    leaving.send(&request.bytes()).unwrap();
    wait_until("the queue", || server.server.auth().unwrap().queue_depth() == 4);
    std::thread::sleep(Duration::from_secs(5));
    drop(leaving);
    wait_until("its timeout", || server.counted(Outcome::Shed(ShedCause::Expired)) == 1);
    drop(stalled);
    for client in &mut clients {
        assert!(request.read(&client.receive().unwrap()).is_accepted());
    }
}

#[test]
fn a_minion_that_still_waits_is_answered_after_a_full_queue_without_resending() {
    let (state, stall) = (State::new("rsa_threads = 1\n[limits]\nqueue = 2"), Arc::default());
    let server = stalling_server(&state, &stall);
    let stalled = stall.write().unwrap();
    let _first = occupy(&server);
    let request = Minion::new("web1").request();
    let send = |wire| {
        let mut client = Client::connect(server.address, wire);
        client.send(&request.bytes()).unwrap();
        client
    };
    let _queued = [Wire::Tcp; 2].map(send);
    wait_until("a full queue", || server.server.auth().unwrap().queue_depth() == 2);
    let mut patient = [Wire::ZeroMq, Wire::Tcp].map(send);
    wait_until("the shedding", || server.counted(Outcome::Shed(ShedCause::QueueFull)) >= 2);
    drop(stalled);
    for client in &mut patient {
        assert!(request.read(&client.receive().unwrap()).is_accepted());
    }
}

#[test]
fn strangers_cannot_fill_the_queue_for_accepted_minions() {
    let (state, stall) = (State::new("rsa_threads = 1\n[limits]\nqueue = 2"), Arc::default());
    let server = stalling_server(&state, &stall);
    let stalled = stall.write().unwrap();
    let _first = occupy(&server);
    let _strangers = [(); 5].map(|()| {
        let mut client = Client::connect(server.address, Wire::Tcp);
        client.send(&Minion::new("x").request().set("pub", "junk").bytes()).unwrap();
        client
    });
    wait_until("the refusals", || server.counted(Outcome::Shed(ShedCause::QueueFull)) == 3);
    let (request, mut known) =
        (Minion::new("web1").request(), Client::connect(server.address, Wire::Tcp));
    known.send(&request.bytes()).unwrap();
    wait_until("its place", || server.server.auth().unwrap().queue_depth() == 3);
    drop(stalled);
    assert!(request.read(&known.receive().unwrap()).is_accepted());
}

#[test]
fn a_minion_with_an_outdated_master_key_is_slowed_and_its_neighbours_are_not() {
    let state = State::new("auto_accept = true");
    let server = Embedded::start(&state, TestHooks::default());
    let outdated = Minion::new("web1").request().set("token", vec![1_u8; 256]);
    assert!(!outdated.send_to(server.address).grant().token_returned);
    let _flood = [(); 40].map(|()| {
        let mut client = Client::connect(server.address, Wire::ZeroMq);
        client.send(&outdated.bytes()).unwrap();
        client
    });
    let mut elsewhere = Client::connect_from([127, 0, 0, 2].into(), server.address, Wire::ZeroMq);
    let neighbour = Minion::new("web2").request();
    for _ in 0..20 {
        assert!(neighbour.send_to(server.address).is_accepted());
    }
    assert!(Minion::new("web1").request().send_on(&mut elsewhere).grant().token_returned);
    let slowed = || server.counted(Outcome::Shed(ShedCause::RateLimited));
    wait_until("most to be turned away", || slowed() >= 20);
}

#[test]
fn new_keys_past_their_rate_are_not_stored() {
    let state = State::new("[limits]\nnew_keys_per_second = 1");
    let server = Embedded::start(&state, TestHooks::default());
    let mut client = Client::connect(server.address, Wire::WebSocket);
    let minion = |n| Minion { with_token: false, ..Minion::new(&format!("m{n}")) };
    let stored = (0..500)
        .take_while(|n| minion(*n).request().send_on(&mut client) == Reply::Pending)
        .count();
    assert!((20..500).contains(&stored), "{stored}");
    assert_eq!(
        (state.keys().len(), server.counted(Outcome::Shed(ShedCause::RateLimited))),
        (stored, 1)
    );
}

#[test]
fn out_of_descriptors_the_longest_idle_make_room() {
    let state = State::new("auto_accept = true\n[limits]\nstall_seconds = 3600");
    let daemon = Daemon::start(&state);
    // Lowered under the running daemon, so that it meets the kernel's limit and not its own.
    let limit = rustix::process::Rlimit { current: Some(100), maximum: Some(100) };
    let pid = rustix::process::Pid::from_raw(daemon.pid().try_into().unwrap());
    rustix::process::prlimit(pid, rustix::process::Resource::Nofile, limit).unwrap();
    let mut vanished: Vec<_> = (0..300).map(|_| Client::socket(daemon.address).unwrap()).collect();
    let minion = Minion::new("web1");
    wait_until("service", || minion.sign_in(daemon.address).is_accepted());
    assert_eq!(vanished[0].read(&mut [0]).unwrap(), 0);
}

#[test]
fn at_the_limit_on_connections_every_sign_in_still_succeeds() {
    let state = State::new("auto_accept = true\n[limits]\nconnections = 8\nstall_seconds = 3600");
    let server = Embedded::start(&state, TestHooks::default());
    let mut held: Vec<_> = (0..20).map(|_| Client::socket(server.address).unwrap()).collect();
    assert!(Minion::new("web1").sign_in(server.address).is_accepted());
    assert_eq!(server.metrics().closed_idle.get(), 13);
    assert_eq!(held[0].read(&mut [0]).unwrap(), 0);
    held[19].set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    assert!(held[19].read(&mut [0]).is_err(), "the newest is still open");
}

#[test]
#[ignore = "slow"]
fn four_hundred_minions_resending_to_a_server_for_twenty_a_second_are_in_within_twelve_rounds() {
    let state = State::new("auto_accept = true\n[limits]\nsign_ins_per_second = 20");
    let server = Embedded::start(&state, TestHooks::default());
    let mut waiting: Vec<_> = (0..400).map(|n| Minion::new(&format!("m{n}")).request()).collect();
    let mut rounds = 0;
    while !waiting.is_empty() {
        rounds += 1;
        assert!(rounds <= 12, "{} are still out", waiting.len());
        let mut clients: Vec<_> =
            waiting.iter().map(|_| Client::connect(server.address, Wire::ZeroMq)).collect();
        clients
            .iter_mut()
            .zip(&waiting)
            .for_each(|(client, request)| client.send(&request.bytes()).unwrap());
        // A round ends with the last reply, or when minions would give up and send again.
        let give_up = Instant::now() + Duration::from_secs(5);
        waiting.retain(|request| {
            let (mut client, left) = (clients.remove(0), give_up - Instant::now());
            client.stream().set_nonblocking(left.is_zero()).unwrap();
            client.stream().set_read_timeout(Some(left).filter(|it| !it.is_zero())).unwrap();
            client.receive().map(|reply| request.read(&reply).grant()).is_err()
        });
    }
    assert!(rounds >= 4, "the pace was not applied");
}
