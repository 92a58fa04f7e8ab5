//! What becomes of a request that a connection has handed over.

use std::pin::Pin;

/// A request under way. It gives the reply, or `None` if it was shed. Dropping it cancels it.
pub type Answering<'a> = Pin<Box<dyn Future<Output = Option<Vec<u8>>> + Send + 'a>>;

pub enum Received<'a> {
    /// The reply needed no work.
    Reply(Vec<u8>),
    /// It is a sign-in, whose reply takes time.
    SignIn(Answering<'a>),
    /// It is on its way to a master.
    Relayed(Answering<'a>),
    /// It is on its way to a master, but the queue has no room for it. So it counts against its
    /// connection, which takes no other request until this one has ended.
    Overflow {
        answering: Answering<'a>,
        /// Whether it stays in the queue when its minion hangs up, as a job return does.
        outlives_minion: bool,
    },
    /// What it is, only files or the database can tell. The connection takes nothing else meanwhile.
    Undecided(Pin<Box<dyn Future<Output = Received<'a>> + Send + 'a>>),
    /// It is not a sign-in, and gets no reply.
    Other,
}

impl Received<'_> {
    /// A request that is taken, and gets no reply.
    pub fn silence() -> Self {
        Self::Relayed(Box::pin(async { None }))
    }

    /// The same, but never `Undecided`.
    pub async fn decided(mut self) -> Self {
        while let Self::Undecided(deciding) = self {
            self = deciding.await;
        }
        self
    }

    /// The reply, for a caller that has no connection to manage.
    pub async fn reply(self) -> Option<Vec<u8>> {
        match self.decided().await {
            Self::Reply(reply) => Some(reply),
            Self::SignIn(answering)
            | Self::Relayed(answering)
            | Self::Overflow { answering, .. } => answering.await,
            Self::Undecided(_) | Self::Other => None,
        }
    }
}
