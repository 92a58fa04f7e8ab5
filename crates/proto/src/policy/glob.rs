//! Shell-style patterns with the meaning that Python's `fnmatch` gives them.
//!
//! There is no escape character, `[!...]` negates, and an unclosed `[` is literal.

use super::expression::{Member, Node};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Literal(char),
    AnyOne,
    AnyRun,
    Set { negated: bool, ranges: Vec<(char, char)> },
}

/// A case-sensitive pattern for a whole name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(Vec<Token>);

impl Glob {
    /// Every text is a valid pattern.
    pub fn new(pattern: &str) -> Self {
        let chars: Vec<char> = pattern.chars().collect();
        let mut rest = chars.as_slice();
        let mut tokens = Vec::new();
        // Known beforehand, so that a line of unclosed brackets is not searched once for each.
        let after_last_set = chars.iter().rev().take_while(|&&c| c != ']').count();
        while let [first, tail @ ..] = rest {
            let token;
            (token, rest) = match first {
                '*' => (Token::AnyRun, tail),
                '?' => (Token::AnyOne, tail),
                '[' if tail.len() > after_last_set => {
                    set(tail).unwrap_or((Token::Literal('['), tail))
                }
                _ => (Token::Literal(*first), tail),
            };
            tokens.push(token);
        }
        Self(tokens)
    }

    /// The same pattern, in the form whose matching counts its steps.
    pub(super) fn expression(&self) -> Node {
        Node::sequence(self.0.iter().map(|token| match token {
            Token::Literal(c) => Node::Text((*c).into()),
            Token::AnyOne => Node::any(),
            Token::AnyRun => Node::anything(),
            Token::Set { negated, ranges } => {
                let members = ranges.iter().map(|&(low, high)| Member::Range(low, high));
                Node::Set { negated: *negated, members: members.collect() }
            }
        }))
    }

    /// Whether the whole of `name` matches. Takes at most pattern times name steps.
    pub fn matches(&self, name: &str) -> bool {
        let (mut tokens, mut rest) = (self.0.iter(), name.chars());
        // Where to resume if the latest star has to take one more character.
        let mut star = None;
        loop {
            let matched = match tokens.next() {
                Some(Token::AnyRun) => {
                    star = Some((tokens.clone(), rest.clone()));
                    true
                }
                Some(token) => rest.next().is_some_and(|c| token.takes(c)),
                None if rest.as_str().is_empty() => return true,
                None => false,
            };
            if !matched {
                let Some((after_star, resume)) = &mut star else {
                    return false;
                };
                if resume.next().is_none() {
                    return false;
                }
                (tokens, rest) = (after_star.clone(), resume.clone());
            }
        }
    }
}

impl Token {
    fn takes(&self, c: char) -> bool {
        match self {
            Self::Literal(literal) => c == *literal,
            Self::AnyOne | Self::AnyRun => true,
            Self::Set { negated, ranges } => {
                ranges.iter().any(|&(low, high)| (low..=high).contains(&c)) != *negated
            }
        }
    }
}

/// Reads what follows a `[`, and gives the set and the rest of the pattern.
fn set(chars: &[char]) -> Option<(Token, &[char])> {
    let negated = chars.first() == Some(&'!');
    let chars = &chars[usize::from(negated)..];
    // A `]` in first place is a member.
    let end = 1 + chars.get(1..)?.iter().position(|&c| c == ']')?;
    let (mut members, mut ranges) = (&chars[..end], Vec::new());
    while let [low, tail @ ..] = members {
        let high;
        (high, members) = match tail {
            ['-', high, tail @ ..] => (high, tail),
            _ => (low, tail),
        };
        ranges.push((*low, *high));
    }
    Some((Token::Set { negated, ranges }, &chars[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_mean_to_fnmatch() {
        let table = [
            ("web*", "web", true),
            ("web*", "Web1", false),
            ("*.b", "a.b.b", true),
            ("*.b", "a.bc", false),
            ("a*b*c", "a\nbbxc", true),
            ("w?b", "wéb", true),
            ("w?b", "wb", false),
            ("[a-c]", "b", true),
            ("[!a-c]", "b", false),
            ("[^a]", "^", true),
            ("[]]", "]", true),
            ("[a-]", "-", true),
            ("[c-a]", "b", false),
            ("[a", "[a", true),
            ("[!]", "[!]", true),
            ("a\\*", "a*", false),
        ];
        for (pattern, name, expected) in table {
            assert_eq!(Glob::new(pattern).matches(name), expected, "{pattern} {name}");
        }
    }

    #[test]
    fn many_stars_do_not_explode() {
        assert!(!Glob::new(&("*a".repeat(100) + "b")).matches(&"a".repeat(255)));
    }
}
