//! The outputters that are meant for people, and for `grep`.

use saltgate_core::state::Folder;
use saltgate_proto::text::Escaped;

use super::{Data, Group, Rows, python};

const RED: u8 = 31;
const GREEN: u8 = 32;
const BLUE: u8 = 34;
const MAGENTA: u8 = 35;
const CYAN: u8 = 36;

fn paint(text: &str, color: Option<u8>, is_bold: bool) -> String {
    let bold = if is_bold { "1;" } else { "" };
    color.map_or_else(|| text.into(), |color| format!("\x1b[0;{bold}{color}m{text}\x1b[0;0m"))
}

fn escape(line: &str) -> String {
    Escaped(line.as_bytes()).to_string()
}

pub(super) fn key(groups: &[Group], has_color: bool) -> String {
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|group| group.salt_name());
    let mut lines = Vec::new();
    for group in groups {
        let (heading, color) = match group.folder {
            None => ("Local Keys:", MAGENTA),
            Some(Folder::Accepted) => ("Accepted Keys:", GREEN),
            Some(Folder::Pending) => ("Unaccepted Keys:", RED),
            Some(Folder::Rejected) => ("Rejected Keys:", BLUE),
            Some(Folder::Denied) => ("Denied Keys:", MAGENTA),
        };
        let color = has_color.then_some(color);
        lines.push(paint(heading, color, true));
        match &group.rows {
            Rows::Names(ids) => {
                lines.extend(ids.iter().map(|id| paint(&id.to_string(), color, false)))
            }
            Rows::Values(rows) => lines.extend(rows.iter().map(|(id, value)| {
                let value = Vec::from_iter(value.split('\n').map(escape)).join("\n");
                paint(&format!("{id}:  {value}"), color, false)
            })),
        }
    }
    lines.join("\n")
}

pub(super) fn nested(data: &Data<'_>, indent: usize, has_color: bool) -> String {
    let line = |text: &str, color, end| {
        format!("{:indent$}{}{end}\n", "", paint(text, has_color.then_some(color), false))
    };
    match data {
        Data::Text(text) => text.lines().map(|it| line(&escape(it), GREEN, "")).collect(),
        Data::List(ids) => {
            ids.iter().map(|id| line(&format!("- {}", id.inline(escape)), GREEN, "")).collect()
        }
        Data::Map(entries) => {
            let mut out = if indent > 0 { line("----------", CYAN, "") } else { String::new() };
            for (key, value) in entries {
                out += &line(&escape(key), CYAN, ":");
                out += &nested(value, indent + 4, has_color);
            }
            out
        }
    }
}

pub(super) fn txt(groups: &[Group]) -> String {
    let line = |group: &Group| format!("{}: {}", group.salt_name(), python::repr(&group.data()));
    Vec::from_iter(groups.iter().map(line)).join("\n")
}

pub(super) fn values_only(groups: &[Group]) -> String {
    let lines = groups.iter().flat_map(|group| match group.data() {
        Data::List(ids) => ids.iter().map(|id| id.inline(escape)).collect(),
        other => vec![python::repr(&other)],
    });
    Vec::from_iter(lines).join("\n")
}
