//! The record of the fleet: the audit log, and the history behind `why`, `minions` and `prune`.

mod audit;

use std::net::SocketAddr;

use serde_json::Value;

use crate::support::{Client, Minion, Reply, State, Wire};

/// An id that is a command to a terminal, a shell and a JSON parser, unless it stays text.
pub const HOSTILE: &str = "a\x1b[2J\n\"'$(x)\u{9b}\u{202e}";

/// The lines of one file of the audit log.
pub fn audit_lines(state_dir: &std::path::Path, stream: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(state_dir.join(format!("audit/{stream}.jsonl")));
    let text = text.unwrap_or_default();
    assert!(text.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)), "{text}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Those about keys, each as `event id from>to by`.
pub fn key_lines(state: &State, stream: &str) -> Vec<String> {
    brief(&audit_lines(&state.dir(), stream))
}

pub fn brief(lines: &[Value]) -> Vec<String> {
    let brief = |line: &Value| {
        let [event, id, from, to, by] =
            ["event", "id", "from", "to", "by"].map(|name| line[name].as_str().unwrap_or(""));
        format!("{event} {id} {from}>{to} {by}")
    };
    lines.iter().filter(|line| line.get("id").is_some()).map(brief).collect()
}

/// Signs in from 127.0.0.`host`.
pub fn sign_in_from(host: u8, minion: &Minion, address: SocketAddr) -> Reply {
    let mut client = Client::connect_from([127, 0, 0, host].into(), address, Wire::ZeroMq);
    minion.request().send_on(&mut client)
}
