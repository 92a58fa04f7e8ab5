//! Groups of keys, as salt-key's outputters print them.

mod python;
mod text;
mod yaml;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, ValueEnum};
use saltgate_core::state::Folder;
use saltgate_proto::id::MinionId;
use saltgate_proto::text::inert_json;
use serde::Serialize;
use serde_json::ser::PrettyFormatter;
use serde_json::{Serializer, Value};

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub(super) struct Options {
    /// How to print keys
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "key")]
    #[arg(default_value_if("json", "true", "json"))]
    out: Format,
    /// The same as --out=json
    #[arg(long, conflicts_with = "out")]
    json: bool,
    /// Spaces for each level of json, yaml or pprint; a negative number gives one line
    #[arg(long, alias = "output-indent", value_name = "N", allow_negative_numbers = true)]
    out_indent: Option<i8>,
    /// Write the keys to this file, and not to standard output
    #[arg(long, alias = "output-file", value_name = "FILE")]
    out_file: Option<PathBuf>,
    /// Keep what that file holds, and add to it
    #[arg(long, alias = "output-file-append")]
    out_file_append: bool,
    /// Print no colours (the default)
    #[arg(long, alias = "no-colour")]
    no_color: bool,
    /// Print salt-key's colours
    #[arg(long, alias = "force-colour")]
    force_color: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    // Salt prints keys in the usual way when it is asked for `highstate`.
    #[value(alias = "highstate")]
    Key,
    Json,
    Yaml,
    Nested,
    Pprint,
    Raw,
    #[value(alias = "text")]
    Txt,
    #[value(name = "newline_values_only")]
    NewlineValuesOnly,
    Quiet,
}

/// The keys under one heading.
pub(super) struct Group {
    /// `None` stands for the master's own files.
    pub folder: Option<Folder>,
    pub rows: Rows,
}

pub(super) enum Rows {
    Names(Vec<MinionId>),
    Values(Vec<(MinionId, String)>),
}

/// What Salt hands to an outputter.
enum Data<'a> {
    Text(&'a str),
    List(Vec<Data<'a>>),
    Map(Vec<(&'a str, Data<'a>)>),
}

/// Where keys are printed, and how.
pub(super) struct Output<'a> {
    options: &'a Options,
    file: Option<File>,
}

impl Options {
    /// Comes before any change, so that a file which cannot be written stops the command.
    pub(super) fn open(&self) -> anyhow::Result<Output<'_>> {
        let append = self.out_file_append;
        let path = self.out_file.as_ref().filter(|path| !path.as_os_str().is_empty());
        let mut options = File::options();
        options.create(true).write(true).append(append).truncate(!append);
        let unusable = |path: &PathBuf| format!("cannot write to --out-file {}", path.display());
        let file = path.map(|path| options.open(path).with_context(|| unusable(path)));
        Ok(Output { options: self, file: file.transpose()? })
    }
}

impl Output<'_> {
    pub(super) fn print(&self, groups: &[Group]) -> io::Result<()> {
        let Options { out, out_indent, force_color, .. } = *self.options;
        let data = Data::Map(groups.iter().map(|it| (it.salt_name(), it.data())).collect());
        let indent = |default| out_indent.map_or(Some(default), |it| usize::try_from(it).ok());
        let text = match out {
            Format::Key => text::key(groups, force_color),
            Format::Json => inert_json(&json(&data, indent(4))?),
            Format::Yaml => yaml::dump(&data.sorted(), indent(2)),
            Format::Nested => text::nested(&data.sorted(), 0, force_color),
            Format::Pprint => python::pprint(&data.sorted(), 0, 0, indent(1).unwrap_or(1)),
            Format::Raw => python::repr(&data),
            Format::Txt => text::txt(groups),
            Format::NewlineValuesOnly => text::values_only(groups),
            Format::Quiet => String::new(),
        };
        match (text.trim_end_matches('\n'), self.file.as_ref()) {
            ("", _) => Ok(()),
            (text, Some(mut file)) => writeln!(file, "{text}"),
            (text, None) => writeln!(io::stdout(), "{text}"),
        }
    }
}

impl Group {
    pub(super) fn names(folder: Folder, ids: impl IntoIterator<Item = MinionId>) -> Self {
        Self { folder: Some(folder), rows: Rows::Names(ids.into_iter().collect()) }
    }

    fn salt_name(&self) -> &'static str {
        self.folder.map_or("local", Folder::salt_name)
    }

    /// salt-key orders ids without regard to case. Some outputters then sort them again.
    fn data(&self) -> Data<'_> {
        match &self.rows {
            Rows::Names(ids) => {
                let mut ids = Vec::from_iter(ids.iter().map(MinionId::as_str));
                ids.sort_by_cached_key(|id| id.to_lowercase());
                Data::List(ids.into_iter().map(Data::Text).collect())
            }
            Rows::Values(rows) => {
                let mut rows =
                    Vec::from_iter(rows.iter().map(|(id, it)| (id.as_str(), Data::Text(it))));
                rows.sort_by_cached_key(|(id, _)| id.to_lowercase());
                Data::Map(rows)
            }
        }
    }
}

impl Data<'_> {
    /// With the entries of each map in order.
    fn sorted(self) -> Self {
        let Self::Map(entries) = self else { return self };
        let mut entries = Vec::from_iter(entries.into_iter().map(|(key, it)| (key, it.sorted())));
        entries.sort_by_key(|(key, _)| *key);
        Self::Map(entries)
    }

    /// On one line, in the form that JSON, YAML and Python share but for their quoting.
    fn inline(&self, quote: fn(&str) -> String) -> String {
        match self {
            Self::Text(text) => quote(text),
            Self::List(items) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|it| it.inline(quote))).join(", "))
            }
            Self::Map(entries) => {
                let entries =
                    entries.iter().map(|(key, it)| format!("{}: {}", quote(key), it.inline(quote)));
                format!("{{{}}}", Vec::from_iter(entries).join(", "))
            }
        }
    }
}

impl Serialize for Data<'_> {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Text(text) => output.serialize_str(text),
            Self::List(items) => output.collect_seq(items),
            Self::Map(entries) => output.collect_map(entries.iter().map(|(key, it)| (key, it))),
        }
    }
}

fn json(data: &Data<'_>, indent: Option<usize>) -> io::Result<String> {
    let Some(indent) = indent else { return Ok(data.inline(|text| Value::from(text).to_string())) };
    let (mut json, indent) = (Vec::new(), vec![b' '; indent]);
    let formatter = PrettyFormatter::with_indent(&indent);
    data.serialize(&mut Serializer::with_formatter(&mut json, formatter))?;
    String::from_utf8(json).map_err(io::Error::other)
}

/// Whether a terminal could do more with a character than show it.
fn is_unprintable(c: char) -> bool {
    !c.is_ascii_graphic() && c.escape_debug().len() > 1
}

/// A string between `quote`s, with the escapes that Python and YAML share.
fn quoted(text: &str, quote: char) -> String {
    let mut out = String::from(quote);
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('\n' | '\r' | '\t' | '\\', _) => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if !is_unprintable(c) => out.push(c),
            (_, code @ ..=0xff) => out += &format!("\\x{code:02x}"),
            (_, code @ ..=0xffff) => out += &format!("\\u{code:04x}"),
            (_, code) => out += &format!("\\U{code:08x}"),
        }
    }
    out.push(quote);
    out
}
