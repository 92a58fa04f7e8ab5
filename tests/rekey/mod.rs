//! A change of the master key. Real minions go through one in `tests/interop`.

mod front;
mod nodes;
mod own_keys;

use std::net::SocketAddr;

use rsa::PublicKey;
use rsa::pkcs8::DecodePublicKey;
use serde_json::Value as Json;

use crate::support::enrolment::command;
use crate::support::{Grant, Key, Minion, State};

#[track_caller]
pub fn status(state: &State) -> Json {
    command(state, "rekey status --json").ok().out.parse().unwrap()
}

/// On the old key, on the new one, and unknown.
#[track_caller]
fn counts(state: &State) -> [u64; 3] {
    let status = status(state);
    ["on_old", "on_new", "unknown"].map(|name| status[name].as_u64().unwrap())
}

/// The old key and the new one.
#[track_caller]
pub fn keys(state: &State) -> [PublicKey; 2] {
    let status = status(state);
    let key = |name| PublicKey::from_public_key_pem(status[name].as_str().unwrap()).unwrap();
    ["old_public_key", "new_public_key"].map(key)
}

#[track_caller]
fn start(state: &State, flags: &str) -> [PublicKey; 2] {
    command(state, &format!("rekey start -y {flags}")).ok().says("Next: ");
    let keys = keys(state);
    assert_eq!(keys[0], Key::master().public());
    keys
}

pub fn pinning(id: &str, key: &PublicKey) -> Minion<'static> {
    Minion { master: key.clone(), ..Minion::new(id) }
}

/// Checks that a minion which pins `key` gets in under it.
#[track_caller]
pub fn sign_in(id: &str, key: &PublicKey, address: SocketAddr) -> Grant {
    let grant = pinning(id, key).sign_in(address).grant();
    assert!(grant.token_returned);
    assert_eq!(PublicKey::from_public_key_pem(&grant.pub_key).unwrap(), *key);
    grant
}

/// The reply to a token for `pinned`, which must be signed by `answering`.
#[track_caller]
fn answer_under(id: &str, [pinned, answering]: [&PublicKey; 2], address: SocketAddr) -> Grant {
    let token = pinning(id, pinned).request().bytes();
    let token = rmpv::decode::read_value(&mut &token[..]).unwrap()["load"]["token"].clone();
    pinning(id, answering).request().set("token", token).send_to(address).grant()
}

fn audited_steps(state: &State) -> Vec<String> {
    let lines = command(state, "audit --json").ok().out;
    let lines = lines.lines().map(|line| line.parse::<Json>().unwrap());
    let steps = lines.filter(|line| line["event"] == "master_key");
    steps.map(|line| line["step"].as_str().unwrap().into()).collect()
}
