//! How much the history holds, wherever it is.

/// The most rows of minions that did not get in, and of those that did. Strangers can make up
/// only the first kind, which never pushes out the second.
pub(super) const MOST_ROWS: [u32; 2] = [100_000, 1_000_000];
/// The latest rows of each kind that one id keeps, besides its earliest.
pub(super) const ROWS_PER_ID: u32 = 8;
pub(super) const MOST_WATCHES: u32 = 10_000;

/// How many rows stay once there were more than `most`: a tenth fewer, so that the scan is rare.
pub(super) fn after_eviction(most: u32) -> u32 {
    most - most / 10
}
