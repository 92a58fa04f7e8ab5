//! `kill -9` in the middle of first contacts and changes of state.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;

use crate::support::{Client, Daemon, Key, Minion, PATIENCE, State, Wire};

const SEED: u64 = 4506;
const RULES: &str = "autosign_file = 'autosign.conf'\nautoreject_file = 'autoreject.conf'";
/// More sign-ins than a connection gets through before the kill.
const MOST_SIGN_INS: usize = 500;

/// An id's prefix, and the folder and key that it has before it offers key 0.
type Story = (&'static str, Option<(&'static str, usize)>);

/// One connection for each. In open mode all of them end as accepted.
const STORIES: [Story; 6] = [
    ("good-new", None),
    ("good-waiting", Some(("pending", 0))),
    ("bad-waiting", Some(("pending", 0))),
    ("unknown", None),
    ("taken", Some(("accepted", 1))),
    ("banned", Some(("rejected", 1))),
];

#[derive(Default)]
struct Told {
    accepted: Vec<String>,
    /// Ids that had a state before, which no change may lose.
    stored: Vec<String>,
    /// Ids that were sent and never answered.
    cut_off: Vec<String>,
}

fn sign_in(client: &mut Client, id: &str) -> std::io::Result<bool> {
    client.send(&Minion { with_token: false, ..Minion::new(id) }.request().bytes())?;
    // Checking each reply in full would leave the daemon idle at most kills.
    let reply = client.receive()?;
    let load =
        reply["load"].as_slice().map(|mut load| rmpv::decode::read_value(&mut load).unwrap());
    Ok(load.is_some_and(|load| !load["aes"].is_nil()))
}

/// Keeps every kind of change going until the daemon is killed.
fn work_until_killed(state: &State, round: usize, rng: &mut StdRng, told: &mut Told) {
    let mut daemon = Daemon::start(state);
    let (replies, told) = (&AtomicUsize::new(0), &parking_lot::Mutex::new(told));
    // Connected first: once the daemon is dead, its port may be somebody else's.
    let clients = STORIES.map(|_| Client::connect(daemon.address, Wire::WebSocket));
    std::thread::scope(|scope| {
        for ((prefix, before), mut client) in STORIES.into_iter().zip(clients) {
            scope.spawn(move || {
                for id in (0..MOST_SIGN_INS).map(|n| format!("{prefix}-{round}-{n}")) {
                    if let Some((folder, key)) = before {
                        state.put_key(folder, &id, &Key::nth(key).public_pem);
                        told.lock().stored.push(id.clone());
                    }
                    match sign_in(&mut client, &id) {
                        Ok(accepted) => told.lock().accepted.extend(accepted.then_some(id)),
                        Err(_) => return told.lock().cut_off.push(id),
                    }
                    replies.fetch_add(1, Ordering::SeqCst);
                }
            });
        }
        let (wanted, start) = (rng.random_range(1..16), std::time::Instant::now());
        while replies.load(Ordering::SeqCst) < wanted && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_micros(rng.random_range(0..10_000)));
        daemon.signal(Signal::KILL);
        daemon.wait();
    });
}

/// Checks the names of all keys, and the content of each that `is_fresh`.
fn check_store(state: &State, told: &Told, is_fresh: impl Fn(&str) -> bool) {
    let whole = [0, 1].map(|key| Key::nth(key).public_pem.trim());
    let (keys, mut ids) = (state.keys(), BTreeSet::new());
    for (folder, id) in keys.iter().map(|key| key.split_once('/').unwrap()) {
        assert!(folder == "denied" || ids.insert(id), "{id} is in two states");
        assert!(
            !is_fresh(id) || whole.contains(&state.key_text(folder, id).trim()),
            "{id} is torn"
        );
        let old_key_let_in = || state.key_text(folder, id).trim() == whole[1];
        assert!(!(folder == "accepted" && id.starts_with("banned") && old_key_let_in()), "{id}");
    }
    assert_eq!(told.stored.iter().find(|id| !ids.contains(id.as_str())), None, "lost its state");
    for id in told.accepted.iter().filter(|id| is_fresh(id)) {
        assert_eq!(state.key_text("accepted", id).trim(), whole[0], "{id}");
    }
}

fn survive(kills: usize) {
    let state = State::new("");
    state.write("autosign.conf", "good-*\n");
    state.write("autoreject.conf", "bad-*\n");
    let (mut rng, mut told) = (StdRng::seed_from_u64(SEED), Told::default());
    for round in 0..kills {
        state.configure(if round % 2 == 0 { RULES } else { "open_mode = true" });
        work_until_killed(&state, round, &mut rng, &mut told);
        let mark = format!("-{round}-");
        check_store(&state, &told, |id| id.contains(&mark));
    }
    check_store(&state, &told, |_| true);

    // With no rule that could accept a lost key anew.
    state.configure("");
    let daemon = Daemon::start(&state);
    let mut client = Client::connect(daemon.address, Wire::WebSocket);
    assert_eq!(told.accepted.iter().find(|id| !sign_in(&mut client, id).unwrap()), None);

    let staged = state.dir().join("staging").read_dir().unwrap().count();
    let is_unanswered_change =
        |id: &&String| id.starts_with("good") && state.key_path("accepted", id).exists();
    let unanswered = told.cut_off.iter().filter(is_unanswered_change).count();
    println!("{} accepted; {staged} staged, {unanswered} made but unanswered", told.accepted.len());
    assert!(!told.accepted.is_empty() && staged + unanswered > 0, "no kill met a change");
}

#[test]
fn accepted_keys_survive_20_kills() {
    survive(20);
}

#[test]
#[ignore = "slow"]
fn accepted_keys_survive_200_kills() {
    survive(200);
}

#[test]
fn a_second_daemon_on_one_folder_refuses_until_the_first_is_gone() {
    let state = State::new("auto_accept = true");
    let first = Daemon::start(&state);
    let refusal = Daemon::refusal(&state);
    assert!(refusal.contains("another saltgate is already serving"), "{refusal}");
    assert!(refusal.contains(state.dir().to_str().unwrap()), "{refusal}");
    assert!(Minion::new("web1").sign_in(first.address).is_accepted());
    std::os::unix::net::UnixStream::connect(state.dir().join("control.sock")).unwrap();

    drop(first);
    state.configure("");
    assert!(Minion::new("web1").sign_in(Daemon::start(&state).address).is_accepted());
}
