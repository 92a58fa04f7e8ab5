//! Python regular expressions, as Salt applies them to ids.
//!
//! The two dialects read some texts differently, and a difference here is a wrong accept. So
//! each construct is rewritten to one with a known meaning, or refused.

use std::fmt::Write;
use std::iter::Peekable;
use std::str::Chars;

use fancy_regex::{Regex, RegexBuilder};

/// The most backtracking steps for one id and one expression with lookarounds.
const BACKTRACK_LIMIT: usize = 20_000;
const COMPILED_BYTES_LIMIT: usize = 4 << 20;
/// Python's `\w` and `\s`. Rust's take marks as letters, and leave out four separators.
const WORD: &str = r"\p{L}\p{N}_";
const SPACE: &str = r"\s\x1c-\x1f";

/// Why a text gives no expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unusable {
    /// Python refuses it too, so Salt uses the line as a glob only.
    Invalid,
    /// Python may take it, but saltgate cannot promise the same meaning.
    Unsupported,
}
use Unusable::{Invalid, Unsupported};

/// Compiles `pattern` between anchors. As in Salt it is not grouped, so `a|b` also takes `ax`.
pub(super) fn compile(pattern: &str) -> Result<Regex, Unusable> {
    RegexBuilder::new(&format!(r"\A(?:{}\z)", translate(pattern)?))
        .backtrack_limit(BACKTRACK_LIMIT)
        .delegate_size_limit(COMPILED_BYTES_LIMIT)
        .build()
        .map_err(|_| Unsupported)
}

type Input<'a> = Peekable<Chars<'a>>;

enum Escape {
    Char(char),
    Class(String),
}

fn translate(pattern: &str) -> Result<String, Unusable> {
    let mut input = pattern.chars().peekable();
    let mut out = String::new();
    let (mut depth, mut repeatable) = (0_usize, false);
    while let Some(c) = input.next() {
        if let Some(quantifier) = quantifier(c, &mut input)? {
            if !std::mem::take(&mut repeatable) {
                return Err(Invalid);
            }
            out += &quantifier;
            match input.next_if(|next| matches!(next, '?' | '+')) {
                Some('+') => return Err(Unsupported),
                lazy => out.extend(lazy),
            }
            continue;
        }
        repeatable = !matches!(c, '(' | '|' | '^' | '$');
        match c {
            '.' | '|' | '^' => out.push(c),
            '$' => out += r"(?=\n?\z)",
            '(' => {
                depth += 1;
                out += group(&mut input)?;
            }
            ')' => {
                depth = depth.checked_sub(1).ok_or(Invalid)?;
                out.push(c);
            }
            '[' => out += &set(&mut input)?,
            '\\' => match input.next_if(|next| matches!(next, 'A' | 'Z')) {
                Some(anchor) => {
                    repeatable = false;
                    out += if anchor == 'A' { r"\A" } else { r"\z" };
                }
                None => push(&mut out, escape(&mut input)?),
            },
            _ => push(&mut out, Escape::Char(c)),
        }
    }
    if depth == 0 { Ok(out) } else { Err(Invalid) }
}

fn push(out: &mut String, item: Escape) {
    match item {
        Escape::Char(c) if c.is_ascii_alphanumeric() => out.push(c),
        Escape::Char(c) => drop(write!(out, r"\x{{{:x}}}", u32::from(c))),
        Escape::Class(class) => *out += &class,
    }
}

/// The quantifier that starts with `first`, if one does. A `{` that starts none is literal.
fn quantifier(first: char, input: &mut Input<'_>) -> Result<Option<String>, Unusable> {
    if first != '{' {
        return Ok(matches!(first, '*' | '+' | '?').then(|| first.into()));
    }
    let mut ahead = input.clone();
    let digits = |ahead: &mut Input<'_>| -> String {
        std::iter::from_fn(|| ahead.next_if(char::is_ascii_digit)).collect()
    };
    let low = digits(&mut ahead);
    let high = ahead.next_if_eq(&',').map(|_| digits(&mut ahead));
    if ahead.next() != Some('}') || (low.is_empty() && high.is_none()) {
        return Ok(None);
    }
    *input = ahead;
    let number = |text: &str| (!text.is_empty()).then(|| text.parse::<u16>()).transpose();
    let high = number(high.as_ref().unwrap_or(&low)).map_err(|_| Unsupported)?;
    match (number(&low).map_err(|_| Unsupported)?.unwrap_or(0), high) {
        (low, None) => Ok(Some(format!("{{{low},}}"))),
        (low, Some(high)) if low <= high => Ok(Some(format!("{{{low},{high}}}"))),
        _ => Err(Invalid),
    }
}

