//! The content of a file in `autosign_grains_dir`: the values that admit a minion.

use super::lines::{LineError, LineSet, lines};
use crate::wire::value::Value;

/// The admitted values of one grain.
#[derive(Default)]
pub struct GrainValues(LineSet);

impl GrainValues {
    /// Reads a decoded file.
    pub fn parse(text: &str) -> Result<Self, LineError> {
        let values = lines(text).map(|entry| entry.map(|(_, value)| value));
        values.collect::<Result<_, _>>().map(LineSet::new).map(Self)
    }

    /// Whether [`GrainValues::admits`] knows how Python prints this value.
    pub fn can_spell(value: Value<'_>) -> bool {
        value.bytes().is_some()
            || value.boolean().is_some()
            || value.integer().is_some()
            || value.is_nil()
    }

    /// Whether a line spells this value as Python prints it. Lists and maps match nothing.
    pub fn admits(&self, value: Value<'_>) -> bool {
        let listed = |text: &str| self.0.contains(text);
        if let Some(bytes) = value.bytes() {
            return str::from_utf8(bytes).is_ok_and(listed);
        }
        match (value.boolean(), value.integer()) {
            (Some(true), _) => listed("True") || listed("true"),
            (Some(false), _) => listed("False") || listed("false"),
            (_, Some(number)) => listed(&number.to_string()),
            _ => value.is_nil() && listed("None"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_match_exactly_and_blank_lines_match_nothing() {
        let values = GrainValues::parse("# ids\r\n  abc \r\n\r\n42\r\ntrue\r\n").unwrap();
        let admits = |packed: &[u8]| values.admits(Value::parse(packed).unwrap());
        for packed in [&b"\xa3abc"[..], b"\x2a", b"\xa242", b"\xc3"] {
            assert!(admits(packed), "{packed:?}");
        }
        for packed in [&b"\xa3ABC"[..], b"\xa0", b"\xc0", b"\xc2", b"\x91\xa3abc", b"\xa5# ids"] {
            assert!(!admits(packed), "{packed:?}");
        }
    }
}
