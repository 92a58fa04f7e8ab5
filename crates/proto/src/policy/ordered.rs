//! The `[[rule]]` tables of the settings file: the first that matches a minion decides.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::RuleAction;
use super::glob::Glob;
use crate::id::MinionId;
use crate::subnet::Subnet;

/// Each new or pending sign-in may try them all.
pub const MAX_ORDERED_RULES: usize = 1000;

/// One rule. A condition that is left out holds for everyone.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OrderedRule {
    action: RuleAction,
    #[serde(default, deserialize_with = "alternatives")]
    id: Vec<IdPattern>,
    #[serde(default, deserialize_with = "alternatives")]
    from: Vec<Subnet>,
}

impl OrderedRule {
    /// Whether one of `rules` rejects or holds, and no earlier one has accepted everybody.
    pub fn any_can_stop(rules: &[Self]) -> bool {
        let is_for_all = |it: &Self| {
            it.from.is_empty() && (it.id.is_empty() || it.id.iter().any(|id| id.1 == "*"))
        };
        let first = rules.iter().find(|rule| rule.action != RuleAction::Accept || is_for_all(rule));
        first.is_some_and(|rule| rule.action != RuleAction::Accept)
    }
}

/// A glob, and its text.
#[derive(Clone, Debug, PartialEq, Eq)]
struct IdPattern(Glob, String);

impl FromStr for IdPattern {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(Glob::new(text), text.into()))
    }
}

/// Nodes compare their rules in this form, so it must stay the same from one release to the next.
impl Display for OrderedRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids = BTreeSet::from_iter(self.id.iter().map(|pattern| &pattern.1));
        serde_json::json!([self.action.name(), ids, Subnet::merge(&self.from)]).fmt(f)
    }
}

/// The rule that decides a minion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ruling {
    /// Its place in the file, counted from 1.
    pub number: usize,
    pub action: RuleAction,
    /// Whether the same id might meet another rule, or none, from another address.
    pub by_address: bool,
}

impl Ruling {
    /// The first of `rules` that matches.
    pub fn first(rules: &[OrderedRule], id: &MinionId, address: IpAddr) -> Option<Self> {
        let names = |rule: &OrderedRule| {
            rule.id.is_empty() || rule.id.iter().any(|pattern| pattern.0.matches(id.as_str()))
        };
        let mut by_address = false;
        for (number, rule) in (1..).zip(rules).filter(|(_, rule)| names(rule)) {
            by_address |= !rule.from.is_empty();
            if Subnet::allow(&rule.from, address) {
                return Some(Self { number, action: rule.action, by_address });
            }
        }
        None
    }
}

/// One text or a list of them. An empty list could be meant as nobody or as anybody.
fn alternatives<'de, D, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: Display>,
{
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text in quotes, or a list of such texts")]
    enum Texts {
        One(String),
        Many(Vec<String>),
    }
    let texts = match Texts::deserialize(input)? {
        Texts::One(text) => vec![text],
        Texts::Many(texts) => texts,
    };
    if texts.is_empty() || texts.iter().any(String::is_empty) {
        return Err(Error::custom("this is empty; to match every minion, leave the line out"));
    }
    texts.iter().map(|text| text.parse().map_err(Error::custom)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_whose_conditions_all_hold_decides() {
        let rules = [
            "action = 'reject'\nid = 'old*'",
            "action = 'accept'\nid = ['web?', 'db?']\nfrom = ['10.0.0.0/8', 'fd00::/8']",
            "action = 'reject'\nid = 'db*'",
            "action = 'hold'\nfrom = '192.0.2.7'",
        ];
        let rules = rules.map(|text| toml::from_str::<OrderedRule>(text).unwrap());
        for (id, address, expected) in [
            ("old1", "10.0.0.1", Some((1, RuleAction::Reject, false))),
            ("web1", "10.0.0.1", Some((2, RuleAction::Accept, true))),
            ("web1", "::ffff:10.0.0.1", Some((2, RuleAction::Accept, true))),
            ("db1", "fd00::1", Some((2, RuleAction::Accept, true))),
            ("db1", "11.0.0.1", Some((3, RuleAction::Reject, true))),
            ("db10", "10.0.0.1", Some((3, RuleAction::Reject, false))),
            ("web1", "192.0.2.7", Some((4, RuleAction::Hold, true))),
            ("Web1", "10.0.0.1", None),
        ] {
            let minion = MinionId::offered(id.as_bytes()).unwrap();
            let found = Ruling::first(&rules, &minion, address.parse().unwrap());
            assert_eq!(found.map(|it| (it.number, it.action, it.by_address)), expected, "{id}");
        }
    }
}
