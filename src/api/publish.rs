//! What a host needs for its publish port.

use std::fmt;
use std::sync::Arc;

use saltgate_core::rekey::Side;
use saltgate_proto::seal;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::sealed;

use super::{Error, Gate, MinionId, Transport};
use crate::Refusal;

/// A job, encrypted for the whole fleet and signed.
#[derive(Clone)]
pub struct Publication {
    serial: u64,
    payload: Arc<[u8]>,
}

impl Gate {
    /// Encrypts and signs `job`, a msgpack map with at least `fun`, `arg`, `tgt`, `jid` and `ret`.
    ///
    /// Every accepted minion can read it, whatever its target. No minion that was revoked before
    /// this call can: a rotation that is owed is made first. With `rotate_aes_key = false`, or
    /// for a key file that is removed by hand, none is owed; call [`Gate::rotate`] yourself.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let gate = saltgate::Gate::builder(folder.path()).build().await?;
    /// use rmpv::Value;
    ///
    /// let job = Value::Map(vec![
    ///     ("fun".into(), "test.ping".into()),
    ///     ("arg".into(), Value::Array(vec![])),
    ///     ("tgt".into(), "*".into()),
    ///     ("jid".into(), "20260101000000000001".into()),
    ///     ("ret".into(), "".into()),
    /// ]);
    /// let mut packed = Vec::new();
    /// rmpv::encode::write_value(&mut packed, &job)?;
    /// let publication = gate.publication(&packed).await?;
    /// let for_subscribers = publication.to_bytes(saltgate::Transport::ZeroMq);
    /// # assert!(!for_subscribers.windows(9).any(|text| text == b"test.ping"));
    /// # Ok(()) }
    /// ```
    pub async fn publication(&self, job: &[u8]) -> Result<Publication, Error> {
        let mut last = Arc::clone(&self.0.serial).lock_owned().await;
        let job = sealed::numbered(job, *last + 1).ok_or_else(|| {
            Error::invalid("a job must be one msgpack map of up to 256 fields, without `serial`")
        })?;
        self.blocking(move |auth| {
            let key = auth.key_for_publication().map_err(Error::unavailable)?;
            let served = auth.master_keys().known();
            let payload = seal::publication(&served.on(Side::Old).key, &key.secret, &job);
            *last += 1;
            Ok(Publication { serial: *last, payload: payload.map_err(Error::unavailable)?.into() })
        })
        .await
    }

    /// Says whose greeting this is. `frame` is the first msgpack value that a subscriber on TCP
    /// sends, of up to 8 KiB. Subscribers on ZeroMQ and WebSocket send none.
    ///
    /// A greeting has no nonce or time, so whoever captures one can repeat it until the next
    /// rotation, and another accepted minion for as long as that key stands. Use the id to route
    /// jobs, not to keep secrets, and drop the subscriber at its [revocation](crate::Event).
    pub async fn check_greeting(&self, frame: &[u8]) -> Result<MinionId, Refusal> {
        self.auth().greeted_by(frame).await.map(MinionId)
    }

    /// Replaces the publish key now. The gate also does so by itself, daily and after revocations.
    ///
    /// Minions find out at the next publication, and then all sign in again.
    pub async fn rotate(&self) -> Result<(), Error> {
        self.blocking(|auth| auth.rotate().map(drop).map_err(Error::unavailable)).await
    }
}

impl Publication {
    /// Its place among this gate's publications. Send them in this order, because a minion drops
    /// any that comes after a later one.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// What to send to a subscriber: on ZeroMQ a message of one frame, on TCP the very bytes to
    /// write, and on WebSocket one binary message.
    pub fn to_bytes(&self, transport: Transport) -> Vec<u8> {
        let mut bytes = Packer::new(Dialect::Typed);
        match transport {
            Transport::ZeroMq => bytes.raw(&self.payload),
            Transport::Tcp => bytes.map(2).text("head").map(0).text("body").binary(&self.payload),
            Transport::WebSocket => bytes.binary(&self.payload),
        }
        .finish()
    }
}

impl fmt::Debug for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publication").field("serial", &self.serial).finish_non_exhaustive()
    }
}
