//! Joins on the signed word of a platform or an authority. Every issuer is a mock on loopback.

mod certificates;
pub mod issuer;
mod key_sets;
mod signed_tokens;

use std::net::SocketAddr;

use rmpv::Value;
use rsa::pkcs8::EncodePublicKey;
use sha2::{Digest, Sha256};

use crate::support::enrolment::command;
use crate::support::{Key, Minion, Reply, Request, State};

/// For the shared key of this number.
pub fn audience(key: usize) -> String {
    let der = Key::nth(key).public().to_public_key_der().unwrap();
    format!("saltgate:{}", hex::encode(Sha256::digest(der.as_bytes())))
}

pub fn with_proof(id: &str, key: usize, proof: &str) -> Request<'static> {
    let minion = Minion { with_token: false, ..Minion::with_key(id, Key::nth(key)) };
    minion
        .request()
        .set("autosign_grains", Value::Map(vec![("saltgate_proof".into(), proof.into())]))
}

/// Checks that a key stays pending, and that `why` has the cause.
#[track_caller]
fn assert_pending(
    state: &State,
    to: SocketAddr,
    (id, key, proof): (&str, usize, &str),
    cause: &str,
) {
    assert_eq!(with_proof(id, key, proof).send_to(to), Reply::Pending, "{cause}");
    command(state, &format!("why {id}")).ok().says(cause);
}
