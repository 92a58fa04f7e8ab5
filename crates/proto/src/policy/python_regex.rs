//! Python regular expressions, as Salt applies them to ids.
//!
//! Dialects read some texts differently, and a difference here is a wrong accept. So each
//! construct is given Python's meaning, or refused.

use std::iter::Peekable;
use std::str::Chars;

use super::expression::{Class, Member, Node};

/// The most groups inside one another.
const MAX_DEPTH: usize = 64;

/// Why a text gives no expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unusable {
    /// Python refuses it too, so Salt uses the line as a glob only.
    Invalid,
    /// Python may take it, but saltgate cannot promise the same meaning.
    Unsupported,
}
use Unusable::{Invalid, Unsupported};

/// Salt puts `pattern` between anchors without grouping it, so `a|b` also takes `ax`.
pub(super) fn as_in_salt(pattern: &str) -> Result<Node, Unusable> {
    let mut branches = branches(&mut pattern.chars().peekable(), 0, false)?;
    branches.iter_mut().rev().skip(1).for_each(|branch| branch.push(Node::anything()));
    Ok(either(branches))
}

/// Each branch has to match the whole id. With `plain_dots`, a dot matches only a dot.
pub(super) fn for_whole_id(pattern: &str, plain_dots: bool) -> Result<Node, Unusable> {
    branches(&mut pattern.chars().peekable(), 0, plain_dots).map(either)
}

/// Whether `pattern` may have a `|` outside all groups, whatever else it uses.
pub(super) fn has_open_branch(pattern: &str) -> bool {
    let (mut input, mut depth, mut in_set) = (pattern.chars().peekable(), 0_usize, false);
    while let Some(c) = input.next() {
        match c {
            '\\' => _ = input.next(),
            ']' => in_set = false,
            _ if in_set => {}
            '[' => {
                in_set = true;
                let _first_members = (input.next_if_eq(&'^'), input.next_if_eq(&']'));
            }
            // A comment may hold brackets that pair with nothing.
            '#' if pattern.contains('|') => return true,
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            '|' if depth == 0 => return true,
            _ => {}
        }
    }
    false
}

type Input<'a> = Peekable<Chars<'a>>;
/// The least and the most repeats.
type Counts = (u16, Option<u16>);

enum Escape {
    Char(char),
    Class(Member),
}

fn either(branches: Vec<Vec<Node>>) -> Node {
    Node::either(branches.into_iter().map(Node::sequence).collect())
}

/// Reads to the end of the pattern, or of the group that is `depth` deep.
fn branches(
    input: &mut Input<'_>,
    depth: usize,
    plain_dots: bool,
) -> Result<Vec<Vec<Node>>, Unusable> {
    let (mut all, mut branch, mut repeatable) = (Vec::new(), Vec::new(), false);
    loop {
        let c = match (input.next(), depth) {
            (None, 0) | (Some(')'), 1..) => break,
            (None, _) | (Some(')'), _) => return Err(Invalid),
            (Some(c), _) => c,
        };
        if let Some((least, most)) = quantifier(c, input)? {
            let node = branch.pop().filter(|_| std::mem::take(&mut repeatable)).ok_or(Invalid)?;
            // A lazy repeat matches the same ids. A possessive one does not.
            if input.next_if(|next| matches!(next, '?' | '+')) == Some('+') {
                return Err(Unsupported);
            }
            branch.push(Node::Repeat { node: Box::new(node), least, most });
            continue;
        }
        let node = match c {
            '|' => {
                all.push(std::mem::take(&mut branch));
                continue;
            }
            '.' if !plain_dots => {
                Node::Set { negated: true, members: [Member::Range('\n', '\n')].into() }
            }
            '^' => Node::Start,
            '$' => Node::LineEnd,
            '(' => group(input, depth + 1)?,
            '[' => set(input)?,
            '\\' if input.next_if_eq(&'A').is_some() => Node::Start,
            '\\' if input.next_if_eq(&'Z').is_some() => Node::End,
            '\\' => match escape(input)? {
                Escape::Char(c) => Node::Text(c.into()),
                Escape::Class(class) => Node::Set { negated: false, members: [class].into() },
            },
            _ => Node::Text(c.into()),
        };
        repeatable = !matches!(node, Node::Start | Node::End | Node::LineEnd);
        branch.push(node);
    }
    all.push(branch);
    Ok(all)
}

