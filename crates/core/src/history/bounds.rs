//! How much the history holds, wherever it is.

/// The most rows of each kind: minions that did not get in, and minions that did. Strangers can
/// make up only the first kind, so they cannot push out rows of the second.
pub const MOST_ROWS: [u32; 2] = [100_000, 1_000_000];
/// The latest rows of each kind that one id keeps, besides its earliest.
pub const ROWS_PER_ID: u32 = 8;
pub const MOST_WATCHES: u32 = 10_000;

/// How many rows stay after an eviction: a tenth fewer than `most`, so that evictions are rare.
pub fn after_eviction(most: u32) -> u32 {
    most - most / 10
}
