//! What says that the master's key is being changed, or was. All hosts of a fleet have the same.
//!
//! Both private keys are in it, sealed under each of the two. So a host needs only its own master
//! key to serve both, and nobody can write a record without one of them.

use anyhow::{Context, ensure};
use saltgate_proto::crypto::{Fingerprint, KeyString, PrivateKey, PublicKey};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

const FORMAT: u32 = 1;
/// Two keys of the largest size, sealed twice, take under half of this.
pub(super) const MAX_BYTES: usize = 128 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Old,
    New,
}

impl Side {
    pub const ALL: [Self; 2] = [Self::Old, Self::New];

    pub fn other(self) -> Self {
        if self == Self::Old { Self::New } else { Self::Old }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Old { "old" } else { "new" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicHalf {
    /// As minions get it.
    pub pub_key: String,
    /// Its `pub_sig`, where the master sends one that was made beforehand.
    pub signature: Option<String>,
}

impl PublicHalf {
    pub fn key(&self) -> Option<PublicKey> {
        PublicKey::from_pem(self.pub_key.as_bytes()).ok()
    }

    pub fn fingerprint(&self) -> Option<Fingerprint> {
        Fingerprint::of_file(self.pub_key.as_bytes())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// One more with each step.
    pub serial: u64,
    /// The key that minions are taken to. After an abort it is the old one.
    pub wanted: Side,
    /// The other key is retired, and no private key is in the record.
    pub is_finished: bool,
    old: PublicHalf,
    new: PublicHalf,
    /// In hex: under the old key, and under the new one.
    sealed: [String; 2],
}

/// Both private keys, as PEM with no passphrase: the old one, and the new one.
pub(super) struct PrivateHalves(pub [Zeroizing<Vec<u8>>; 2]);

impl PrivateHalves {
    pub(super) fn pem(&self, side: Side) -> &[u8] {
        &self.0[side as usize]
    }
}

impl Record {
    pub(super) fn first(
        serial: u64,
        [old, new]: [PublicHalf; 2],
        keys: &PrivateHalves,
    ) -> anyhow::Result<Self> {
        let (wanted, sealed) = (Side::New, Default::default());
        Self { format: FORMAT, serial, wanted, is_finished: false, old, new, sealed }.sealed(keys)
    }

    pub(super) fn next(
        &self,
        wanted: Side,
        is_finished: bool,
        keys: &PrivateHalves,
    ) -> anyhow::Result<Self> {
        Self { serial: self.serial + 1, wanted, is_finished, ..self.clone() }.sealed(keys)
    }

    pub(super) fn parse(text: &[u8]) -> anyhow::Result<Self> {
        let record: Self = serde_json::from_slice(text)?;
        ensure!(record.format == FORMAT, "its format is {}; use a newer saltgate", record.format);
        Ok(record)
    }

    pub fn half(&self, side: Side) -> &PublicHalf {
        if side == Side::Old { &self.old } else { &self.new }
    }

    pub fn side_of(&self, key: &PublicKey) -> Option<Side> {
        Side::ALL.into_iter().find(|&side| self.half(side).key().as_ref() == Some(key))
    }

    /// The same through all steps of one change.
    pub fn name(&self) -> String {
        hex::encode(&Sha256::digest(&self.new.pub_key)[..16])
    }

    /// Checks the record with one of its two keys. A finished one gives no private keys.
    pub(super) fn open(&self, key: &PrivateKey) -> anyhow::Result<Option<PrivateHalves>> {
        let side =
            self.side_of(key.public()).context("this host's master key is neither of its keys")?;
        let sealed = hex::decode(&self.sealed[side as usize]).ok();
        let plain = sealed.and_then(|sealed| self.sealing_key(key).open(&sealed));
        let plain = Zeroizing::new(plain.context("it is damaged, or was not written by saltgate")?);
        let mut parts = plain.split(|&byte| byte == 0).map(|pem| Zeroizing::new(pem.to_vec()));
        Ok(parts.next().zip(parts.next()).map(|(old, new)| PrivateHalves([old, new])))
    }

    fn sealed(mut self, keys: &PrivateHalves) -> anyhow::Result<Self> {
        let both = Zeroizing::new(Side::ALL.map(|side| keys.pem(side)).join(&0));
        let plain = if self.is_finished { &[] } else { &both[..] };
        for side in Side::ALL {
            let key = PrivateKey::from_pem(keys.pem(side), None, Default::default())?;
            let sealed = self.sealing_key(&key).seal(plain).context("cannot encrypt the keys")?;
            self.sealed[side as usize] = hex::encode(sealed);
        }
        Ok(self)
    }

    /// It follows from every other field, so none of those can be changed.
    fn sealing_key(&self, key: &PrivateKey) -> KeyString {
        let Self { serial, wanted, is_finished, old, new, .. } = self;
        let halves = [old, new].map(|half| (&half.pub_key, &half.signature));
        let fields = serde_json::json!([FORMAT, serial, wanted, is_finished, halves]);
        KeyString::new(&key.derive("rekey", &Sha256::digest(fields.to_string())))
    }
}
