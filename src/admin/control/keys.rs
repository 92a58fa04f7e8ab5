//! The commands that manage keys. Each names one id outright: no glob, and no list.

use serde_json::{Map, Value, json};

use super::protocol::{Choice, Code, Failure, done};
use crate::audit::Actor;
use crate::crypto::{Fingerprint, PublicKey};
use crate::gate::Gate;
use crate::id::MinionId;
use crate::store::{ChangeError, Folder, Plan, Refusal, Selection, Store, Verb};
use crate::text;

pub(super) fn list(store: &Store) -> Result<Value, Failure> {
    let mut states = Map::new();
    for folder in Folder::ALL {
        states.insert(folder.name().into(), json!(store.list(folder)?));
    }
    Ok(states.into())
}

pub(super) fn show(store: &Store, id: &MinionId) -> Result<Value, Failure> {
    let mut keys = Vec::new();
    for state in Folder::ALL {
        keys.extend(store.read(state, id)?.map(|(_, file)| {
            let fingerprint = Fingerprint::of_file(&file).map(|finger| finger.to_string());
            json!({ "state": state, "fingerprint": fingerprint, "public_key": text::decode(&file) })
        }));
    }
    if keys.is_empty() {
        return Err(Code::NotFound.because(format_args!("{id} has no key")));
    }
    Ok(json!({ "keys": keys }))
}

pub(super) fn change(
    gate: &Gate,
    user: Actor,
    verb: Verb,
    Choice { id, fingerprint }: Choice,
    folders: &[Folder],
) -> Result<Value, Failure> {
    let selection = Selection::literal(id.0.as_str()).with_fingerprint(fingerprint);
    let plan = Plan::new(gate.store(), verb, &selection, folders)?.by(user);
    match plan.refused.first() {
        Some((_, Refusal::Invalid(cause))) => Err(Code::Invalid.because(cause)),
        Some((_, Refusal::Outranked(other) | Refusal::WouldDisplace(other))) => {
            let (id, other) = (id.0, other.name());
            Err(Code::Conflict.because(format_args!("{id} is also {other}; run `saltgate fsck`")))
        }
        None if plan.listed.is_empty() => {
            let states: Vec<_> = folders.iter().map(|folder| folder.name()).collect();
            let (id, states) = (id.0, states.join(" or "));
            let which = if fingerprint.is_some() { " with that fingerprint" } else { "" };
            Err(Code::NotFound.because(format_args!("{id} has no {states} key{which}")))
        }
        None => carry_out(gate, &plan),
    }
}

pub(super) fn add(gate: &Gate, user: Actor, id: &MinionId, pem: &str) -> Result<Value, Failure> {
    MinionId::offered(id.as_str().as_bytes()).map_err(|fault| Code::Invalid.because(fault))?;
    let key = PublicKey::from_pem(pem.as_bytes()).and_then(|key| {
        gate.rules().new_keys.check(&key)?;
        Ok(key)
    });
    let text = key.map_err(|fault| Code::Invalid.because(fault))?.to_pem()?;
    if let Some(state) = gate.store().current(id)?.map(|seen| seen.folder.name()) {
        return Err(Code::Conflict.because(format_args!("{id} is {state}; delete its key first")));
    }
    carry_out(gate, &Plan::add(id, text.into()).by(user))
}

fn carry_out(gate: &Gate, plan: &Plan) -> Result<Value, Failure> {
    let mut outcome = Ok(());
    gate.carry_out(plan, |_, result| outcome = outcome.clone().and(result));
    outcome.map(|()| done()).map_err(|error| match error {
        ChangeError::Conflict => Code::Conflict.because(error),
        ChangeError::Store(error) => error.into(),
    })
}
