//! The record of the fleet: the audit log, and the history behind `why`, `minions` and `prune`.

mod audit;
mod database;
mod masters;
mod minions;
mod prune;
mod why;

use std::net::SocketAddr;

use serde_json::Value;

use crate::support::operator::Ran;
use crate::support::{Client, Minion, Reply, State, Wire, saltgate};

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

pub fn run(command: &str, state: &State, flags: &[&str]) -> Ran {
    Ran::of(saltgate(command, state).args(flags))
}

/// What a command prints with `--json`. It must have nothing to warn of.
#[track_caller]
pub fn json_of(command: &str, state: &State, flags: &[&str]) -> Value {
    let ran = Ran::of(saltgate(command, state).arg("--json").args(flags)).ok();
    assert!(ran.err.is_empty() && ran.out.is_ascii(), "{ran:?}");
    assert_inert(&ran);
    ran.out.parse().unwrap()
}

#[track_caller]
pub fn why(state: &State, id: &str) -> Value {
    json_of("why", state, &["--", id])
}

pub fn diagnoses(answer: &Value) -> Vec<&str> {
    let findings = answer["findings"].as_array().unwrap().iter();
    findings.map(|finding| finding["diagnosis"].as_str().unwrap()).collect()
}

pub fn ids(list: &Value) -> Vec<String> {
    list.as_array().unwrap().iter().map(|each| each["id"].as_str().unwrap().into()).collect()
}

/// Checks that no part of [`HOSTILE`] came out as it is.
#[track_caller]
pub fn assert_inert(ran: &Ran) {
    for text in [&ran.out, &ran.err] {
        assert!(
            !text.contains(['\x1b', '\u{9b}', '\u{202e}']) && !text.contains("\n\"'"),
            "{text:?}"
        );
    }
}

pub fn database(state: &State) -> rusqlite::Connection {
    rusqlite::Connection::open(state.dir().join("history/history.db")).unwrap()
}

/// Makes it as if the daemon had run only between these days, counted from now.
pub fn pretend_watched(state: &State, days: &[(i64, i64)]) {
    let now = i64::try_from(std::time::UNIX_EPOCH.elapsed().unwrap().as_micros()).unwrap();
    let database = database(state);
    database.execute("DELETE FROM watches", []).unwrap();
    for &(start, end) in days {
        let times = [start, end].map(|day| now + day * 86_400_000_000);
        database.execute("INSERT INTO watches VALUES (?1, ?2)", times).unwrap();
    }
}
