//! The content of an autosign or autoreject file.
//!
//! As in Salt, each line is both a glob and a regular expression, and either may match. Salt's
//! reading takes more ids than a line seems to name, so it is used only to keep minions out.

use std::collections::{HashMap, HashSet};

use super::expression::{Node, Steps};
use super::glob::Glob;
use super::lines::{LineError, LineSet, lines};
use super::python_regex::{self, Unusable};

/// The most lines that are more than a host name. Each is compiled, and tried in turn.
pub const MAX_WILDCARD_LINES: usize = 10_000;
/// The most text in those lines. Compiling takes time in proportion, so this bounds the time.
const MAX_WILDCARD_BYTES: usize = 2 << 20;
/// The most memory for all that is compiled from one file.
const MAX_COMPILED_BYTES: usize = 64 << 20;
/// The most work for one id and one file. A step is about one comparison of a character.
const MAX_STEPS: usize = 2_000_000;

const FOREIGN: &str = "this regular expression is nested too deeply, or uses flags, named groups, \
    lookbehind, back references or an escape that saltgate lacks; simplify it";

const OF_GLOBS: [char; 3] = ['*', '?', '['];
const OF_EXPRESSIONS: [char; 8] = ['\\', '(', ')', '{', '+', '|', '^', '$'];

/// Patterns for minion ids.
#[derive(Debug, Default)]
pub struct Patterns {
    /// Lines whose only special character is the dot. Inventory tools write thousands.
    host_names: LineSet,
    /// For each length of host name, in characters, the places where dots stand.
    dot_places: HashMap<usize, HashSet<Vec<usize>>>,
    wildcards: Vec<Wildcard>,
    wildcard_bytes: usize,
    /// The first line whose regular expression only Python can apply. It counts as a glob alone.
    pub foreign_line: Option<usize>,
    /// The first such line of the form `a|b`, which Salt matches against the start of an id.
    pub loose_line: Option<usize>,
}

#[derive(Debug)]
struct Wildcard {
    glob: Node,
    /// The line as a regular expression, if Python takes it.
    in_salt: Option<Node>,
    /// What stands in for that in an accept file, if the two differ.
    narrowed: Option<Node>,
}

impl Patterns {
    /// Reads a decoded file, in time proportional to its length.
    pub fn parse(text: &str) -> Result<Self, LineError> {
        Self::read(text, false)
    }

    /// The same for a file of a stock master's, which can apply the lines that saltgate cannot.
    pub fn parse_masters(text: &str) -> Result<Self, LineError> {
        Self::read(text, true)
    }

    fn read(text: &str, takes_foreign: bool) -> Result<Self, LineError> {
        let (mut patterns, mut host_names, mut bytes) = (Self::default(), Vec::new(), 0);
        for entry in lines(text) {
            let (line, pattern) = entry?;
            if pattern.contains(OF_GLOBS) || pattern.contains(OF_EXPRESSIONS) {
                bytes +=
                    patterns.add(line, pattern).map_err(|problem| LineError { line, problem })?;
                if patterns.foreign_line.is_some() && !takes_foreign {
                    return Err(LineError { line, problem: FOREIGN });
                }
            } else {
                host_names.push(pattern);
                bytes += patterns.note_dots(pattern);
            }
            if bytes > MAX_COMPILED_BYTES {
                let problem = "the patterns up to here take more than 64 MiB of memory; use fewer \
                    or shorter ones";
                return Err(LineError { line, problem });
            }
        }
        Ok(Self { host_names: LineSet::new(host_names), ..patterns })
    }

    /// Gives the memory that this took.
    fn note_dots(&mut self, name: &str) -> usize {
        let dots = name.chars().enumerate().filter(|&(_, c)| c == '.').map(|(at, _)| at);
        let dots = Vec::from_iter(dots);
        let bytes = 128 + dots.capacity() * size_of::<usize>();
        let is_new = self.dot_places.entry(name.chars().count()).or_default().insert(dots);
        if is_new { bytes } else { 0 }
    }

    /// Gives the memory that this took.
    fn add(&mut self, line: usize, pattern: &str) -> Result<usize, &'static str> {
        if self.wildcards.len() == MAX_WILDCARD_LINES {
            return Err("more than 10,000 lines hold wildcards; merge some");
        }
        self.wildcard_bytes += pattern.len();
        if self.wildcard_bytes > MAX_WILDCARD_BYTES {
            return Err(
                "the lines with wildcards come to more than 2 MiB; use fewer or shorter ones",
            );
        }
        // Whoever writes `web[12].example.com` means the dots as dots.
        let is_glob =
            !pattern.contains(OF_EXPRESSIONS) && !pattern.contains(".*") && !pattern.contains(".?");
        let in_salt = python_regex::as_in_salt(pattern);
        if in_salt == Err(Unusable::Unsupported) {
            self.foreign_line.get_or_insert(line);
            if python_regex::has_open_branch(pattern) {
                self.loose_line.get_or_insert(line);
            }
        }
        let (in_salt, narrowed) = (in_salt.ok(), python_regex::for_whole_id(pattern, is_glob).ok());
        let narrowed = narrowed.filter(|narrowed| Some(narrowed) != in_salt.as_ref());
        let glob = Glob::new(pattern).expression();
        let bytes = in_salt.iter().chain(&narrowed).chain([&glob]).map(Node::bytes).sum();
        self.wildcards.push(Wildcard { glob, in_salt, narrowed });
        Ok(bytes)
    }

    /// Whether a line accepts `id`: a host name only itself, and an expression only a whole id.
    pub fn admits(&self, id: &str) -> bool {
        let steps = &mut Steps(MAX_STEPS);
        let nodes = self.wildcards.iter().flat_map(|line| {
            [&line.glob].into_iter().chain(line.narrowed.as_ref().or(line.in_salt.as_ref()))
        });
        self.host_names.contains(id) || any_matches(nodes, id, steps) == Some(true)
    }

    /// Whether a line matches as Salt reads it, or `None` if the steps ran out before one did.
    pub fn matches(&self, id: &str) -> Option<bool> {
        let steps = &mut Steps(MAX_STEPS);
        let nodes =
            self.wildcards.iter().flat_map(|line| [&line.glob].into_iter().chain(&line.in_salt));
        Some(self.names_host(id, steps)? || any_matches(nodes, id, steps)?)
    }

    /// To Salt, a dot in a host name matches any character but a newline.
    fn names_host(&self, id: &str, steps: &mut Steps) -> Option<bool> {
        let length = id.chars().count();
        for places in self.dot_places.get(&length).into_iter().flatten() {
            steps.take(length)?;
            let is_dot = |at, c| c != '\n' && places.binary_search(&at).is_ok();
            let dotted = id.chars().enumerate().map(|(at, c)| if is_dot(at, c) { '.' } else { c });
            if self.host_names.contains(&dotted.collect::<String>()) {
                return Some(true);
            }
        }
        Some(false)
    }
}

