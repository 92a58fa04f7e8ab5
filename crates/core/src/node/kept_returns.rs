//! Job returns across a restart.
//!
//! With files, session keys end with their run, so nobody could open a return that was kept as it
//! came. It is kept under a key that follows from the master key, and handed on under the next
//! run's key. A node without its database keeps it as it came, since its keys outlast the run.

use std::sync::Arc;

use hkdf::Hkdf;
use parking_lot::Mutex;
use saltgate_proto::crypto::{KeyString, MasterKey};
use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::request::Other;
use saltgate_proto::wire::value::Value;
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::relay::{Classified, Relay, Resumed};
use crate::secrets::SecretError;
use crate::sign_in::Auth;
use crate::state::{Disk, UPSTREAM_SPOOL};

/// Part of the file's format. X9.31 otherwise signs only hex digests, so nobody can ask for this.
const KEY_LABEL: &[u8] = b"saltgate upstream spool 1";

/// Opens the spool, and queues the returns that an earlier run kept, if their minions' keys
/// still stand. Those whose keys cannot be read stay for the next start.
pub(super) fn resume(auth: &Arc<Auth>, relay: &Relay, state: &Disk) -> anyhow::Result<()> {
    let spool_keys = auth
        .master_keys()
        .known()
        .all()
        .map(|it| spool_key(it))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let (sealer, last, mut unchecked, mut lost) = (Arc::clone(auth), Mutex::new(None), 0, 0);
    let seal = move |body: &Arc<Vec<u8>>| {
        // During a change of the master key, this is the one that will be kept.
        let (master, mut last) = (sealer.master(), last.lock());
        last.take_if(|(used, _)| !Arc::ptr_eq(used, &master));
        if last.is_none() {
            *last = spool_key(&master).ok().map(|key| (master, key));
        }
        match (keys_of(&sealer, body), &*last) {
            (Ok(keys), Some((_, sealing_key))) => resealed(body, &keys, sealing_key).map(Arc::new),
            _ => Some(Arc::clone(body)),
        }
    };
    relay.open_spool(state, UPSTREAM_SPOOL, Box::new(seal), |kept| {
        reopen(auth, kept, &spool_keys).unwrap_or_else(|refusal| {
            let is_unchecked = matches!(refusal, Refusal::Unavailable);
            *(if is_unchecked { &mut unchecked } else { &mut lost }) += 1;
            if is_unchecked { Resumed::Left } else { Resumed::Dropped }
        })
    })?;
    if lost > 0 {
        tracing::warn!(
            count = lost,
            "job returns are dropped: the keys that encrypted them are gone"
        );
    }
    if unchecked > 0 {
        tracing::warn!(
            count = unchecked,
            "job returns wait for the next start: their keys cannot be read"
        );
    }
    Ok(())
}

fn reopen(auth: &Auth, kept: &[u8], spool_keys: &[KeyString]) -> Result<Resumed, Refusal> {
    let mut keys = keys_of(auth, kept).map_err(|_| Refusal::Unavailable)?;
    let current = keys.first().cloned().ok_or(Refusal::NotAccepted)?;
    keys.extend_from_slice(spool_keys);
    let body = resealed(kept, &keys, &current).ok_or(Refusal::WrongKey)?;
    let classified = auth.store().wait_for(Classified::of(auth, &body))?;
    Ok(Resumed::Queued(Some(classified), body))
}

fn spool_key(master: &MasterKey) -> anyhow::Result<KeyString> {
    let secret = Zeroizing::new(master.key.sign_x931(KEY_LABEL)?);
    let mut bytes = Zeroizing::new([0; KeyString::RANDOM_BYTES]);
    Hkdf::<Sha256>::new(None, &secret).expand(KEY_LABEL, bytes.as_mut())?;
    Ok(KeyString::new(&bytes))
}

/// The keys that the sender of an envelope may have used in this run, the current one first.
fn keys_of(auth: &Auth, body: &[u8]) -> Result<Vec<KeyString>, SecretError> {
    let Ok(Other::UnderSessionKey(id, _)) = Other::parse(body) else {
        return Ok(vec![auth.current_publish_key()?.secret.clone()]);
    };
    let Ok(id) = MinionId::offered(id) else { return Ok(Vec::new()) };
    let Some(credentials) = auth.credentials(&id)? else { return Ok(Vec::new()) };
    Ok(vec![credentials.session, auth.previous_session_key(&id, &credentials.key)?])
}

/// The envelope, with its load moved from one of the keys `from` to the key `to`.
fn resealed(body: &[u8], from: &[KeyString], to: &KeyString) -> Option<Vec<u8>> {
    let envelope = Value::parse(body).ok()?.map().ok()??;
    let sealed = envelope.bytes("load")?;
    let sealed = to.seal(&from.iter().find_map(|key| key.open(sealed))?)?;
    let mut packer = Packer::new(Dialect::Typed);
    packer.map(envelope.entries().count());
    for (name, value) in envelope.entries() {
        match name {
            b"load" => packer.text(name).binary(&sealed),
            _ => packer.text(name).raw(value.raw()),
        };
    }
    Some(packer.finish())
}
