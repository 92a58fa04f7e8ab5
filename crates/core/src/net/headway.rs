//! A connection that holds much room must send fast while others wait for that room.

use std::time::Duration;

use tokio::time::Instant;

const LEAST_BYTES_PER_SECOND: f64 = (1 << 20) as f64;
/// How often such a connection is looked at. A longer gap may be saltgate's own delay, and does
/// not count in full.
pub(super) const LOOK: Duration = Duration::from_secs(1);

/// How far one message has fallen behind the least rate. Being ahead earns nothing for later.
pub(super) struct SendingSpeed {
    bytes: usize,
    at: Instant,
    behind: Duration,
}

impl SendingSpeed {
    pub(super) fn new() -> Self {
        Self { bytes: 0, at: Instant::now(), behind: Duration::ZERO }
    }

    /// Notes that the message has `bytes` now, and whether the time since the last look counts.
    pub(super) fn lag(&mut self, bytes: usize, counts: bool) -> Duration {
        let now = Instant::now();
        let spent = if counts { LOOK.min(now - self.at) } else { Duration::ZERO };
        let earned = bytes.saturating_sub(self.bytes) as f64 / LEAST_BYTES_PER_SECOND;
        let behind = (self.behind + spent).saturating_sub(Duration::from_secs_f64(earned));
        *self = Self { bytes, at: now, behind };
        behind
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_slow_sender_falls_behind_and_only_while_its_time_counts() {
        for (step, counts, seconds) in [(1 << 20, true, 0), (1 << 19, true, 5), (0, false, 0)] {
            let (mut headway, start) = (SendingSpeed::new(), 500 << 20);
            headway.lag(start, true);
            for second in 1..=10 {
                tokio::time::advance(LOOK).await;
                headway.lag(start + second * step, counts);
            }
            assert_eq!(headway.behind, Duration::from_secs(seconds));
        }
    }
}
