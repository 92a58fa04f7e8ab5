//! Lines, questions, times, paths, tables and JSON, as every command prints them.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::path::Path;
use std::time::Duration;

use saltgate_core::os::clock::{self, Time};
use saltgate_core::state::Folder;
use saltgate_proto::text::{Escaped, inert_json};
use serde::Serialize;

pub(super) use saltgate_proto::text::shell_path as word;

/// An answer is a word. This keeps an endless input from filling memory.
const MAX_ANSWER_BYTES: u64 = 1024;

/// Prints a line. An error is ignored, so that the work goes on even if nobody is reading.
pub(super) fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// The same, on standard error.
pub(super) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// One line of standard input. It is empty only at the input's end.
pub(super) fn read_answer() -> io::Result<Vec<u8>> {
    let mut answer = Vec::new();
    io::stdin().lock().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut answer)?;
    Ok(answer)
}

pub(super) fn confirmed() -> io::Result<bool> {
    let _ = write!(io::stdout(), "Proceed? [N/y] ").and_then(|()| io::stdout().flush());
    let answer = read_answer()?;
    if answer.is_empty() {
        say("");
    }
    Ok(matches!(answer.to_ascii_lowercase().trim_ascii(), b"y" | b"yes"))
}

/// A flag for a command that the user may paste, after a space. It is empty if there is no `path`.
pub(super) fn flag(name: &str, path: Option<&Path>) -> String {
    path.map(|path| format!(" --{name} {}", word(path))).unwrap_or_default()
}

/// RFC 3339, in UTC and whole seconds.
pub(super) fn timestamp(time: Time) -> String {
    humantime::format_rfc3339_seconds(clock::system_time(time)).to_string()
}

/// A length of time in its largest whole unit, such as `3 days`.
pub(super) fn roughly(length: Duration) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let fitting = units.into_iter().find(|&(size, _)| length.as_secs() >= size);
    let (size, unit) = fitting.unwrap_or((1, "second"));
    let count = length.as_secs() / size;
    format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn ago(time: Time) -> String {
    let micros = u64::try_from(clock::now().saturating_sub(time)).unwrap_or_default();
    roughly(Duration::from_micros(micros)) + " ago"
}

/// One line of JSON, in printable ASCII.
pub(super) fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", inert_json(&serde_json::to_string(value)?))?)
}

/// Columns under headings. The cells must be safe to show.
pub(super) fn print_table<const N: usize>(
    headings: [&str; N],
    rows: &[[String; N]],
) -> io::Result<()> {
    print_columns(&headings.map(String::from), rows)
}

/// The same, with one more column if any row names a master.
pub(super) fn print_table_by_master<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = ([String; N], Option<String>)>,
) -> io::Result<()> {
    print_table_with(headings, ["MASTER"], rows.map(|(row, master)| (row, [master])))
}

/// The same, with those of the `optional` columns that some row has a text for.
pub(super) fn print_table_with<const N: usize, const M: usize>(
    headings: [&str; N],
    optional: [&str; M],
    rows: impl Iterator<Item = ([String; N], [Option<String>; M])>,
) -> io::Result<()> {
    let rows = Vec::from_iter(rows);
    let used = Vec::from_iter((0..M).filter(|&it| rows.iter().any(|(_, more)| more[it].is_some())));
    let headings = headings.into_iter().chain(used.iter().map(|&it| optional[it]));
    let widen = |(row, more): ([String; N], [Option<String>; M])| {
        let shown = |&it: &usize| cell(more[it].as_ref().map(|text| Escaped(text.as_bytes())));
        Vec::from_iter(row.into_iter().chain(used.iter().map(shown)))
    };
    let headings = Vec::from_iter(headings.map(String::from));
    print_columns(&headings, &Vec::from_iter(rows.into_iter().map(widen)))
}

fn print_columns(headings: &[String], rows: &[impl AsRef<[String]>]) -> io::Result<()> {
    let lines = || [headings].into_iter().chain(rows.iter().map(AsRef::as_ref));
    let width = |column: usize| lines().map(|line| line[column].chars().count()).max();
    let widths = Vec::from_iter((0..headings.len()).map(|it| width(it).unwrap_or_default()));
    let (mut out, mut text) =
        (BufWriter::with_capacity(1 << 16, io::stdout().lock()), String::new());
    for line in lines() {
        text.clear();
        for (cell, width) in line.iter().zip(&widths) {
            text.push_str(cell);
            text.extend(std::iter::repeat_n(' ', width + 2 - cell.chars().count()));
        }
        writeln!(out, "{}", text.trim_end_matches(' '))?;
    }
    out.flush()
}

/// A cell for what may be unknown.
pub(super) fn cell(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub(super) fn joined(parts: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(parts.into_iter().map(|part| part.to_string())).join(", ")
}

/// How many keys each state has.
pub(super) fn counts(keys: &BTreeMap<impl Borrow<str> + Ord, usize>) -> String {
    let count = |name: &str| format!("{} {name}", keys.get(name).unwrap_or(&0));
    joined(Folder::ALL.map(Folder::name).map(count))
}
