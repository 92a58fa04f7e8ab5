//! The master keys that a node answers under: one, or two during a change.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Context;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use saltgate_proto::crypto::{MasterKey, PrivateKey, PublicKey};
use saltgate_proto::id::MinionId;

use super::records::unusable;
use super::{ChangeRecords, Record, Rekeying, Side};
use crate::limits::Rate;
use crate::os::files::Identity;
use crate::state::REKEY_RECORD;

/// For keys that are not accepted: tokens a second that are opened to find the pin, and the burst.
const STRANGER_TRIALS: (u32, u32) = (20, 200);

pub struct ServedKeys {
    /// A minion with no pin gets this one.
    pub wanted: Arc<MasterKey>,
    /// During a change: its record, and the other key.
    pub change: Option<(Record, Arc<MasterKey>)>,
    /// The version of the record's file that these follow.
    seen: Option<Identity>,
}

impl ServedKeys {
    /// Outside a change there is one key, whichever side is asked for.
    pub fn on(&self, side: Side) -> &Arc<MasterKey> {
        let other = self.change.as_ref().filter(|(record, _)| record.wanted != side);
        other.map_or(&self.wanted, |(_, key)| key)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<MasterKey>> {
        std::iter::once(&self.wanted).chain(self.change.as_ref().map(|(_, key)| key))
    }

    fn holding(&self, key: Option<PublicKey>) -> Option<Arc<MasterKey>> {
        self.all().find(|held| Some(held.key.public()) == key.as_ref()).cloned()
    }
}

pub struct MasterKeys {
    pub rekeying: Arc<Rekeying>,
    pub records: ChangeRecords,
    served: ArcSwap<ServedKeys>,
    loading: Mutex<()>,
    has_retired: AtomicBool,
    pub(super) stranger_trials: Rate,
}

impl MasterKeys {
    /// `own` is the key in the master's files.
    pub fn new(
        own: MasterKey,
        records: ChangeRecords,
        rekeying: Arc<Rekeying>,
    ) -> anyhow::Result<Arc<Self>> {
        rekeying.note_master_key(&own.pub_key);
        let served = ServedKeys { wanted: tuned(own), change: None, seen: None };
        let this = Self {
            rekeying,
            records,
            served: ArcSwap::from_pointee(served),
            loading: Mutex::new(()),
            has_retired: false.into(),
            stranger_trials: Rate::new(STRANGER_TRIALS.0, STRANGER_TRIALS.1),
        };
        this.load()?;
        this.has_retired.store(false, Ordering::Relaxed);
        Ok(this.into())
    }

    /// As they were last looked at. It touches no file.
    pub fn known(&self) -> Arc<ServedKeys> {
        self.served.load_full()
    }

    /// With each step that a command has taken on this host. It blocks.
    pub fn current(&self) -> Arc<ServedKeys> {
        let (served, state) = (self.known(), self.records.state());
        if !state.stat(REKEY_RECORD).is_ok_and(|now| now != served.seen) {
            return served;
        }
        if let Err(error) = self.load() {
            self.rekeying.telemetry.trouble("cannot follow the change of the master key", &error);
        }
        self.known()
    }

    /// The key that `id` pins, as far as is known. It blocks.
    pub fn pinned_by(&self, id: &MinionId) -> Arc<MasterKey> {
        let served = self.current();
        let side = self.rekeying.pins.of(id).and_then(|pin| pin.key);
        Arc::clone(served.on(side.unwrap_or(Side::Old)))
    }

    /// Whether a key has been retired since the last call.
    pub fn take_retirement(&self) -> bool {
        self.has_retired.load(Ordering::Relaxed) && self.has_retired.swap(false, Ordering::Relaxed)
    }

    fn load(&self) -> anyhow::Result<()> {
        let (_loading, state) = (self.loading.lock(), self.records.state());
        let (last, seen) = (self.known(), state.stat(REKEY_RECORD)?);
        if seen == last.seen {
            return Ok(());
        }
        let (wanted, change) = match Record::in_folder(state)? {
            Some(record) => self.keys_of(record, &last).with_context(|| unusable(state))?,
            None => (self.own_key(&last)?, None),
        };
        self.rekeying.pins.follow(change.as_ref().map(|(record, _)| record));
        let is_retired = |key: &Arc<MasterKey>| key.key.public() != wanted.key.public();
        if change.is_none() && last.all().any(is_retired) {
            self.has_retired.store(true, Ordering::Relaxed);
            self.rekeying.note_master_key(&wanted.pub_key);
            tracing::info!("the change of the master key is finished");
        }
        if let Some((record, _)) = &change {
            tracing::info!(to = record.wanted.name(), "the master key is being changed");
        }
        self.served.store(ServedKeys { wanted, change, seen }.into());
        Ok(())
    }

    fn keys_of(&self, record: Record, last: &ServedKeys) -> anyhow::Result<Loaded> {
        let held = |side| last.holding(record.half(side).key());
        if record.is_finished {
            let is_ours = held(record.wanted.other()).is_some();
            let wanted = if is_ours { held(record.wanted) } else { Some(last.wanted.clone()) };
            return Ok((wanted.map_or_else(|| self.own_key(last), Ok)?, None));
        }
        let files = self.records.home.key_files()?;
        let keys = record.open(&files.private_key()?.0)?.context("it lacks the private keys")?;
        let load = |side| {
            let (half, pem) = (record.half(side), keys.pem(side));
            let key = PrivateKey::from_pem(pem, None, files.backend)?;
            let signature = half.signature.as_ref().map(String::as_bytes);
            let pub_sig = files.vouching.pub_sig(&half.pub_key, signature)?;
            anyhow::Ok(tuned(MasterKey { key, pub_key: half.pub_key.clone(), pub_sig }))
        };
        let key = |side| held(side).map_or_else(|| load(side), Ok);
        let (wanted, other) = (key(record.wanted)?, key(record.wanted.other())?);
        Ok((wanted, Some((record, other))))
    }

    fn own_key(&self, last: &ServedKeys) -> anyhow::Result<Arc<MasterKey>> {
        let own = self.records.home.key_files()?.load()?;
        Ok(last.holding(Some(own.key.public().clone())).unwrap_or_else(|| tuned(own)))
    }
}

type Loaded = (Arc<MasterKey>, Option<(Record, Arc<MasterKey>)>);

/// With the quickest back end for its size, which has passed its test.
fn tuned(mut master: MasterKey) -> Arc<MasterKey> {
    master.key.choose_backend(|work| {
        let start = Instant::now();
        work();
        start.elapsed()
    });
    master.key.self_test();
    master.into()
}
