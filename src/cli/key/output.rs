//! Groups of keys, as salt-key prints them.

use std::io::{self, BufWriter, Write};

use clap::ValueEnum;
use serde::Serialize;
use serde_json::ser::PrettyFormatter;
use serde_json::{Map, Serializer, Value};

use crate::id::MinionId;
use crate::store::Folder;
use crate::text::{Escaped, inert_json};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    /// salt-key's text
    Key,
    /// salt-key's JSON
    Json,
}

/// The keys under one heading, in order of id.
pub(super) struct Group {
    /// `None` stands for the master's own files.
    pub folder: Option<Folder>,
    pub rows: Rows,
}

pub(super) enum Rows {
    Names(Vec<MinionId>),
    Values(Vec<(MinionId, String)>),
}

impl Group {
    pub(super) fn names(folder: Folder, ids: impl IntoIterator<Item = MinionId>) -> Self {
        Self { folder: Some(folder), rows: Rows::Names(ids.into_iter().collect()) }
    }

    fn salt_name(&self) -> &'static str {
        self.folder.map_or("local", Folder::salt_name)
    }

    fn heading(&self) -> &'static str {
        match self.folder {
            None => "Local",
            Some(Folder::Accepted) => "Accepted",
            Some(Folder::Pending) => "Unaccepted",
            Some(Folder::Rejected) => "Rejected",
            Some(Folder::Denied) => "Denied",
        }
    }

    /// salt-key ignores case in the order of its JSON, though not in that of its text.
    fn json(&self) -> Value {
        match &self.rows {
            Rows::Names(ids) => {
                let mut ids: Vec<_> = ids.iter().map(MinionId::as_str).collect();
                ids.sort_by_cached_key(|id| id.to_lowercase());
                ids.into()
            }
            Rows::Values(rows) => {
                let mut rows: Vec<_> = rows.iter().map(|(id, v)| (id.as_str(), &**v)).collect();
                rows.sort_by_cached_key(|(id, _)| id.to_lowercase());
                rows.into_iter().collect()
            }
        }
    }
}

/// Prints to standard output. `indent` is for JSON, where a negative one means a single line.
pub(super) fn print(groups: &[Group], format: Format, indent: i8) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match format {
        Format::Key => write_text(&mut out, groups)?,
        Format::Json => writeln!(out, "{}", inert_json(&json(groups, indent)?))?,
    }
    out.flush()
}

fn write_text(out: &mut impl Write, groups: &[Group]) -> io::Result<()> {
    let mut groups: Vec<_> = groups.iter().collect();
    groups.sort_by_key(|group| group.salt_name());
    let mut lines = Vec::new();
    for group in groups {
        lines.push(format!("{} Keys:", group.heading()));
        match &group.rows {
            Rows::Names(ids) => lines.extend(ids.iter().map(MinionId::to_string)),
            Rows::Values(rows) => lines.extend(rows.iter().map(|(id, value)| {
                let escape = |line: &str| Escaped(line.as_bytes()).to_string();
                format!("{id}:  {}", value.split('\n').map(escape).collect::<Vec<_>>().join("\n"))
            })),
        }
    }
    let text = lines.join("\n");
    if text.is_empty() { Ok(()) } else { writeln!(out, "{}", text.trim_end_matches('\n')) }
}

fn json(groups: &[Group], indent: i8) -> io::Result<String> {
    let groups: Map<_, _> = groups.iter().map(|g| (g.salt_name().to_owned(), g.json())).collect();
    let Ok(indent) = usize::try_from(indent) else {
        return Ok(serde_json::to_string(&groups)?);
    };
    let (mut json, indent) = (Vec::new(), vec![b' '; indent]);
    let formatter = PrettyFormatter::with_indent(&indent);
    groups.serialize(&mut Serializer::with_formatter(&mut json, formatter))?;
    String::from_utf8(json).map_err(io::Error::other)
}
