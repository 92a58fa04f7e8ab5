//! The commands that manage keys. Each names one id outright: no glob, and no list.

use saltgate_core::audit::Actor;
use saltgate_core::sign_in::{Auth, KeyFault};
use saltgate_core::state::Folder;
use saltgate_core::store::{Store, Verb};
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::id::MinionId;
use saltgate_proto::text;
use serde_json::{Map, Value, json};

use super::protocol::{Choice, Code, Failure, done};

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
    auth: &Auth,
    user: Actor,
    verb: Verb,
    Choice { id, fingerprint }: Choice,
    folders: &[Folder],
) -> Result<Value, Failure> {
    auth.change_key(user, verb, &id.0, fingerprint, folders).map(|()| done()).map_err(explain)
}

pub(super) fn add(auth: &Auth, user: Actor, id: &MinionId, pem: &str) -> Result<Value, Failure> {
    auth.add_key(user, id, pem).map(|()| done()).map_err(explain)
}

fn explain(fault: KeyFault) -> Failure {
    let code = match fault {
        KeyFault::Invalid(_) => Code::Invalid,
        KeyFault::NotFound(_) => Code::NotFound,
        KeyFault::Conflict(_) => Code::Conflict,
        KeyFault::Store(_) => Code::Failed,
    };
    code.because(fault)
}
