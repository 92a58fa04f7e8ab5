//! A daemon to test, and a minion that shares no wire or padding code with it.

#![allow(dead_code, unused_imports, unused_macros, reason = "each test binary uses a part of this")]

mod both_stores;
mod client;
mod daemon;
mod embedded;
pub mod enrolment;
mod keys;
mod link;
mod minion;
mod monitor;
mod node;
pub mod operator;
mod postgres;
mod self_signed;
mod state;
mod turnstile;

use std::time::{Duration, Instant};

pub(crate) use both_stores::also_on_postgres;
pub use both_stores::on_postgres;
pub use client::{Client, Wire, zmtp_frame};
pub use daemon::{Daemon, saltgate};
pub use embedded::Embedded;
pub use keys::{Key, pem_with};
pub use link::Link;
pub use minion::{Grant, Minion, Reply, Request, pack};
pub use monitor::Monitor;
pub use node::Node;
pub use postgres::{Database, Postgres};
pub use self_signed::SelfSigned;
pub use state::State;
pub use turnstile::Turnstile;

/// How long anything may take before a test gives up. It is a bound, not a measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until `holds` is true.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// A text as people save it, each form under a name.
pub fn saved_forms(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
    };
    vec![
        ("as it is", text.into()),
        ("CRLF", text.replace('\n', "\r\n").into()),
        ("no final newline", text.trim_end().into()),
        ("CRLF and no final newline", text.trim_end().replace('\n', "\r\n").into()),
        ("indented", format!("  {}", text.replace('\n', " \n  ")).into()),
        ("blank lines", format!("\n{}", text.replace('\n', "\n\n")).into()),
        ("comment on top", format!("# caf\u{e9}\n{text}").into()),
        ("UTF-8 with a mark", format!("\u{feff}{text}").into()),
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
    ]
}
