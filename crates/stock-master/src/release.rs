//! A release of Salt, and what sets its master apart from others.

use std::fmt;

/// The newest release of each series that saltgate has been checked against.
const NEWEST: [Release; 3] = [Release(3006, 30), Release(3007, 17), Release(3008, 7)];

/// The two numbers of a release, as in 3008.7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32, u32);

impl Release {
    /// Reads `3008.7`, `3009.0rc1` or `3008.7+12.gabc`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('.').map(|part| {
            part.split(|letter: char| !letter.is_ascii_digit()).next()?.parse::<u32>().ok()
        });
        Some(Self(numbers.next()??, numbers.next().flatten().unwrap_or(0)))
    }

    /// Whether it has something that came to the 3006, 3007 and 3008 series with these releases.
    fn has(self, since: [Option<u32>; 3]) -> bool {
        match self.0 {
            ..3006 => false,
            3009.. => true,
            series => since[series as usize - 3006].is_some_and(|first| self.1 >= first),
        }
    }

    /// Its events and its key files have other names.
    pub fn is_3008(self) -> bool {
        self.0 >= 3008
    }

    /// Protocol 3, which saltgate needs in order to answer for a master.
    pub fn has_session_keys(self) -> bool {
        self.has([Some(12), Some(4), Some(0)])
    }

    /// A master without the setting takes every version of the protocol.
    pub fn has_minimum_auth_version(self) -> bool {
        self.has([Some(17), Some(9), Some(0)])
    }

    /// Whether its bus wants a length ahead of each event.
    pub fn wants_event_lengths(self) -> bool {
        self.has([Some(26), Some(15), Some(2)])
    }

    /// Whether a worker compares a session file's time with that of the key in its memory.
    pub fn notices_session_files(self) -> bool {
        self.has([None, Some(15), Some(3)])
    }

    pub fn has_clusters(self) -> bool {
        self.0 >= 3007
    }

    /// Whether it resolves the path of every key file for each job.
    pub fn lists_keys_slowly(self) -> bool {
        self.is_3008() && !self.has([None, None, Some(7)])
    }

    /// Whether the master's settings choose the algorithms, instead of each minion.
    pub fn fixes_algorithms(self) -> bool {
        self.has([None, None, Some(7)])
    }

    /// The newest that saltgate knows, if this one is newer. A small release can change sign-in
    /// too, as 3008.7 did.
    pub fn newer_than(self) -> Option<Self> {
        NEWEST.into_iter().rfind(|known| known.0 <= self.0).filter(|&known| self > known)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_detail_begins_with_the_right_releases() {
        let check = |has: fn(Release) -> bool, with: &str, without: &str| {
            for (names, expected) in [(with, true), (without, false)] {
                for name in names.split(' ') {
                    assert_eq!(has(Release::parse(name).unwrap()), expected, "{name}");
                }
            }
        };
        check(Release::has_session_keys, "3006.12 3007.4 3008.0rc1", "3005.20 3006.11 3007.3");
        check(Release::has_minimum_auth_version, "3006.17 3007.9 3008", "3006.16 3007.8");
        check(Release::wants_event_lengths, "3006.26 3007.15 3008.2", "3006.25 3007.14 3008.1");
        check(Release::notices_session_files, "3007.15 3008.3+1.gabc", "3006.30 3007.14 3008.2");
        check(Release::fixes_algorithms, "3008.7 3009.0rc1", "3006.30 3007.17 3008.6");
        let is_new = |release: Release| release.newer_than().is_some();
        check(is_new, "3006.31 3007.18 3008.8 3009.0", "3005.40 3006.30 3007.17 3008.7");
        assert_eq!(["unknown", ""].map(Release::parse), [None; 2]);
    }
}