fn any_matches<'a>(
    nodes: impl Iterator<Item = &'a Node>,
    id: &str,
    steps: &mut Steps,
) -> Option<bool> {
    let mut answers = nodes.map(|node| node.matches(id, steps));
    answers.find(|answer| *answer != Some(false)).unwrap_or(Some(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_a_glob_or_an_expression() {
        let text = "# fleet\r\n\r\n  web1.example.com \r\n*.lab\r\ndb\\d+\r\n#old*\r\n";
        let patterns = Patterns::parse(text).unwrap();
        for id in ["web1.example.com", "a.lab", "db42"] {
            assert_eq!((patterns.matches(id), patterns.admits(id)), (Some(true), true), "{id}");
        }
        for id in ["WEB1.example.com", "web1\nexample.com", "web1.example.co", "xlab", "db", "#old"]
        {
            assert_eq!((patterns.matches(id), patterns.admits(id)), (Some(false), false), "{id}");
        }
    }

    #[test]
    fn what_only_salts_reading_takes_is_rejected_and_not_admitted() {
        for (line, meant, stray) in [
            ("web1.example.com", "web1.example.com", "web1-example.com"),
            ("web*.example.com", "web1.example.com", "web-example.com"),
            ("web[0-9][0-9]?.lab", "web1.lab", "web1-lab"),
            ("a|b", "a", "ax"),
            (r"web\d|db.*|x", "db-1", "web1-evil"),
        ] {
            let patterns = Patterns::parse(line).unwrap();
            assert!(patterns.admits(meant) && !patterns.admits(stray), "{line}");
            assert_eq!(patterns.matches(stray), Some(true), "{line}");
        }
    }

    #[test]
    fn a_line_without_a_sure_meaning_is_named() {
        for text in ["a\n\n(?i)b", "a\n# caf\u{fffd}\ncaf\u{fffd}", "a\nb\nc\0"] {
            assert_eq!(Patterns::parse(text).unwrap_err().line, 3, "{text:?}");
        }
    }

    #[test]
    fn a_masters_foreign_line_spoils_no_other() {
        for (line, is_loose) in [
            (r"(?i:a|b)\|[]|(]", false),
            (r"(?i:a)[^])]|b", true),
            (r"(a)\1|b", true),
            (r"(?#(()a|b", true),
        ] {
            let patterns = Patterns::parse_masters(&format!("web*\n{line}\ndb1")).unwrap();
            assert!(patterns.admits("web1") && patterns.admits("db1") && !patterns.admits("a"));
            assert_eq!(
                (patterns.foreign_line, patterns.loose_line.is_some()),
                (Some(2), is_loose),
                "{line}"
            );
        }
    }

    #[test]
    fn ten_thousand_ordinary_lines_fit_and_take_few_steps() {
        for (line, id) in [
            (r"webN-\w{20}", "web9999-abcdefghijklmnopqrst"),
            ("*.siteN.example.com", "a.site9999.example.com"),
            ("web-*-N.dc?.eu-west.example.com", "web-a-9999.dc1.eu-west.example.com"),
            (r"^(web|db)\d+\.[a-z]+\.rackN\.example\.com$", "db1.eu.rack9999.example.com"),
        ] {
            let lines = (0..MAX_WILDCARD_LINES).map(|n| line.replace('N', &n.to_string()) + "\n");
            let patterns = Patterns::parse(&lines.collect::<String>()).unwrap();
            assert!(patterns.admits(id), "{line}");
            let nodes =
                patterns.wildcards.iter().flat_map(|it| it.in_salt.iter().chain([&it.glob]));
            assert_eq!(any_matches(nodes, id, &mut Steps(1000)), Some(true), "{line}");
        }
    }

    #[test]
    fn memory_and_steps_are_bounded() {
        let error = Patterns::parse(&("?".repeat(4000) + "\n").repeat(1000)).unwrap_err();
        assert!(error.problem.contains("64 MiB"), "{error}");
        let error = Patterns::parse(&("a".repeat(4095) + "*\n").repeat(1000)).unwrap_err();
        assert!(error.line == 513 && error.problem.contains("2 MiB"), "{error}");
        let slow = Patterns::parse(r"(((?=.*\w).)*(?=(.(?=.*))*).)*").unwrap();
        assert_eq!((slow.matches(&"a".repeat(255)), slow.admits(&"a".repeat(255))), (None, false));
    }
}
