//! The wall clock, as a number that can be stored.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Microseconds since 1970.
pub type Time = i64;

pub fn now() -> Time {
    micros(UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// A length of time, on the scale of [`Time`].
pub fn micros(length: Duration) -> Time {
    Time::try_from(length.as_micros()).unwrap_or(Time::MAX)
}

/// The same moment, or the nearest that RFC 3339 can write.
pub fn system_time(time: Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(time.clamp(0, 253_402_300_799_000_000).unsigned_abs())
}