/// The quantifier that starts with `first`, if one does. A `{` that starts none is literal.
fn quantifier(first: char, input: &mut Input<'_>) -> Result<Option<Counts>, Unusable> {
    match first {
        '*' => return Ok(Some((0, None))),
        '+' => return Ok(Some((1, None))),
        '?' => return Ok(Some((0, Some(1)))),
        '{' => {}
        _ => return Ok(None),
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
        (low, Some(high)) if low > high => Err(Invalid),
        counts => Ok(Some(counts)),
    }
}

/// Reads what follows a `(`. Without back references, no group needs to capture.
fn group(input: &mut Input<'_>, depth: usize) -> Result<Node, Unusable> {
    let kind = if input.next_if_eq(&'?').is_some() { input.next() } else { Some(':') };
    if depth > MAX_DEPTH || !matches!(kind, Some(':' | '=' | '!')) {
        return Err(Unsupported);
    }
    let node = either(branches(input, depth, false)?);
    Ok(match kind {
        Some(':') => node,
        _ => Node::Ahead { node: node.into(), negated: kind == Some('!') },
    })
}

/// Reads what follows a backslash.
fn escape(input: &mut Input<'_>) -> Result<Escape, Unusable> {
    let c = input.next().ok_or(Unsupported)?;
    let class = |class| Ok(Escape::Class(Member::Class { class, negated: c.is_ascii_uppercase() }));
    match c {
        'd' | 'D' => class(Class::Digit),
        'w' | 'W' => class(Class::Word),
        's' | 'S' => class(Class::Space),
        'a' | 'b' | 'B' | 'f' | 'n' | 'N' | 'r' | 't' | 'u' | 'U' | 'v' | 'x' | 'z' | '0'..='9' => {
            Err(Unsupported)
        }
        _ if c.is_ascii_alphabetic() => Err(Invalid),
        _ => Ok(Escape::Char(c)),
    }
}

/// Reads what follows a `[`. Python has no nested sets, POSIX classes or set operators.
fn set(input: &mut Input<'_>) -> Result<Node, Unusable> {
    let member = |input: &mut Input<'_>| match input.next().ok_or(Invalid)? {
        '\\' => escape(input),
        c => Ok(Escape::Char(c)),
    };
    let (negated, mut members) = (input.next_if_eq(&'^').is_some(), Vec::new());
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
            members.push(Member::Range(low, high));
        } else {
            members.push(match low {
                Escape::Char(c) => Member::Range(c, c),
                Escape::Class(class) => class,
            });
        }
        if input.next_if_eq(&']').is_some() {
            return Ok(Node::Set { negated, members: members.into() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::expression::Steps;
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
            (r"\w\d", "é\u{661}", true),
            (r"\d", "\u{b2}", false),
            ("(a?){60000}b", "aab", true),
            ("(ab|a){2}b", "aab", true),
            (r"\w+", "e\u{301}", false),
        ];
        for (pattern, id, expected) in table {
            let matched = as_in_salt(pattern).unwrap().matches(id, &mut Steps(1000)).unwrap();
            assert_eq!(matched, expected, "{pattern} {id:?}");
        }
    }

    #[test]
    fn what_python_refuses_matches_nothing() {
        for pattern in
            ["*.example.com", "a**", "a)(b", "(a", "[a", "[z-a]", r"\p{L}", "a|*", "a{2,1}"]
        {
            assert_eq!(as_in_salt(pattern).err(), Some(Invalid), "{pattern}");
        }
    }

    #[test]
    fn what_has_no_sure_meaning_is_reported() {
        for pattern in ["(?i)web", r"(a)\1", r"\x41", "a++", "(?<=a)b", "a\\", &"(".repeat(65)] {
            assert_eq!(as_in_salt(pattern).err(), Some(Unsupported), "{pattern}");
        }
    }
}
