//! How long a minion waits, for a reply and between attempts.

use std::time::Duration;

use rand::{Rng, RngExt};
use saltgate_proto::wire::framing::Transport;

/// Salt's `auth_timeout`.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// Salt's `auth_tries`.
const SALT_SENDS: u32 = 7;
/// Salt's `request_channel_timeout`.
const PILLAR_TIMEOUT: Duration = Duration::from_secs(60);
/// Salt's `request_channel_tries`.
const SALT_PILLAR_SENDS: u32 = 3;
/// Salt's `acceptance_wait_time`.
const SALT_PAUSE: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// What a minion asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    SignIn,
    Pillar,
}

impl Errand {
    pub fn patience(self) -> Duration {
        match self {
            Self::SignIn => REPLY_TIMEOUT,
            Self::Pillar => PILLAR_TIMEOUT,
        }
    }

    pub fn max_reply_bytes(self) -> usize {
        match self {
            // One from an 8192-bit master with `pub_sig` is under 8 KB.
            Self::SignIn => 64 << 10,
            // Salt's own cap on a message.
            Self::Pillar => 100 << 20,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Retry {
    /// Jittered exponential backoff, from 1 s up to 16 s
    Backoff,
    /// A real minion's timing: 7 sends 5 s apart, a 10 s pause, no jitter
    Salt,
}

impl Retry {
    /// How often one nonce and token are sent.
    pub fn sends_per_attempt(self, errand: Errand) -> u32 {
        match (self, errand) {
            (Self::Backoff, _) => 1,
            (Self::Salt, Errand::SignIn) => SALT_SENDS,
            (Self::Salt, Errand::Pillar) => SALT_PILLAR_SENDS,
        }
    }

    /// `None` is to wait for as long as the connection lives.
    pub fn reply_timeout(self, errand: Errand, transport: Transport) -> Option<Duration> {
        (self == Self::Backoff || transport != Transport::WebSocket).then_some(errand.patience())
    }

    /// The pause after a failed attempt that had `earlier` failed ones before it.
    pub fn pause(self, earlier: u32, jitter: &mut impl Rng) -> Duration {
        match self {
            Self::Salt => SALT_PAUSE,
            Self::Backoff => {
                // Jitter comes after the cap, or minions that reach it would retry together.
                let ceiling = FIRST_PAUSE * 2_u32.saturating_pow(earlier);
                ceiling.min(LONGEST_PAUSE).mul_f64(jitter.random_range(0.5..1.0))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seed::{Purpose, Seed};

    #[test]
    fn backoff_doubles_and_keeps_its_jitter_at_the_cap() {
        let jitter = &mut Seed(1).stream(Purpose::Jitter, 0);
        for (earlier, ceiling) in [(0, 1.0), (1, 2.0), (3, 8.0), (4, 16.0), (u32::MAX, 16.0)] {
            let pauses = (0..500).map(|_| Retry::Backoff.pause(earlier, jitter));
            let shares: Vec<_> = pauses.map(|pause| pause.as_secs_f64() / ceiling).collect();
            assert!(shares.iter().all(|share| (0.5..=1.0).contains(share)));
            assert!(shares.iter().any(|&share| share < 0.55));
            assert!(shares.iter().any(|&share| share > 0.95));
        }
    }
}
