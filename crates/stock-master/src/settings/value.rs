//! YAML values, typed as Salt's loader types them.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use fancy_regex::Regex;

/// What a setting holds. It has no `Debug`, because it may be a secret.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Text(String),
    /// A kind that no setting of ours takes, such as a float, as YAML.
    Other(String),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
}

/// YAML 1.1's numbers, apart from the integers that `integer` reads.
static OTHER_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"[-+]?[0-9][0-9_]*\.[0-9_]*([eE][-+][0-9]+)?",
        r"\.[0-9][0-9_]*([eE][-+][0-9]+)?",
        r"[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+\.[0-9_]*",
        r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    ];
    Regex::new(&format!("^({})$", forms.join("|"))).expect("the pattern is valid")
});

impl Value {
    /// What an unquoted scalar means.
    pub(super) fn plain(text: &str) -> Self {
        match text {
            "" | "~" | "null" | "Null" | "NULL" => Self::Null,
            "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => {
                Self::Bool(true)
            }
            "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => {
                Self::Bool(false)
            }
            _ if text.contains('.') && OTHER_NUMBER.is_match(text).unwrap_or(false) => {
                Self::Other(text.into())
            }
            _ => integer(text).unwrap_or_else(|| text.into()),
        }
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The entry of a map.
    pub fn get(&self, name: &str) -> Option<&Self> {
        let Self::Map(entries) = self else { return None };
        entries.iter().find(|(key, _)| key.text() == Some(name)).map(|(_, value)| value)
    }

    /// Whether Python takes it for false.
    pub(crate) fn is_blank(&self) -> bool {
        match self {
            Self::Null | Self::Bool(false) | Self::Integer(0) => true,
            Self::Text(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Map(entries) => entries.is_empty(),
            _ => false,
        }
    }

    /// Lays a later drop-in's value over this one: maps merge, and lists gain what they lack.
    pub fn merge(&mut self, later: Self) {
        match (self, later) {
            (Self::Map(entries), Self::Map(later)) => {
                for (key, value) in later {
                    match entries.iter_mut().find(|(known, _)| *known == key) {
                        Some((_, known)) => known.merge(value),
                        None => entries.push((key, value)),
                    }
                }
            }
            (Self::List(items), Self::List(mut later)) => {
                later.retain(|item| !items.contains(item));
                items.append(&mut later);
            }
            (this, later) => *this = later,
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

/// YAML 1.1's integers, except that Salt reads an unsigned `010` as ten.
fn integer(text: &str) -> Option<Value> {
    let body = text.strip_prefix(['-', '+']).unwrap_or(text);
    let signed = body.len() < text.len();
    let (digits, allowed, radix) = match body.as_bytes() {
        [b'0', b'b', _, ..] => (&body[2..], 2, 2),
        [b'0', b'x', _, ..] => (&body[2..], 16, 16),
        [b'0', ..] if signed => (body, 8, 8),
        // Only the zeros before the first underscore are dropped, so `0_010` stays octal.
        [b'0', ..] if body.trim_start_matches('0').trim_start_matches('_').starts_with('0') => {
            (body, 8, 8)
        }
        [b'0', ..] => (body, 8, 10),
        [b'1'..=b'9', ..] => (body.split(':').next()?, 10, 10),
        _ => return None,
    };
    if !digits.chars().all(|c| c == '_' || c.is_digit(allowed)) {
        return None;
    }
    let mut number = i64::from_str_radix(&digits.replace('_', ""), radix).ok();
    for part in body.split(':').skip(1) {
        let (&[b'0'..=b'9'] | &[b'0'..=b'5', b'0'..=b'9']) = part.as_bytes() else { return None };
        number = number.and_then(|number| number.checked_mul(60)?.checked_add(part.parse().ok()?));
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    Some(number.map_or_else(|| Value::Other(text.into()), |number| Value::Integer(sign * number)))
}

/// One line of ASCII YAML that Salt reads back as the same value.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Other(yaml) => f.write_str(yaml),
            Self::Text(text) => {
                f.write_char('"')?;
                for c in text.chars() {
                    match c {
                        '"' | '\\' => write!(f, "\\{c}")?,
                        ' '..='~' => f.write_char(c)?,
                        _ => write!(f, "\\U{:08x}", u32::from(c))?,
                    }
                }
                f.write_char('"')
            }
            Self::List(items) => {
                let items: Vec<_> = items.iter().map(Self::to_string).collect();
                write!(f, "[{}]", items.join(", "))
            }
            Self::Map(entries) => {
                let entries: Vec<_> =
                    entries.iter().map(|(key, value)| format!("{key}: {value}")).collect();
                write!(f, "{{{}}}", entries.join(", "))
            }
        }
    }
}
