//! The check of a request that is not a sign-in.

use rmpv::Value;

use super::rig::{Fate, Rig};
use super::{Mode, in_every_mode};
use crate::front::mock::{Load, clear, new_key};
use crate::library::rig::now;
use crate::support::operator::pem;
use crate::support::{Key, Minion};

in_every_mode![only_a_proven_request_is_delivered, the_last_holder_of_an_id_is_refused];

/// A request that claims `id`, with the `tok` of the first shared key.
pub(super) fn load(id: &str) -> Load {
    Load::from(id, "_mine_get").set("ts", now())
}

fn only_a_proven_request_is_delivered(mode: Mode) {
    let rig = Rig::start(mode, "");
    for (state, id) in [("accepted", "web2"), ("pending", "waiting"), ("rejected", "banned")] {
        rig.put_key(state, id, pem(0));
    }
    let (session, good) = (rig.sign_in(&Minion::new("web1")), load("web1"));
    rig.assert_fate(&good.sealed_with(&session, 3), Fate::Delivered);

    let wrong_toks = [
        good.clone().signed_by(Key::nth(1)),
        good.clone().without("tok"),
        good.clone().set("tok", Value::Nil),
        good.clone().set("tok", ""),
    ];
    let two_ids = [good.clone().set("id", "web2"), good.clone().without("id")];
    let not_accepted = ["waiting", "banned", "nobody", "../master.pub"].map(load);
    for load in wrong_toks.into_iter().chain(two_ids).chain(not_accepted) {
        rig.assert_fate(&load.sealed_with(&session, 3), Fate::Refused);
    }
    for command in ["publish", "wheel", "runner", "_prep_auth_info", "_return"] {
        rig.assert_fate(&clear(command), Fate::Refused);
    }
    // A master that hands out the keys may know this one. It checks the request itself.
    let under_a_wrong_key = if mode.answers() { Fate::Refused } else { Fate::Delivered };
    rig.assert_fate(&good.sealed_with(&new_key(), 3), under_a_wrong_key);

    rig.assert_fate(&good.sealed_with(&session, 3), Fate::Delivered);
}

fn the_last_holder_of_an_id_is_refused(mode: Mode) {
    let rig = Rig::start(mode, "");
    let old = rig.sign_in(&Minion::new("web1"));
    rig.assert_fate(&load("web1").sealed_with(&old, 3), Fate::Delivered);
    rig.put_key("accepted", "web1", pem(1));
    rig.assert_fate(&load("web1").sealed_with(&old, 3), Fate::Refused);
    let new = rig.sign_in(&Minion::with_key("web1", Key::nth(1)));
    rig.assert_fate(&load("web1").sealed_with(&new, 3), Fate::Refused);
    rig.assert_fate(&load("web1").signed_by(Key::nth(1)).sealed_with(&new, 3), Fate::Delivered);
}
