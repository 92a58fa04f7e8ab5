//! One number, from which ids, keys, jitter and the verified sample all follow.

use rand::SeedableRng;
use rand::rngs::StdRng;

/// What a stream of random numbers is for. Streams are independent of each other.
#[derive(Clone, Copy)]
pub enum Purpose {
    Ids = 1,
    Prime = 2,
    Jitter = 3,
    Sample = 4,
}

#[derive(Clone, Copy, Debug)]
pub struct Seed(pub u64);

impl Seed {
    /// Below 2^53, so that it survives JSON readers that hold numbers as doubles.
    pub fn random() -> Self {
        Self(rand::random::<u64>() >> 11)
    }

    /// Each prime and minion has its own stream, so the order of work changes nothing.
    pub fn stream(self, purpose: Purpose, index: u32) -> StdRng {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&self.0.to_le_bytes());
        key[8..12].copy_from_slice(&index.to_le_bytes());
        key[12] = purpose as u8;
        StdRng::from_seed(key)
    }
}
