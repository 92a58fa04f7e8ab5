//! Numbers as reports show them.

use std::time::Duration;

/// With thousands separated.
pub fn count(number: usize) -> String {
    indicatif::HumanCount(number as u64).to_string()
}

/// A rate, with a decimal only where it matters.
pub fn rate(per_second: f64) -> String {
    if per_second < 10.0 {
        format!("{per_second:.1}/s")
    } else {
        format!("{}/s", indicatif::HumanFloatCount(per_second.round()))
    }
}

/// To the microsecond, which also keeps binary noise out of the JSON.
pub fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// A measured time, to three figures.
pub fn time(milliseconds: f64) -> String {
    let (value, unit) = scaled(milliseconds);
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

/// A round time on an axis, with no trailing zeros.
pub fn mark(milliseconds: f64) -> String {
    let (value, unit) = scaled(milliseconds);
    format!("{} {unit}", (value * 1e3).round() / 1e3)
}

fn scaled(milliseconds: f64) -> (f64, &'static str) {
    if milliseconds < 999.5 { (milliseconds, "ms") } else { (milliseconds / 1e3, "s") }
}
