//! What follows when an accepted key goes.

use std::time::Duration;

use super::requests::load;
use super::rig::{Fate, Rig, Shell};
use super::{Mode, in_every_mode};
use crate::support::operator::pem;
use crate::support::{Key, Minion, wait_until};

in_every_mode![a_revocation_by_command_has_its_effects, a_removal_by_hand_has_its_effects];

/// A stock master rotates its publish key when this file appears.
const ROTATION_REQUEST: &str = "cache/.dfn";

fn a_revocation_by_command_has_its_effects(mode: Mode) {
    let rig = Rig::start(mode, "");
    let rotation = watch_for_rotation(&rig);
    assert_shut_out(&rig, || drop(rig.run("key -r web1 --include-accepted -y").ok()), "rejected");
    rig.await_audit_line("key web1 accepted>rejected user");
    rotation();
}

fn a_removal_by_hand_has_its_effects(mode: Mode) {
    let mut rig = Rig::start(mode, "");
    let rotation = watch_for_rotation(&rig);
    assert_shut_out(&rig, || rig.remove_key("accepted", "web1"), "pending");
    rig.await_audit_line("key web1 accepted> outside");
    if mode.answers() {
        return rotation();
    }
    drop(rotation);
    rig.assert_log_names("rotation after a key is removed by hand");
    // A daemon that stops asks at once for any rotation that it owes.
    let Shell::Front(front) = &mut rig.shell else { unreachable!() };
    front.stop_daemon();
    assert!(!front.site.path(ROTATION_REQUEST).exists());
}

/// Checks that `web1` works until `revoke` and no longer, and that subscribers hear of it.
fn assert_shut_out(rig: &Rig, revoke: impl FnOnce(), verdict: &str) {
    let web1 = Minion::new("web1");
    let (session, revocation) = (rig.sign_in(&web1), rig.next_revocation());
    rig.assert_fate(&load("web1").sealed_with(&session, 3), Fate::Delivered);
    revoke();
    rig.assert_fate(&load("web1").sealed_with(&session, 3), Fate::Refused);
    rig.assert_verdict(&web1.request(), verdict);
    assert_eq!(revocation(), "web1");
}

/// The result waits for a new publish key, or for a request to the stock master for one.
fn watch_for_rotation(rig: &Rig) -> Box<dyn FnOnce() + '_> {
    if rig.mode.store().is_none() {
        let request = rig.state().path(ROTATION_REQUEST);
        assert!(!request.exists());
        return Box::new(move || wait_until("a request for a rotation", || request.exists()));
    }
    rig.put_key("accepted", "stays", pem(1));
    let publish_key = || Minion::with_key("stays", Key::nth(1)).sign_in(rig.address).grant().aes;
    let before = publish_key();
    Box::new(move || {
        wait_until("a rotation", || {
            // Each look is a sign-in.
            std::thread::sleep(Duration::from_millis(100));
            publish_key() != before
        });
    })
}
