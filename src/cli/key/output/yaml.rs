//! YAML as Salt writes it. A reader gets every id back as the same string, even `yes` or `007`.

use std::sync::LazyLock;

use fancy_regex::Regex;

use super::{Data, is_unprintable, quoted};

/// What YAML 1.1 reads as a boolean, a null, a number, a date or a special key.
static TYPED: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let forms = [
        "yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
        "~|null|Null|NULL|<<|=",
        "[-+]?(0b[01_]+|0x[0-9a-fA-F_]+|[0-9][0-9_]*(:[0-5]?[0-9])*)",
        r"[-+]?([0-9][0-9_]*(:[0-5]?[0-9])*)?\.[0-9_]*([eE][-+][0-9]+)?",
        r"[-+]?\.(inf|Inf|INF|nan|NaN|NAN)",
        "[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}([Tt ].*:.*)?",
    ];
    Regex::new(&format!("^({})$", forms.join("|"))).ok()
});

/// With no `indent`, it is one line.
pub(super) fn dump(data: &Data<'_>, indent: Option<usize>) -> String {
    match (data, indent) {
        (Data::Map(entries), Some(step)) if !entries.is_empty() => {
            block(entries, 0, if (2..10).contains(&step) { step } else { 2 })
        }
        _ => data.inline(|text| match text.contains([',', '?', '[', ']', '{', '}', ':']) {
            true => in_quotes(text),
            false => scalar(text),
        }),
    }
}

fn block(entries: &[(&str, Data<'_>)], indent: usize, step: usize) -> String {
    let (mut out, margin) = (String::new(), " ".repeat(indent));
    for (key, value) in entries {
        let value = match value {
            Data::Text(text) => format!(" {}\n", lines(text, indent + step)),
            Data::List(items) if !items.is_empty() => {
                let items = items.iter().map(|it| format!("{margin}- {}\n", it.inline(scalar)));
                format!("\n{}", String::from_iter(items))
            }
            Data::Map(inner) if !inner.is_empty() => {
                format!("\n{}", block(inner, indent + step, step))
            }
            empty => format!(" {}\n", empty.inline(scalar)),
        };
        out += &format!("{margin}{}:{value}", scalar(key));
    }
    out
}

/// A value that may have several lines. In single quotes, an empty line stands for each line end.
fn lines(text: &str, indent: usize) -> String {
    let is_simple =
        |line: &str| !line.is_empty() && line.trim() == line && !line.contains(is_unprintable);
    if !text.contains('\n') || !text.split_terminator('\n').all(is_simple) {
        return scalar(text);
    }
    format!("'{}'", text.replace('\'', "''").replace('\n', &format!("\n\n{:indent$}", "")))
}

fn scalar(text: &str) -> String {
    let is_plain = !text.is_empty()
        && !text.starts_with(|c| " #,[]{}&*!|>'\"%@`".contains(c))
        && !["-", "?"].contains(&text)
        && !["- ", "? ", "---", "..."].iter().any(|start| text.starts_with(start))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !text.contains(" #")
        && !text.contains(is_unprintable)
        && TYPED.as_ref().is_some_and(|typed| matches!(typed.is_match(text), Ok(false)));
    if is_plain { text.into() } else { in_quotes(text) }
}

fn in_quotes(text: &str) -> String {
    match text.contains(is_unprintable) {
        true => quoted(text, '"'),
        false => format!("'{}'", text.replace('\'', "''")),
    }
}
