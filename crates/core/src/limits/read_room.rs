//! Room for the requests that connections are reading. One that finds none waits, and its
//! socket is not read meanwhile.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Semaphore, SemaphorePermit};

/// What each connection may hold for free: enough for a sign-in with the largest keys, so
/// that large messages can never shut sign-ins out.
pub const FREE_BYTES: usize = 4096;
/// The start of each message has a pool of its own, so that large ones do not hold up the rest.
const START_BYTES: usize = 256 * 1024;
/// A share from this size on is large.
const LARGE_BYTES: usize = 1 << 20;

struct Pool {
    bytes: Semaphore,
    /// Lets one connection at a time go past the limit. Otherwise unfinished messages could fill
    /// the pool, and then none could finish.
    overdraft: Semaphore,
    waiters: AtomicUsize,
}

/// Takes a waiter off the count when it is dropped.
struct Waiter<'a>(&'a AtomicUsize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct ReadRoom([Pool; 2]);

struct Share<'a> {
    pool: &'a Pool,
    bytes: usize,
    overdraft: Option<SemaphorePermit<'a>>,
}

/// What one connection has of a [`ReadRoom`].
pub struct Claim<'a>([Share<'a>; 2]);

impl ReadRoom {
    /// Room for `bytes`, and for one message more.
    pub fn new(bytes: usize) -> Self {
        let half = (bytes / 2).min(Semaphore::MAX_PERMITS);
        Self([(); 2].map(|()| Pool {
            bytes: Semaphore::new(half),
            overdraft: Semaphore::new(1),
            waiters: 0.into(),
        }))
    }

    pub fn is_wanted(&self) -> bool {
        self.0.iter().any(|pool| pool.waiters.load(Ordering::Relaxed) > 0)
    }

    pub fn claim(&self) -> Claim<'_> {
        Claim(self.0.each_ref().map(|pool| Share { pool, bytes: 0, overdraft: None }))
    }
}

impl Claim<'_> {
    /// Says whether the connection may hold so many bytes without waiting.
    pub fn try_grow_to(&mut self, held: usize) -> bool {
        self.0.iter_mut().zip(parts(held)).all(|(share, part)| {
            share.covers(part) || {
                let permit = share.pool.bytes.try_acquire_many(share.lack(part));
                permit.map(|permit| share.add(permit)).is_ok()
            }
        })
    }

    /// Waits until it may. Can be cancelled.
    pub async fn grow_to(&mut self, held: usize) {
        for (share, part) in self.0.iter_mut().zip(parts(held)) {
            if share.covers(part) {
                continue;
            }
            share.pool.waiters.fetch_add(1, Ordering::Relaxed);
            let _waiter = Waiter(&share.pool.waiters);
            tokio::select! {
                biased;
                Ok(permit) = share.pool.bytes.acquire_many(share.lack(part)) => share.add(permit),
                permit = share.pool.overdraft.acquire() => share.overdraft = permit.ok(),
            }
        }
    }

    /// Whether it has so much that others may be waiting for just this connection.
    pub fn is_large(&self) -> bool {
        self.0.iter().any(|share| share.bytes >= LARGE_BYTES || share.overdraft.is_some())
    }

    /// Gives back what is not needed for so many bytes.
    pub fn shrink_to(&mut self, held: usize) {
        for (share, part) in self.0.iter_mut().zip(parts(held)) {
            if part <= share.bytes {
                // Adding none returns at once, so a small request takes no lock.
                share.pool.bytes.add_permits(share.bytes - part);
                (share.bytes, share.overdraft) = (part, None);
            }
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl Share<'_> {
    fn covers(&self, bytes: usize) -> bool {
        bytes <= self.bytes || self.overdraft.is_some()
    }

    fn lack(&self, bytes: usize) -> u32 {
        u32::try_from(bytes - self.bytes).unwrap_or(u32::MAX)
    }

    fn add(&mut self, permit: SemaphorePermit<'_>) {
        self.bytes += permit.num_permits();
        permit.forget();
    }
}

fn parts(held: usize) -> [usize; 2] {
    let counted = held.saturating_sub(FREE_BYTES);
    [counted.min(START_BYTES), counted.saturating_sub(START_BYTES)]
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    async fn grows(claim: &mut Claim<'_>, held: usize) -> bool {
        tokio::time::timeout(Duration::from_secs(1), claim.grow_to(held)).await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn in_a_full_room_one_large_message_goes_on_and_so_do_small_ones() {
        let room = ReadRoom::new(4 << 20);
        let [mut first, mut second, mut third, mut small] = [(); 4].map(|()| room.claim());
        assert!(grows(&mut first, 2 << 20).await && grows(&mut second, 50 << 20).await);
        assert!(!grows(&mut third, 1 << 20).await && !third.try_grow_to(1 << 20));
        assert!(grows(&mut small, 100_000).await);
        second.shrink_to(0);
        assert!(grows(&mut third, 1 << 20).await);
        assert!(!grows(&mut second, 1 << 20).await);
        drop(first);
        assert!(grows(&mut second, 1 << 20).await);
    }
}
