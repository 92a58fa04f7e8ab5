//! State for each peer, in a table that no number of peers can grow.

use std::hash::{BuildHasher, Hash, RandomState};

use parking_lot::Mutex;

/// A key's whole hash, and its value.
type Slot<V> = Mutex<Option<(u64, V)>>;

/// One slot for each hash. A newcomer pushes the last key out; two keys never share a value.
pub struct FixedTable<V> {
    slots: Box<[Slot<V>]>,
    /// Keyed at random, so that nobody can aim at another's slot.
    hasher: RandomState,
}

impl<V> FixedTable<V> {
    pub fn new(slots: usize) -> Self {
        Self {
            slots: (0..slots.max(1)).map(|_| Mutex::new(None)).collect(),
            hasher: RandomState::new(),
        }
    }

    /// Lets `visit` see, set or clear the value for `key`.
    pub fn with<R>(&self, key: impl Hash, visit: impl FnOnce(&mut Option<V>) -> R) -> R {
        let hash = self.hasher.hash_one(key);
        let index = usize::try_from(hash % self.slots.len() as u64).unwrap_or_default();
        let mut slot = self.slots[index].lock();
        let mut value = slot.take_if(|(held, _)| *held == hash).map(|(_, value)| value);
        let result = visit(&mut value);
        if let Some(value) = value {
            *slot = Some((hash, value));
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_collide_never_see_each_others_values() {
        let table = FixedTable::new(1);
        table.with("a", |value| *value = Some(1));
        assert_eq!(table.with("b", |value| *value), None);
        assert_eq!(table.with("a", |value| *value), Some(1));
        table.with("b", |value| *value = Some(2));
        assert_eq!(table.with("a", |value| *value), None);
    }
}
