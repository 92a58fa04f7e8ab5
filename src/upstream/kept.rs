//! Job returns across a restart.
//!
//! With files, session keys end with their run, so nobody could open a return that was kept as it
//! came. It is kept under a key that follows from the master key, and handed on under the next
//! run's key. A node without its database keeps it as it came, since its keys outlast the run.

use std::sync::Arc;

use hkdf::Hkdf;
use sha2::Sha256;
use zeroize::Zeroizing;

use super::Forwarder;
use super::triage::triage;
use crate::crypto::KeyString;
use crate::id::MinionId;
use crate::refusal::Refusal;
use crate::relay::spool;
use crate::secrets::SecretError;
use crate::store::{Disk, UPSTREAM_SPOOL};
use crate::wire::other::Other;
use crate::wire::pack::{Dialect, Packer};
use crate::wire::value::Value;

/// Part of the file's format. X9.31 otherwise signs only hex digests, so nobody can ask for this.
const KEY_LABEL: &[u8] = b"saltgate upstream spool 1";

impl Forwarder {
    /// Writes the returns that the master was not sent.
    pub fn keep(&self, state: &Disk, unsent: &[Arc<Vec<u8>>]) -> anyhow::Result<()> {
        let spool_key = self.spool_key()?;
        let keep = |body: &Arc<Vec<u8>>| match self.keys_of(body) {
            Ok(keys) => resealed(body, &keys, &spool_key),
            Err(_) => Some(body.to_vec()),
        };
        let kept = Vec::from_iter(unsent.iter().filter_map(keep));
        warn_of_loss(unsent.len() - kept.len());
        if kept.is_empty() {
            return Ok(());
        }
        let earlier = spool::read(state, UPSTREAM_SPOOL)?;
        spool::save(state, UPSTREAM_SPOOL, &[earlier, kept].concat())
    }

    /// Queues the returns that an earlier run kept, if their minions' keys still stand. Those whose
    /// keys cannot be read stay for the next start.
    pub fn resume(&self, state: &Disk) -> anyhow::Result<()> {
        let (spool_key, mut unchecked, mut lost) = (self.spool_key()?, Vec::new(), 0);
        for kept in spool::take(state, UPSTREAM_SPOOL)? {
            match self.requeue(&kept, &spool_key) {
                Ok(()) => {}
                Err(Refusal::Unavailable) => unchecked.push(kept),
                Err(_) => lost += 1,
            }
        }
        warn_of_loss(lost);
        if !unchecked.is_empty() {
            let count = unchecked.len();
            tracing::warn!(count, "job returns wait for the next start: their keys cannot be read");
        }
        spool::save(state, UPSTREAM_SPOOL, &unchecked)
    }

    fn requeue(&self, kept: &[u8], spool_key: &KeyString) -> Result<(), Refusal> {
        let mut keys = self.keys_of(kept).map_err(|_| Refusal::Unavailable)?;
        let current = keys.first().cloned().ok_or(Refusal::NotAccepted)?;
        keys.push(spool_key.clone());
        let body = resealed(kept, &keys, &current).ok_or(Refusal::WrongKey)?;
        let sorted = self.gate.store().wait_for(triage(&self.gate, &body))?;
        self.relay.resume(Some(sorted), body);
        Ok(())
    }

    /// The keys that the sender of an envelope may have used in this run, the current one first.
    fn keys_of(&self, body: &[u8]) -> Result<Vec<KeyString>, SecretError> {
        let Ok(Other::UnderSessionKey(id, _)) = Other::parse(body) else {
            return Ok(vec![self.gate.current_publish_key()?.secret.clone()]);
        };
        let Ok(id) = MinionId::offered(id) else { return Ok(Vec::new()) };
        let Some(credentials) = self.gate.credentials(&id)? else { return Ok(Vec::new()) };
        Ok(vec![credentials.session, self.gate.previous_session_key(&id, &credentials.key)?])
    }

    fn spool_key(&self) -> anyhow::Result<KeyString> {
        let secret = Zeroizing::new(self.gate.master().key.sign_x931(KEY_LABEL)?);
        let mut bytes = Zeroizing::new([0; KeyString::RANDOM_BYTES]);
        Hkdf::<Sha256>::new(None, &secret).expand(KEY_LABEL, bytes.as_mut())?;
        Ok(KeyString::new(&bytes))
    }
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

fn warn_of_loss(count: usize) {
    if count > 0 {
        tracing::warn!(count, "job returns are dropped: the keys that they came under are gone");
    }
}