/// Reads what follows a `(`. Without back references, no group needs to capture.
fn group(input: &mut Input<'_>) -> Result<&'static str, Unusable> {
    if input.next_if_eq(&'?').is_none() {
        return Ok("(?:");
    }
    match input.next() {
        Some(':') => Ok("(?:"),
        Some('=') => Ok("(?="),
        Some('!') => Ok("(?!"),
        _ => Err(Unsupported),
    }
}

/// Reads what follows a backslash.
fn escape(input: &mut Input<'_>) -> Result<Escape, Unusable> {
    let c = input.next().ok_or(Unsupported)?;
    let negation = if c.is_ascii_uppercase() { "^" } else { "" };
    match c {
        'd' | 'D' => Ok(Escape::Class(format!(r"[{negation}\d]"))),
        'w' | 'W' => Ok(Escape::Class(format!("[{negation}{WORD}]"))),
        's' | 'S' => Ok(Escape::Class(format!("[{negation}{SPACE}]"))),
        'a' | 'b' | 'B' | 'f' | 'n' | 'N' | 'r' | 't' | 'u' | 'U' | 'v' | 'x' | 'z' | '0'..='9' => {
            Err(Unsupported)
        }
        _ if c.is_ascii_alphabetic() => Err(Invalid),
        _ => Ok(Escape::Char(c)),
    }
}

/// Reads what follows a `[`. Python has no nested sets, POSIX classes or set operators.
fn set(input: &mut Input<'_>) -> Result<String, Unusable> {
    let member = |input: &mut Input<'_>| match input.next().ok_or(Invalid)? {
        '\\' => escape(input),
        c => Ok(Escape::Char(c)),
    };
    let mut out = String::from("[");
    out.extend(input.next_if_eq(&'^'));
    loop {
        let low = member(input)?;
        let mut ahead = input.clone();
        if ahead.next() == Some('-') && ahead.next() != Some(']') {
            input.next();
            let (Escape::Char(low), Escape::Char(high)) = (low, member(input)?) else {
                return Err(Invalid);
            };
            if low > high {
                return Err(Invalid);
            }
            push(&mut out, Escape::Char(low));
            out.push('-');
            push(&mut out, Escape::Char(high));
        } else {
            push(&mut out, low);
        }
        if input.next_if_eq(&']').is_some() {
            return Ok(out + "]");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_mean_what_they_mean_to_python() {
        let table = [
            (r"web\d+", "web12", true),
            (r"web\d+", "xweb12", false),
            (r"web\d+", "web12\n", false),
            ("foo|bar", "foox", true),
            ("foo|bar", "xbar", false),
            ("foo|bar", "barx", false),
            ("(foo|bar)", "foox", false),
            (r"^(?!db)\w{2,3}$", "web", true),
            (r"^(?!db)\w{2,3}$", "db1", false),
            ("a{,2}", "aa", true),
            ("a{x}", "a{x}", true),
            ("[[:digit:]]", "1", false),
            ("[[:digit:]]", "d]", true),
            ("[a&&b]", "&", true),
            (r"[]\d-]+", "]1-", true),
            (r"\<a", "<a", true),
            (r"\w+", "e\u{301}", false),
        ];
        for (pattern, id, expected) in table {
            let matched = compile(pattern).unwrap().is_match(id).unwrap();
            assert_eq!(matched, expected, "{pattern} {id:?}");
        }
    }

    #[test]
    fn what_python_refuses_matches_nothing() {
        for pattern in
            ["*.example.com", "a**", "a)(b", "(a", "[a", "[z-a]", r"\p{L}", "a|*", "a{2,1}"]
        {
            assert_eq!(compile(pattern).err(), Some(Invalid), "{pattern}");
        }
    }

    #[test]
    fn what_has_no_sure_meaning_is_reported() {
        for pattern in ["(?i)web", r"(a)\1", r"\x41", "a++", "(?<=a)b", "a\\"] {
            assert_eq!(compile(pattern).err(), Some(Unsupported), "{pattern}");
        }
    }
}
