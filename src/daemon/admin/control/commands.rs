//! What each command does. They all block.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use saltgate_core::audit::Actor;
use saltgate_core::sign_in::{Auth, Credentials};
use saltgate_core::state::Folder;
use saltgate_core::store::Verb;
use saltgate_proto::crypto::{KeyString, RsaError, Signing};
use saltgate_proto::id::MinionId;
use serde_json::{Value, json};

use super::keys;
use super::protocol::{Base64, Code, Command, Failure, Id, SignatureHash, done};

pub(super) fn run(auth: &Auth, command: Command, uid: u32) -> Result<Value, Failure> {
    let user = || Actor::user(uid, "control socket");
    match command {
        Command::PublishKey {} => Ok(json!({ "key": text(&auth.key_for_publication()?.secret) })),
        Command::Rotate {} => Ok(json!({ "key": text(&auth.rotate_for(user())?.secret) })),
        Command::AdoptPolicy {} => {
            auth.adopt_policy(&user()).map(|()| done()).map_err(|error| Code::Failed.because(error))
        }
        Command::SessionKey { id: Id(id) } => session_key(auth, &id),
        Command::CheckToken { id: Id(id), token: Base64(token) } => check_token(auth, &id, &token),
        Command::Sign { algorithm: SignatureHash(hash), digest: Base64(digest) } => {
            sign(auth, hash, &digest)
        }
        Command::List {} => keys::list(auth.store()),
        Command::Show { id: Id(id) } => keys::show(auth.store(), &id),
        Command::Accept(choice) => {
            keys::change(auth, user(), Verb::Accept, choice, &[Folder::Pending])
        }
        Command::Reject(choice) => {
            keys::change(auth, user(), Verb::Reject, choice, &[Folder::Pending, Folder::Accepted])
        }
        Command::Delete(choice) => keys::change(auth, user(), Verb::Delete, choice, &Folder::ALL),
        Command::Add { id: Id(id), public_key } => keys::add(auth, user(), &id, &public_key),
    }
}

fn text(key: &KeyString) -> Value {
    String::from_utf8_lossy(key.expose()).into()
}

fn credentials(auth: &Auth, id: &MinionId) -> Result<Credentials, Failure> {
    let missing = || Code::NotAccepted.because(format_args!("{id} has no accepted key"));
    auth.credentials(id)?.ok_or_else(missing)
}

/// With the public key from the same lookup, so that pillar never goes to an id's next holder.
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
fn sign(auth: &Auth, scheme: Signing, digest: &[u8]) -> Result<Value, Failure> {
    if digest.len() != scheme.hash().size() {
        let (name, size) = (scheme.name(), scheme.hash().size());
        return Err(Code::Invalid.because(format_args!("a digest for {name} has {size} bytes")));
    }
    let signature = auth.master().key.sign_digest(scheme, digest)?;
    Ok(json!({ "signature": BASE64_STANDARD.encode(signature) }))
}

impl From<RsaError> for Failure {
    fn from(error: RsaError) -> Self {
        Code::Failed.because(error)
    }
}
