//! What became of a sign-in. Logs, metrics and events share this closed set.

/// The one result recorded for each sign-in request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, strum::IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// The minion got the publish key and its session key.
    Accepted,
    /// The key is accepted, but the token was not made for this master key.
    BadToken,
    /// The key waits for an operator.
    Pending,
    /// The id's key is rejected.
    Rejected,
    /// The id belongs to another key.
    Denied,
    /// The cap on accepted keys is reached.
    Full,
    /// The id or the key cannot be used.
    Refused,
    /// The protocol version is below the minimum.
    TooOld,
    /// The request is not a well-formed sign-in.
    Malformed,
    /// The store could not give or take the key; the minion was told to try again.
    Retry,
    /// The request was dropped before any RSA work.
    Shed(ShedCause),
    /// Building the reply failed.
    Failed,
    /// The stock master answered it.
    Passed,
}

/// Why a request was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ShedCause {
    /// No room in the queue.
    QueueFull,
    /// The reply would have come after the minion's timeout.
    Expired,
    /// The minion hung up or resent.
    Abandoned,
    /// A rate limit was reached.
    RateLimited,
}

impl Outcome {
    /// Every outcome, each at its [`Outcome::index`].
    pub const ALL: [Self; 16] = [
        Self::Accepted,
        Self::BadToken,
        Self::Pending,
        Self::Rejected,
        Self::Denied,
        Self::Full,
        Self::Refused,
        Self::TooOld,
        Self::Malformed,
        Self::Retry,
        Self::Failed,
        Self::Passed,
        Self::Shed(ShedCause::QueueFull),
        Self::Shed(ShedCause::Expired),
        Self::Shed(ShedCause::Abandoned),
        Self::Shed(ShedCause::RateLimited),
    ];

    /// The outcome's place in [`Outcome::ALL`].
    pub fn index(self) -> usize {
        match self {
            Self::Accepted => 0,
            Self::BadToken => 1,
            Self::Pending => 2,
            Self::Rejected => 3,
            Self::Denied => 4,
            Self::Full => 5,
            Self::Refused => 6,
            Self::TooOld => 7,
            Self::Malformed => 8,
            Self::Retry => 9,
            Self::Failed => 10,
            Self::Passed => 11,
            Self::Shed(cause) => 12 + cause as usize,
        }
    }

    /// The name used in logs, metrics and events.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl ShedCause {
    /// The name used in logs, metrics and events.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_outcome_sits_at_its_index() {
        for (index, outcome) in Outcome::ALL.into_iter().enumerate() {
            assert_eq!(outcome.index(), index);
        }
    }
}
