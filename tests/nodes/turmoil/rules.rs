//! The promises of several nodes, as rules about a record.
//!
//! Each request took effect at some unknown moment, so a rule is broken only if no choice of those
//! moments explains the answers. A slow machine widens the choice, and so never breaks one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::record::{Ask, Entry, KeyNumber, Told};

/// How old the knowledge may be that a node answers from.
pub const BOUND: Duration = Duration::from_secs(1);

/// The first breach of each rule, with the story of its id.
pub fn breaches(record: &[Entry]) -> Vec<String> {
    let mut stories = BTreeMap::<_, Vec<_>>::new();
    record.iter().for_each(|entry| stories.entry(&entry.id).or_default().push(entry));
    let publish_keys = stories.remove(&String::new()).unwrap_or_default();
    let mut found = BTreeMap::new();
    for entries in stories.into_values() {
        let story = Story { entries, publish_keys: &publish_keys };
        for entry in &story.entries {
            if let Some(rule) = story.broken_by(entry) {
                found.entry(rule).or_insert_with(|| format!("{rule}:\n{entry}\n{}", story.told()));
            }
        }
    }
    found.into_values().chain(token_spent_twice(record)).collect()
}

impl Entry {
    /// The key that this shows to have been accepted.
    fn accepted(&self) -> Option<KeyNumber> {
        match (&self.ask, &self.told) {
            (_, Told::In { key, .. }) | (Ask::Add(key) | Ask::Accept(key), Told::Done) => {
                Some(*key)
            }
            _ => None,
        }
    }

    fn shuts_out(&self, accepted: KeyNumber) -> bool {
        match self.ask {
            Ask::SignIn(key) | Ask::SignInByRule(key) | Ask::SignInByToken(key, _) => {
                self.told == Told::Out && key == accepted
            }
            _ => self.told == Told::Out,
        }
    }

    fn may_accept(&self, accepted: KeyNumber) -> bool {
        match self.ask {
            Ask::Add(key)
            | Ask::Accept(key)
            | Ask::SignInByRule(key)
            | Ask::SignInByToken(key, _) => {
                key == accepted && ![Told::Declined, Told::Out].contains(&self.told)
            }
            _ => false,
        }
    }

    fn may_revoke(&self) -> bool {
        [Ask::Delete, Ask::Reject].contains(&self.ask) && self.told != Told::Declined
    }

    /// The earliest moment that its answer may speak of.
    fn known_from(&self) -> Duration {
        self.start.saturating_sub(BOUND)
    }

    /// The latest moment at which it may take effect. A commit can outlive its caller's patience.
    fn over_by(&self) -> Duration {
        if self.told == Told::Nothing { Duration::MAX } else { self.end }
    }
}

/// All that happened to one id.
struct Story<'a> {
    entries: Vec<&'a Entry>,
    publish_keys: &'a [&'a Entry],
}

impl Story<'_> {
    fn broken_by(&self, entry: &Entry) -> Option<&'static str> {
        if self.entries.iter().any(|earlier| self.is_lost(earlier, entry)) {
            return Some("an accept holds on every node within 1 s, and is never lost");
        }
        if self.entries.iter().any(|other| self.are_rivals(other, entry)) {
            return Some("of rival keys at most one is accepted");
        }
        let Told::In { key, publish, .. } = &entry.told else { return None };
        let is_cause = |it: &&&Entry| it.may_accept(*key) && it.start < entry.end;
        let mut causes = Vec::from_iter(self.entries.iter().filter(is_cause));
        if causes.is_empty() {
            return Some("only an accepted key gets in");
        }
        causes.retain(|cause| self.revocations_of(cause).all(|it| it.end >= entry.known_from()));
        if causes.is_empty() {
            return Some("a revocation holds on every node within 1 s");
        }
        let publish = publish.as_ref()?;
        let is_barred = |cause: &&&Entry| {
            self.revocations_of(cause).any(|revocation| self.is_after(publish, revocation))
        };
        let rule = "a revoked minion never has a publish key from after its revocation";
        causes.iter().all(is_barred).then_some(rule)
    }

    fn is_lost(&self, earlier: &Entry, later: &Entry) -> bool {
        earlier.accepted().is_some_and(|key| later.shuts_out(key))
            && earlier.end < later.known_from()
            && self.possible_revocations(earlier, later).next().is_none()
    }

    fn are_rivals(&self, one: &Entry, other: &Entry) -> bool {
        one.accepted().zip(other.accepted()).is_some_and(|(one, other)| one != other)
            && self.possible_revocations(one, other).next().is_none()
    }

    /// Those that may have come between the two, in either order.
    fn possible_revocations(&self, one: &Entry, other: &Entry) -> impl Iterator<Item = &&Entry> {
        let (from, to) = (one.known_from().min(other.known_from()), one.end.max(other.end));
        self.entries
            .iter()
            .filter(move |it| it.may_revoke() && it.start < to && it.over_by() > from)
    }

    /// Those by whose end the accept was surely undone.
    fn revocations_of(&self, accept: &Entry) -> impl Iterator<Item = &&Entry> {
        let from = accept.over_by();
        let is_sure = move |it: &&&Entry| it.told == Told::Done && it.start > from;
        self.entries.iter().filter(|it| it.may_revoke()).filter(is_sure)
    }

    /// Whether a master that asked after the revocation was given this key for its jobs.
    fn is_after(&self, publish: &str, revocation: &Entry) -> bool {
        let given = Told::Key(publish.into());
        self.publish_keys.iter().any(|it| it.told == given && it.start > revocation.end)
    }

    fn told(&self) -> String {
        let mut entries = self.entries.clone();
        entries.sort_by_key(|entry| entry.start);
        entries.iter().map(|entry| format!("\n{entry}")).collect()
    }
}

/// Ids that offer a token get in by no other means.
fn token_spent_twice(record: &[Entry]) -> Option<String> {
    let accepted =
        BTreeSet::from_iter(record.iter().filter_map(|it| Some((&it.id, it.accepted()?))));
    let mut admitted = BTreeMap::<_, BTreeSet<_>>::new();
    for entry in record {
        if let Ask::SignInByToken(key, token) = &entry.ask {
            admitted.entry(token).or_default().extend(accepted.get(&(&entry.id, *key)));
        }
    }
    let twice: BTreeSet<&(&String, KeyNumber)> = admitted.into_values().find(|it| it.len() > 1)?;
    Some(format!("a single-use token is spent once, but one admitted {twice:?}"))
}
