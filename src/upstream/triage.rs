//! Opens a request with the gate's own keys. Only one that is proven reaches the master.

use crate::crypto::PublicKey;
use crate::gate::Gate;
use crate::id::MinionId;
use crate::relay::{Refusal, Sorted};
use crate::secrets::SecretError;
use crate::wire::other::Other;
use crate::wire::value::Value;

enum Stop {
    Refused(Refusal),
    Fault(SecretError),
}
use Stop::*;

const NO_KEY: Stop = Refused("its id has no accepted key");

/// The outer error is a fault of ours; the inner one is the sender's.
pub(super) fn triage(gate: &Gate, body: &[u8]) -> Result<Result<Sorted, Refusal>, SecretError> {
    match sort(gate, body) {
        Ok(sorted) => Ok(Ok(sorted)),
        Err(Refused(reason)) => Ok(Err(reason)),
        Err(Fault(error)) => Err(error),
    }
}

fn sort(gate: &Gate, body: &[u8]) -> Result<Sorted, Stop> {
    let (claimed, key, sealed) = match Other::parse(body).map_err(|fault| Refused(fault.0))? {
        Other::Clear(command) => return Sorted::clear(command, body).map_err(Refused),
        Other::UnderSessionKey(id, sealed) => {
            let id = MinionId::offered(id).map_err(|_| Refused("its id is not valid"))?;
            let found = gate.credentials(&id).map_err(Fault)?.ok_or(NO_KEY)?;
            (Some(id), found.session, sealed)
        }
        Other::UnderPublishKey(version, _) if version < gate.rules().minimum_version => {
            return Err(Refused("its protocol version is below minimum_auth_version"));
        }
        Other::UnderPublishKey(_, sealed) => {
            (None, gate.current_publish_key().map_err(Fault)?.secret.clone(), sealed)
        }
    };
    let plain = key.open(sealed).ok_or(Refused("it is not encrypted with the right key"))?;
    let load = Value::parse(&plain)
        .and_then(Value::map)
        .ok()
        .flatten()
        .ok_or(Refused("its load is not a map"))?;
    let id = load
        .bytes("id")
        .map(MinionId::offered)
        .transpose()
        .map_err(|_| Refused("its id is not valid"))?;
    if claimed.is_some() && claimed != id {
        return Err(Refused("it names two ids"));
    }
    if let Some(id) = &id {
        let key: PublicKey = gate.accepted_key(id).map_err(Fault)?.ok_or(NO_KEY)?;
        let key = key.ready(gate.master().key.backend()).map_err(|e| Fault(e.into()))?;
        match load.bytes("tok") {
            None if claimed.is_none() => {}
            Some(token) if key.verifies_x931(b"salt", token) => {}
            _ => return Err(Refused("its tok is not from the id's accepted key")),
        }
    }
    Ok(Sorted::opened(&load, id))
}
