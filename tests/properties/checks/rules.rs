//! Globs and rule files against naive matchers.

use saltgate_proto::policy::glob::Glob;
use saltgate_proto::policy::grains::GrainValues;
use saltgate_proto::policy::patterns::Patterns;
use saltgate_proto::wire::value::Value;

/// The glob agrees with a matcher that tries every way. Says whether it matches.
pub fn check_glob(pattern: &str, name: &str) -> bool {
    let matches = Glob::new(pattern).matches(name);
    assert_eq!(matches, naive_glob(pattern, name), "{pattern:?} on {name:?}");
    matches
}

/// A file admits an id exactly if one of its lines does. Says whether it does.
pub fn check_file(file: &str, id: &str) -> bool {
    if id.len() > 255 {
        return false;
    }
    let lines = file.split(['\n', '\r']).map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    if let Ok(values) = GrainValues::parse(file) {
        let mut packed = Vec::new();
        rmpv::encode::write_value(&mut packed, &id.into()).unwrap();
        assert_eq!(values.admits(Value::parse(&packed).unwrap()), lines.contains(&id));
    }
    let patterns = match Patterns::parse(file) {
        Ok(patterns) => patterns,
        Err(error) => {
            assert!((1..=file.split(['\n', '\r']).count()).contains(&error.line));
            assert!(lines.iter().any(|line| Patterns::parse(line).is_err()));
            return false;
        }
    };
    let answers: Vec<_> = lines.iter().map(|line| check_line(line, id)).collect();
    // The lines of a file share their steps, so it may give up where no line alone does.
    let Some(matches) = patterns.matches(id) else { return false };
    assert_eq!(matches, answers.contains(&Some(true)), "{file:?} on {id:?}");
    assert!(matches || !patterns.admits(id), "{file:?} admits {id:?}, and Salt does not");
    matches
}

fn check_line(line: &str, id: &str) -> Option<bool> {
    let patterns = Patterns::parse(line).unwrap();
    let answer = patterns.matches(id)?;
    if naive_glob(line, id) {
        assert!(answer && patterns.admits(id), "{line:?} is a glob for {id:?}");
    } else if let Some(expected) = naive_expression(line, id, false) {
        assert_eq!(answer, expected, "{line:?} as an expression on {id:?}");
        let admits = naive_expression(line, id, true);
        assert_eq!(Some(patterns.admits(id)), admits, "{line:?} as an accept line on {id:?}");
    }
    Some(answer)
}

/// Which prefixes of a name the pattern so far can match, by their length.
struct Prefixes {
    name: Vec<char>,
    matched: Vec<bool>,
}

impl Prefixes {
    fn new(name: &str) -> Self {
        let name: Vec<_> = name.chars().collect();
        Self { matched: (0..=name.len()).map(|length| length == 0).collect(), name }
    }

    fn one(&mut self, takes: impl Fn(char) -> bool) {
        let longer = self.name.iter().zip(&self.matched).map(|(&c, &matched)| matched && takes(c));
        self.matched = [false].into_iter().chain(longer).collect();
    }

    fn any_number(&mut self, takes: impl Fn(char) -> bool) {
        for (at, &c) in self.name.iter().enumerate() {
            self.matched[at + 1] |= self.matched[at] && takes(c);
        }
    }

    fn whole(&self) -> bool {
        self.matched[self.name.len()]
    }
}

fn naive_glob(pattern: &str, name: &str) -> bool {
    let pattern: Vec<char> = pattern.chars().collect();
    let (mut prefixes, mut at) = (Prefixes::new(name), 0);
    while at < pattern.len() && prefixes.matched.contains(&true) {
        let negated = pattern.get(at + 1) == Some(&'!');
        let first = at + 1 + usize::from(negated);
        match (pattern[at], (first + 1..pattern.len()).find(|&end| pattern[end] == ']')) {
            ('*', _) => prefixes.any_number(|_| true),
            ('?', _) => prefixes.one(|_| true),
            ('[', Some(end)) => {
                prefixes.one(|c| in_set(&pattern[first..end], c) != negated);
                at = end;
            }
            (literal, _) => prefixes.one(|c| c == literal),
        }
        at += 1;
    }
    prefixes.whole()
}

fn in_set(members: &[char], c: char) -> bool {
    match members {
        [] => false,
        [low, '-', high, rest @ ..] => (*low <= c && c <= *high) || in_set(rest, c),
        [member, rest @ ..] => *member == c || in_set(rest, c),
    }
}

/// Python's answer for expressions of letters, dots, stars and bars, or `None` for any other.
fn naive_expression(line: &str, id: &str, accepting: bool) -> Option<bool> {
    if line.contains(['?', '[', '\\', '(', ')', '{', '+', '^', '$']) {
        return None;
    }
    let plain_dots = accepting && !line.contains('|') && !line.contains(".*");
    let branches: Vec<_> = line.split('|').collect();
    if branches.iter().any(|branch| branch.starts_with('*') || branch.contains("**")) {
        return Some(false);
    }
    Some(branches.iter().enumerate().any(|(index, branch)| {
        let (mut prefixes, mut atoms) = (Prefixes::new(id), branch.chars().peekable());
        while let Some(atom) = atoms.next() {
            let takes = |c| c == atom || (atom == '.' && !plain_dots && c != '\n');
            match atoms.next_if_eq(&'*') {
                Some(_) => prefixes.any_number(takes),
                None => prefixes.one(takes),
            }
        }
        // Salt's end anchor binds to the last branch alone.
        prefixes.whole()
            || (!accepting && index + 1 < branches.len() && prefixes.matched.contains(&true))
    }))
}
