//! What all rule files share: one rule on each line, with comments and blank lines between.

use std::ops::Range;

use sha2::{Digest, Sha256};

pub const MAX_LINE_BYTES: usize = 4096;
pub const MAX_RULES: usize = 1_000_000;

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
    rules.enumerate().map(|(before, (line, text))| {
        let problem = if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            "this is not UTF-8 or UTF-16 text; save the file as UTF-8"
        } else if text.len() > MAX_LINE_BYTES {
            "the line is longer than 4096 bytes; split it"
        } else if before == MAX_RULES {
            "the file has more than 1,000,000 rules; remove some"
        } else {
            return Ok((line, text));
        };
        Err(LineError { line, problem })
    })
}

/// A SHA-256 of a file's rules. Their order, repeats, comments and line ends do not change it.
///
/// Nodes of different releases compare it, so it can never change.
pub fn digest(text: &str) -> [u8; 32] {
    let rules = sorted(lines(text).flatten().map(|(_, rule)| rule).collect());
    let add = |hash: Sha256, rule| hash.chain_update(rule).chain_update("\n");
    rules.into_iter().fold(Sha256::new(), add).finalize().into()
}

fn sorted(mut texts: Vec<&str>) -> Vec<&str> {
    texts.sort_unstable();
    texts.dedup();
    texts
}

/// A set of lines, in little more memory than their file.
#[derive(Debug, Default)]
pub(super) struct LineSet {
    text: String,
    /// In the order of their texts.
    spans: Vec<Range<usize>>,
}

impl LineSet {
    pub(super) fn new(lines: Vec<&str>) -> Self {
        let (lines, mut end) = (sorted(lines), 0);
        let spans = lines.iter().map(|line| {
            end += line.len();
            end - line.len()..end
        });
        Self { spans: spans.collect(), text: lines.concat() }
    }

    pub(super) fn contains(&self, line: &str) -> bool {
        self.spans.binary_search_by(|span| self.text[span.clone()].cmp(line)).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_of_the_rules_alone() {
        assert_eq!(digest("# fleet\r\n\r\n  web* \r\ndb1\r\nweb*"), *Sha256::digest("db1\nweb*\n"));
        assert_ne!(digest("db1\nweb*"), digest("db1web*"));
    }

    #[test]
    fn one_rule_too_many_is_named() {
        let text = "a\n".repeat(MAX_RULES + 1);
        assert_eq!(lines(&text).find_map(Result::err).unwrap().line, MAX_RULES + 1);
    }
}
