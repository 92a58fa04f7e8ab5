//! The content of an autosign or autoreject file.
//!
//! As in Salt, each line is both a glob and a regular expression, and either may match.

use std::collections::{HashMap, HashSet};

use fancy_regex::Regex;

use super::glob::Glob;
use super::python_regex::{self, Unusable};

/// The longest line of a rule file, in bytes.
pub const MAX_LINE_BYTES: usize = 4096;
/// The most lines that are more than a host name. Each is compiled, and tried in turn.
pub const MAX_WILDCARD_LINES: usize = 10_000;

/// A line that makes its rule file unusable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct LineError {
    /// Counted from 1.
    pub line: usize,
    /// What is wrong, and the remedy.
    pub problem: &'static str,
}

/// The numbered lines of a rule file, trimmed, less comments and blank lines.
pub(super) fn lines(text: &str) -> impl Iterator<Item = Result<(usize, &str), LineError>> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim);
    let rules = (1..).zip(lines).filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
    rules.map(|(line, text)| {
        let problem = if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            "this is not UTF-8 or UTF-16 text; save the file as UTF-8"
        } else if text.len() > MAX_LINE_BYTES {
            "the line is longer than 4096 bytes; split it"
        } else {
            return Ok((line, text));
        };
        Err(LineError { line, problem })
    })
}

/// Patterns for minion ids.
#[derive(Debug, Default)]
pub struct Patterns {
    /// Lines whose only special character is the dot. Inventory tools write thousands.
    host_names: HashSet<String>,
    /// For each length of host name, in characters, the places where dots stand.
    dot_places: HashMap<usize, HashSet<Vec<usize>>>,
    wildcards: Vec<(Glob, Option<Regex>)>,
}

impl Patterns {
    /// Reads a decoded file.
    pub fn parse(text: &str) -> Result<Self, LineError> {
        let mut patterns = Self::default();
        for entry in lines(text) {
            let (line, pattern) = entry?;
            patterns.add(pattern).map_err(|problem| LineError { line, problem })?;
        }
        Ok(patterns)
    }

    fn add(&mut self, pattern: &str) -> Result<(), &'static str> {
        if !pattern.contains(['*', '?', '[', '\\', '(', ')', '{', '+', '|', '^', '$']) {
            let dots = pattern.chars().enumerate().filter(|&(_, c)| c == '.').map(|(at, _)| at);
            self.dot_places.entry(pattern.chars().count()).or_default().insert(dots.collect());
            self.host_names.insert(pattern.into());
            return Ok(());
        }
        if self.wildcards.len() == MAX_WILDCARD_LINES {
            return Err("more than 10,000 lines hold wildcards; merge some");
        }
        let regex = match python_regex::compile(pattern) {
            Ok(regex) => Some(regex),
            Err(Unusable::Invalid) => None,
            Err(Unusable::Unsupported) => {
                return Err("this regular expression is too large, or uses flags, named groups, \
                    lookbehind, back references or an escape that saltgate lacks; simplify it");
            }
        };
        self.wildcards.push((Glob::new(pattern), regex));
        Ok(())
    }

    /// Whether any line matches, or `None` if an expression ran out of steps before one did.
    pub fn matches(&self, id: &str) -> Option<bool> {
        if self.names_host(id) {
            return Some(true);
        }
        let mut answer = Some(false);
        for (glob, regex) in &self.wildcards {
            match regex.as_ref().map(|regex| regex.is_match(id)) {
                _ if glob.matches(id) => return Some(true),
                Some(Ok(true)) => return Some(true),
                Some(Err(_)) => answer = None,
                Some(Ok(false)) | None => {}
            }
        }
        answer
    }

    /// A dot in a host name matches any character but a newline.
    fn names_host(&self, id: &str) -> bool {
        let chars: Vec<char> = id.chars().collect();
        self.dot_places.get(&chars.len()).into_iter().flatten().any(|places| {
            let dotted = chars
                .iter()
                .enumerate()
                .map(|(at, &c)| if c != '\n' && places.contains(&at) { '.' } else { c });
            self.host_names.contains(&dotted.collect::<String>())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_a_glob_or_an_expression() {
        let text = "# fleet\r\n\r\n  web1.example.com \r\n*.lab\r\ndb\\d+\r\n#old*\r\n";
        let patterns = Patterns::parse(text).unwrap();
        for id in ["web1.example.com", "web1-example.com", "a.lab", "db42"] {
            assert_eq!(patterns.matches(id), Some(true), "{id}");
        }
        for id in ["WEB1.example.com", "web1\nexample.com", "web1.example.co", "xlab", "db", "#old"]
        {
            assert_eq!(patterns.matches(id), Some(false), "{id}");
        }
    }

    #[test]
    fn a_line_without_a_sure_meaning_is_named() {
        for text in ["a\n\n(?i)b", "a\n# caf\u{fffd}\ncaf\u{fffd}", "a\nb\nc\0"] {
            assert_eq!(Patterns::parse(text).unwrap_err().line, 3, "{text:?}");
        }
    }
}
