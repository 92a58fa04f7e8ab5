//! What the commands that read the fleet's record share: the keys, the history, and printing.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;

use super::{Location, note};
use crate::admin::control;
use crate::audit::Audit;
use crate::history::History;
use crate::salt::KeyAdmin;
use crate::sightings::{self, Time};
use crate::store::{Disk, Store};
use crate::text::inert_json;

/// The minion keys, saltgate's own or a stock master's, and the record that goes with them.
pub(super) struct Fleet {
    pub store: Store,
    pub master: Option<KeyAdmin>,
}

impl Fleet {
    pub(super) fn open(location: &Location) -> anyhow::Result<Self> {
        let config = location.load()?;
        let Some(etc) = &config.salt_config else {
            return Ok(Self { store: config.open_store()?, master: None });
        };
        let state = Disk::open_state(&config.state_dir());
        let (master, store) = KeyAdmin::open(etc)?;
        let store = match state {
            Ok(state) => store.with_audit(Audit::new(state)),
            // A stock master's keys can be managed where saltgate was never set up.
            Err(error) => {
                note(format_args!("There is no audit log or history: {error:#}"));
                store
            }
        };
        Ok(Self { store, master: Some(master) })
    }

    /// The history, with every sign-in that a running daemon has answered so far.
    pub(super) fn history(&self) -> anyhow::Result<History> {
        let Some(audit) = self.store.audit() else { return Ok(History::default()) };
        History::catch_up(audit, control::flush_history)?;
        History::beside(audit)
    }

    /// The same for a command that only looks, which says what is wrong and makes do.
    pub(super) fn history_at_hand(&self) -> History {
        self.history().unwrap_or_else(|error| {
            note(format_args!("warning: {error:#}"));
            self.store.audit().and_then(|audit| History::beside(audit).ok()).unwrap_or_default()
        })
    }
}

/// RFC 3339, in UTC and whole seconds.
pub(super) fn timestamp(time: Time) -> String {
    humantime::format_rfc3339_seconds(sightings::system_time(time)).to_string()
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
    let micros = u64::try_from(sightings::now().saturating_sub(time)).unwrap_or_default();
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
    let headings = headings.map(String::from);
    let lines = || [&headings].into_iter().chain(rows);
    let width = |column: usize| lines().map(|line| line[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or_default());
    let (mut out, mut text) =
        (BufWriter::with_capacity(1 << 16, io::stdout().lock()), String::new());
    for line in lines() {
        text.clear();
        for (cell, width) in line.iter().zip(widths) {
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
