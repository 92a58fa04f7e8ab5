//! What each command does. They all block.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use saltgate_core::audit::Actor;
use saltgate_core::rekey::Side;
use saltgate_core::sign_in::{Auth, Credentials, KeyFault};
use saltgate_core::state::Folder;
use saltgate_core::store::{Store, Verb};
use saltgate_proto::crypto::{Fingerprint, KeyString, Signing};
use saltgate_proto::id::MinionId;
use saltgate_proto::text::decode;
use serde_json::{Map, Value, json};

use super::protocol::{Base64, Choice, Code, Command, Failure, SignatureHash, done};

pub(super) fn run(auth: &Auth, command: Command, uid: u32) -> Result<Value, Failure> {
    let user = || Actor::user(uid, "control socket");
    // A change names exactly one id: no glob, and no list.
    let change = |verb, Choice { id, fingerprint }, folders: &[Folder]| {
        auth.change_key(user(), verb, &id, fingerprint, folders).map_err(explain)?;
        Ok(done())
    };
    match command {
        Command::PublishKey {} => Ok(json!({ "key": text(&auth.key_for_publication()?.secret) })),
        Command::Rotate {} => Ok(json!({ "key": text(&auth.rotate_for(user())?.secret) })),
        Command::AdoptPolicy {} => {
            auth.adopt_policy(&user()).map(|()| done()).map_err(|error| Code::Failed.because(error))
        }
        Command::SessionKey { id } => session_key(auth, &id),
        Command::CheckToken { id, token: Base64(token) } => check_token(auth, &id, &token),
        Command::Sign { algorithm: SignatureHash(hash), digest: Base64(digest), id } => {
            sign(auth, hash, &digest, id.as_ref())
        }
        Command::List {} => list(auth.store()),
        Command::Show { id } => show(auth.store(), &id),
        Command::Accept(choice) => change(Verb::Accept, choice, &[Folder::Pending]),
        Command::Reject(choice) => {
            change(Verb::Reject, choice, &[Folder::Pending, Folder::Accepted])
        }
        Command::Delete(choice) => change(Verb::Delete, choice, &Folder::ALL),
        Command::Add { id, public_key } => {
            auth.add_key(user(), &id, &public_key).map(|()| done()).map_err(explain)
        }
    }
}

fn list(store: &Store) -> Result<Value, Failure> {
    let mut states = Map::new();
    for folder in Folder::ALL {
        states.insert(folder.name().into(), json!(store.list(folder)?));
    }
    Ok(states.into())
}

fn show(store: &Store, id: &MinionId) -> Result<Value, Failure> {
    let mut keys = Vec::new();
    for state in Folder::ALL {
        keys.extend(store.read(state, id)?.map(|(_, file)| {
            let fingerprint = Fingerprint::of_file(&file).map(|finger| finger.to_string());
            json!({ "state": state, "fingerprint": fingerprint, "public_key": decode(&file) })
        }));
    }
    if keys.is_empty() {
        return Err(Code::NotFound.because(format_args!("{id} has no key")));
    }
    Ok(json!({ "keys": keys }))
}

fn text(key: &KeyString) -> Value {
    String::from_utf8_lossy(key.expose()).into()
}

fn credentials(auth: &Auth, id: &MinionId) -> Result<Credentials, Failure> {
    let missing = || Code::NotAccepted.because(format_args!("{id} has no accepted key"));
    auth.credentials(id)?.ok_or_else(missing)
}

/// The public key comes from the same lookup as the session key. Otherwise pillar could be
/// encrypted to another minion that has since taken the id.
fn session_key(auth: &Auth, id: &MinionId) -> Result<Value, Failure> {
    let Credentials { key, session } = credentials(auth, id)?;
    Ok(json!({
        "key": text(&session),
        "previous": text(&auth.previous_session_key(id, &key)?),
        "public_key": key.to_pem()?,
    }))
}

fn check_token(auth: &Auth, id: &MinionId, token: &[u8]) -> Result<Value, Failure> {
    let checked = auth.check_token(&credentials(auth, id)?.key, token);
    checked.map(|()| done()).map_err(|refusal| Code::Invalid.because(refusal))
}

/// Takes a digest, so that a pillar of any size costs one short line and stays with the master.
fn sign(
    auth: &Auth,
    scheme: Signing,
    digest: &[u8],
    id: Option<&MinionId>,
) -> Result<Value, Failure> {
    if digest.len() != scheme.hash().size() {
        let (name, size) = (scheme.name(), scheme.hash().size());
        return Err(Code::Invalid.because(format_args!("a digest for {name} has {size} bytes")));
    }
    let keys = auth.master_keys();
    let master = id.map_or_else(|| keys.current().on(Side::Old).clone(), |id| keys.pinned_by(id));
    let signature = master.key.sign_digest(scheme, digest)?;
    Ok(json!({ "signature": BASE64_STANDARD.encode(signature) }))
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
