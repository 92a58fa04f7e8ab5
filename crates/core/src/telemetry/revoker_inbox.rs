//! What sign-ins tell the revoker, and ask of it.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;
use tokio::sync::oneshot;

use crate::limits::FixedTable;
use crate::state::StoreError;

/// The most keys, and the most questions, that wait between two looks.
const CAPACITY: usize = 65_536;

/// Within this time after a sign-in, the master has stored its key and the revoker has seen it.
const PASSED_FOR: Duration = Duration::from_secs(9);

type Answer = oneshot::Sender<Result<(), StoreError>>;

/// It outlasts any one revoker, and keeps what arrives while there is none.
#[derive(Default)]
pub struct Inbox {
    /// Where each id that was passed to the master first came from, and when.
    passed: OnceLock<FixedTable<(IpAddr, Instant)>>,
    mail: Mutex<Mail>,
    arrived: Condvar,
}

#[derive(Default)]
pub(crate) struct Mail {
    pub served: Vec<(MinionId, PublicKey)>,
    pub waiting: Vec<Answer>,
    pub stop: bool,
}

impl Inbox {
    /// Notes an accepted key that was read for a minion. It may be gone again by the next look.
    pub fn served(&self, id: &MinionId, key: &PublicKey) {
        let served = &mut self.mail.lock().served;
        if served.len() < CAPACITY {
            served.push((id.clone(), key.clone()));
        }
    }

    /// Notes a sign-in for which the master behind this node may store a pending key.
    pub fn passed(&self, id: &MinionId, address: IpAddr) {
        self.passed.get_or_init(|| FixedTable::new(CAPACITY)).with(id, |first| {
            first.take_if(|(_, at)| at.elapsed() >= PASSED_FOR);
            first.get_or_insert((address, Instant::now()));
        });
    }

    pub(crate) fn passed_from(&self, id: &MinionId) -> Option<IpAddr> {
        let first = self.passed.get()?.with(id, |first| *first);
        first.filter(|(_, at)| at.elapsed() < PASSED_FOR).map(|(address, _)| address)
    }

    /// Waits until each key that was removed before this call is on record as revoked.
    pub async fn caught_up(&self) -> Result<(), StoreError> {
        let (answer, answered) = oneshot::channel();
        {
            let waiting = &mut self.mail.lock().waiting;
            if waiting.len() == CAPACITY {
                waiting.retain(|answer| !answer.is_closed());
            }
            waiting.extend((waiting.len() < CAPACITY).then_some(answer));
        }
        self.arrived.notify_all();
        answered.await.unwrap_or_else(|_| {
            Err(StoreError::at("the key folders", std::io::Error::other("they were not read")))
        })
    }

    pub(crate) fn stop(&self) {
        self.mail.lock().stop = true;
        self.arrived.notify_all();
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.mail.lock().stop
    }

    /// Waits for `longest`, or for only `shortest` if a sign-in is waiting too.
    pub(crate) fn next(&self, shortest: Duration, longest: Duration) -> Mail {
        let (began, mut mail) = (Instant::now(), self.mail.lock());
        loop {
            let until = began + if mail.waiting.is_empty() { longest } else { shortest };
            if mail.stop || self.arrived.wait_until(&mut mail, until).timed_out() {
                return std::mem::take(&mut mail);
            }
        }
    }
}
