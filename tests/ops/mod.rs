//! `status`, `top`, `doctor`, `export`, `backup` and `restore`.

pub mod backup;
mod bad_backups;
pub mod doctor;
mod export;
pub mod fsck;
mod health;
pub mod import;
pub mod import_master_key;
mod restore;
mod rollout;
mod status;
mod top;

use std::ffi::OsStr;

use serde_json::Value;

use crate::support::operator::Ran;
use crate::support::{State, saltgate};

/// An id that would clear a terminal, turn text round, and break a line or a quoted string.
const UNRULY: &str = "a\x1b[2J\u{9b}\u{202e}\"'\nb";
const UNRULY_SHOWN: &str = r#"a\u{1b}[2J\u{9b}\u{202e}"'\nb"#;

/// Runs a command, and checks that all it prints is plain text.
#[track_caller]
fn run(name: &str, state: &State, arguments: &[&dyn AsRef<OsStr>]) -> Ran {
    let ran = Ran::of(saltgate(name, state).args(arguments));
    let is_plain = |c: char| c == '\n' || (' '..='~').contains(&c);
    assert!(ran.out.chars().chain(ran.err.chars()).all(is_plain), "{ran:?}");
    ran
}

#[track_caller]
fn json(ran: Ran) -> Value {
    ran.out.parse().unwrap_or_else(|error| panic!("{error} in {ran:#?}"))
}
