//! Which of a stock master's keys may hold its publish key, kept from one run to the next.
//!
//! The file is a line that names the format, and then a [`Mark`] for each key, in order.

use std::collections::HashSet;

use sha2::{Digest, Sha256};

use crate::crypto::PublicKey;
use crate::store::{Disk, KEY_RECORD, StoreError};

const FORMAT: &[u8] = b"saltgate accepted keys 1\n";
/// Room for eight million keys.
const MAX_BYTES: usize = 128 * 1024 * 1024;

/// Stands for a key: the first half of the SHA-256 of its exponent, in four bytes, and modulus.
pub(super) type Mark = [u8; 16];

/// Stands for keys that were never read. No key has it, so it never comes back.
pub(super) const UNKNOWN: Mark = [0; 16];

pub(super) fn mark(key: &PublicKey) -> Mark {
    let digest = Sha256::new().chain_update(key.exponent().to_be_bytes());
    let digest = digest.chain_update(key.modulus()).finalize();
    std::array::from_fn(|place| digest[place])
}

/// What the last run left. A record that cannot be read may have held anything.
pub(super) fn load(state: &Disk) -> HashSet<Mark> {
    let parse = |bytes: &[u8]| {
        let (marks, rest) = bytes.strip_prefix(FORMAT)?.as_chunks();
        rest.is_empty().then(|| marks.iter().copied().collect())
    };
    let marks = match state.read(KEY_RECORD, MAX_BYTES) {
        Ok(None) => Some(HashSet::new()),
        Ok(Some(file)) => parse(&file.bytes),
        Err(_) => None,
    };
    marks.unwrap_or_else(|| {
        tracing::warn!("{KEY_RECORD} cannot be read, so a key may have been removed meanwhile");
        [UNKNOWN].into()
    })
}

pub(super) fn save(state: &Disk, marks: impl Iterator<Item = Mark>) -> Result<(), StoreError> {
    let mut marks: Vec<_> = marks.collect();
    marks.sort_unstable();
    state.replace_file(KEY_RECORD, &[FORMAT, marks.as_flattened()].concat())
}
