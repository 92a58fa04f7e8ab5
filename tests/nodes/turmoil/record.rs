//! What was asked of which node, when, and what it said.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// The number of one of the tests' shared minion keys.
pub type KeyNumber = usize;

#[derive(Clone, Debug, PartialEq)]
pub enum Ask {
    /// Under this id a rule accepts any new key.
    SignInByRule(KeyNumber),
    /// With the single-use token of this name.
    SignInByToken(KeyNumber, String),
    SignIn(KeyNumber),
    /// For the session key, as a master asks before it opens a request.
    Session,
    Add(KeyNumber),
    Accept(KeyNumber),
    Reject,
    Delete,
    Rotate,
    PublishKey,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Told {
    /// The id is accepted with this key. Only a sign-in gives the publish key too.
    In {
        key: KeyNumber,
        session: String,
        publish: Option<String>,
    },
    /// It is not accepted, or not with the key that it offered.
    Out,
    Done,
    Key(String),
    /// Nothing was changed.
    Declined,
    /// Another change came between. Some of the id's keys may have gone.
    Overtaken,
    /// No answer, a failure or "pending". A change may have been made, or may be yet.
    Nothing,
}

#[derive(Clone)]
pub struct Entry {
    pub node: usize,
    /// Empty for the publish key.
    pub id: String,
    pub ask: Ask,
    pub told: Told,
    /// Taken before the request was sent.
    pub start: Duration,
    /// Taken after the answer was read.
    pub end: Duration,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, id, ask, told, start, end } = self;
        write!(f, "{start:>9.3?} to {end:>9.3?}, node {node}: {id} {ask:?}: {told:?}")
    }
}

/// How often each kind of request got each kind of answer.
pub fn summary(record: &[Entry]) -> String {
    let kind = |it: &dyn fmt::Debug| {
        String::from_iter(format!("{it:?}").chars().take_while(char::is_ascii_alphabetic))
    };
    let mut counts = BTreeMap::<_, BTreeMap<_, usize>>::new();
    for entry in record {
        *counts.entry(kind(&entry.ask)).or_default().entry(kind(&entry.told)).or_default() += 1;
    }
    format!("{counts:?}").replace('"', "")
}
