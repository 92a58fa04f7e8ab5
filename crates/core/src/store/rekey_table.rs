//! What hosts that share a database tell each other during a change of the master key.

use saltgate_proto::crypto::PublicKey;
use saltgate_proto::id::MinionId;

use crate::audit::{Actor, AuditEvent};
use crate::state::StoreError;

/// Records and pins are JSON, which the database does not read. All methods block.
pub trait RekeyTable: Send + Sync {
    fn record(&self) -> Result<Option<String>, StoreError>;

    /// Writes a step with its `line`, unless that or a later one is there, or the database's master
    /// key is neither of `keys`: the one that minions leave, and the wanted one. At the last step all nodes take new secrets.
    fn put(
        &self,
        serial: u64,
        is_finished: bool,
        record: &str,
        keys: [PublicKey; 2],
        line: Option<(&Actor, AuditEvent)>,
    ) -> Result<bool, StoreError>;

    fn add_pins(&self, change: &str, pins: &[(MinionId, String)]) -> Result<(), StoreError>;

    /// The pins that were written after the one with this number, and the number of the last.
    fn pins_after(
        &self,
        change: &str,
        after: i64,
    ) -> Result<(Vec<(MinionId, String)>, i64), StoreError>;

    /// Says that this host's stock master runs on the key that this step wants.
    fn report_ready(&self, serial: u64) -> Result<(), StoreError>;

    /// The names of the stock masters that have not said so.
    fn masters_behind(&self, serial: u64) -> Result<Vec<String>, StoreError>;

    /// Whether the stock masters have different keys, which one key signs.
    fn masters_have_own_keys(&self) -> Result<bool, StoreError>;
}
