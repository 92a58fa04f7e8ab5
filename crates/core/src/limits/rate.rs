//! A rate limit that says how long to wait.

use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::{Clock, DefaultClock};
use governor::middleware::NoOpMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use tokio::time::Instant;

const LONGEST_BACKOFF: Duration = Duration::from_millis(500);

/// So many a second, after a burst. A rate of 0 is no limit.
pub struct Rate<C: Clock = DefaultClock>(
    Option<RateLimiter<NotKeyed, InMemoryState, C, NoOpMiddleware<C::Instant>>>,
);

impl Rate {
    pub fn new(per_second: u32, burst: u32) -> Self {
        Self::with_clock(per_second, burst, DefaultClock::default())
    }

    /// Waits for a turn, and says whether there was one before `deadline`.
    pub async fn turn_before(&self, deadline: Instant) -> bool {
        // Waiters race rather than queue, so the losers back off instead of all waking each time.
        let mut backoff = Duration::from_millis(1);
        while let Err(wait) = self.take() {
            backoff = (backoff * 2).min(LONGEST_BACKOFF);
            let wait = wait + backoff.mul_f32(rand::random());
            if Instant::now() + wait >= deadline {
                return false;
            }
            tokio::time::sleep(wait).await;
        }
        true
    }
}

impl<C: Clock> Rate<C> {
    fn with_clock(per_second: u32, burst: u32, clock: C) -> Self {
        let burst = NonZeroU32::new(burst).unwrap_or(NonZeroU32::MIN);
        let quota =
            NonZeroU32::new(per_second).map(|rate| Quota::per_second(rate).allow_burst(burst));
        Self(quota.map(|quota| RateLimiter::direct_with_clock(quota, clock)))
    }

    /// Takes a turn, or says when the next one comes.
    pub fn take(&self) -> Result<(), Duration> {
        let Some(limiter) = &self.0 else {
            return Ok(());
        };
        limiter.check().map_err(|refusal| refusal.wait_time_from(limiter.clock().now()))
    }
}

#[cfg(test)]
mod tests {
    use governor::clock::FakeRelativeClock;

    use super::*;

    #[test]
    fn a_burst_is_followed_by_the_steady_rate() {
        let clock = FakeRelativeClock::default();
        let rate = Rate::with_clock(10, 3, clock.clone());
        let turns = || (0..100).take_while(|_| rate.take().is_ok()).count();
        assert_eq!(turns(), 3);
        assert_eq!(rate.take(), Err(Duration::from_millis(100)));
        clock.advance(Duration::from_millis(200));
        assert_eq!(turns(), 2);
    }

    #[test]
    fn zero_is_no_limit() {
        let rate = Rate::with_clock(0, 0, FakeRelativeClock::default());
        assert!((0..1000).all(|_| rate.take().is_ok()));
    }
}
