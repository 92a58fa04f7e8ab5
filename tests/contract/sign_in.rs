//! How a sign-in and the stored key meet, and what junk costs its sender.

use std::time::{Duration, Instant};

use super::rig::Rig;
use super::{Mode, in_every_mode};
use crate::support::operator::pem;
use crate::support::{Client, Key, Minion, Request, Wire, pem_with};

in_every_mode![
    the_stored_key_decides,
    a_new_key_waits_until_an_operator_accepts_it,
    junk_is_throttled,
];

fn sign_in(id: &str, key: usize) -> Request<'static> {
    Minion::with_key(id, Key::nth(key)).request()
}

fn the_stored_key_decides(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.put_key("pending", "waiting", pem(0));
    rig.put_key("rejected", "banned", pem(0));
    for (request, verdict) in [
        (sign_in("web1", 1), "denied"),
        (sign_in("web1", 0), "accepted"),
        (sign_in("waiting", 1), "denied"),
        (sign_in("waiting", 0), "pending"),
        (sign_in("banned", 1), "rejected"),
        (sign_in("banned", 0), "rejected"),
        (sign_in("WEB1", 1), "pending"),
        (sign_in(".hidden", 0), "refused"),
        (sign_in("weak", 0).set("pub", pem_with(65537, 128)), "refused"),
    ] {
        rig.assert_verdict(&request, verdict);
    }
    let mut stored = vec![("accepted", "web1", 0), ("pending", "waiting", 0)];
    stored.push(("rejected", "banned", 0));
    if mode.answers() {
        stored.extend([("denied", "waiting", 1), ("denied", "web1", 1), ("pending", "WEB1", 1)]);
    }
    stored.sort_unstable();
    let names = stored.iter().map(|(state, id, _)| format!("{state}/{id}"));
    assert_eq!(rig.keys(), Vec::from_iter(names));
    for (state, id, key) in stored {
        assert_eq!(rig.key_text(state, id).trim(), pem(key).trim(), "{state}/{id}");
    }
}

fn a_new_key_waits_until_an_operator_accepts_it(mode: Mode) {
    let rig = Rig::start(mode, "");
    rig.assert_verdict(&sign_in("new", 1), "pending");
    if !mode.answers() {
        // As the master does.
        rig.put_key("pending", "new", pem(1));
    }
    rig.run("key -a new -y").ok();
    rig.assert_verdict(&sign_in("new", 1), "accepted");
    assert_eq!(rig.keys(), ["accepted/new", "accepted/web1"]);
}

/// One source may have 2,000 requests refused at once, and then 2,000 a second.
fn junk_is_throttled(mode: Mode) {
    let rig = Rig::start(mode, "");
    let too_old = Minion { version: 0, with_token: false, ..Minion::new("web1") }.request();
    let (too_old, no_envelope) = (too_old.set("pub", "").bytes(), b"\xc0".to_vec());
    // A master that answers sign-ins also judges their version.
    let junk = [&no_envelope, if mode.answers() { &too_old } else { &no_envelope }];
    let (mut client, start) = (Client::connect(rig.address, Wire::ZeroMq), Instant::now());
    for _ in 0..20 {
        junk.iter().cycle().take(200).for_each(|body| client.send(body).unwrap());
        (0..200).for_each(|_| assert_eq!(client.receive().unwrap(), "bad load".into()));
    }
    // A slow machine only makes it later.
    assert!(start.elapsed() > Duration::from_millis(990), "it took {:?}", start.elapsed());
    rig.assert_verdict(&sign_in("web1", 0), "accepted");
}
