//! Job returns across a restart.
//!
//! Session keys end with their run, so nobody could open a return that was kept as it came. It is
//! kept under a key that follows from the master key, and handed on under the next run's key.

use std::sync::Arc;

use hkdf::Hkdf;
use sha2::Sha256;
use zeroize::Zeroizing;

use super::Forwarder;
use super::triage::triage;
use crate::crypto::KeyString;
use crate::id::MinionId;
use crate::relay::spool;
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
        let kept: Vec<_> = (unsent.iter())
            .filter_map(|body| resealed(body, &self.keys_of(body)?, &spool_key))
            .collect();
        warn_of_loss(unsent.len() - kept.len());
        spool::save(state, UPSTREAM_SPOOL, &kept)
    }

    /// Queues the returns that an earlier run kept, if their minions' keys still stand.
    pub fn resume(&self, state: &Disk) -> anyhow::Result<()> {
        let spool_key = [self.spool_key()?];
        let resume = |kept: &[u8]| {
            let body = resealed(kept, &spool_key, self.keys_of(kept)?.first()?)?;
            let sorted = self.gate.store().wait_for(triage(&self.gate, &body)).ok()?;
            self.relay.resume(Some(sorted), body);
            Some(())
        };
        let kept = spool::take(state, UPSTREAM_SPOOL)?;
        warn_of_loss(kept.into_iter().filter(|kept| resume(kept).is_none()).count());
        Ok(())
    }

    /// The keys that the sender of an envelope may have used in this run, the current one first.
    fn keys_of(&self, body: &[u8]) -> Option<Vec<KeyString>> {
        let Other::UnderSessionKey(id, _) = Other::parse(body).ok()? else {
            return Some(vec![self.gate.current_publish_key().ok()?.secret.clone()]);
        };
        let id = MinionId::offered(id).ok()?;
        let credentials = self.gate.credentials(&id).ok()??;
        let previous = self.gate.previous_session_key(&id, &credentials.key).ok()?;
        Some(vec![credentials.session, previous])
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
