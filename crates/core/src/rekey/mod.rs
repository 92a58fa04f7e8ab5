//! A change of the master's key. While it lasts, each minion is answered under the key that it pins.

mod choice;
mod follow;
mod pin_job;
mod pins;
mod progress;
mod record;
mod records;
mod served;

pub(crate) use choice::KeyChoice;
pub use follow::Rekeying;
pub use pin_job::{Finding, MINIONS_PER_JOB, PinJob};
pub use pins::{Hindrance, Pin, Pins};
pub use progress::Progress;
pub use record::{PublicHalf, Record, Side};
pub use records::{ChangeRecords, NewKey};
pub use served::{MasterKeys, ServedKeys};
