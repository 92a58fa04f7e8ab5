//! Ways to admit a minion without an operator and without blind trust.

mod folder;
#[cfg(feature = "server")]
mod hook;
#[cfg(feature = "postgres")]
pub mod postgres;
mod record;
mod settings;
mod token;
mod tokens;

pub use folder::{RECORD as TOKEN_RECORD, TOKENS};
#[cfg(feature = "server")]
pub use hook::{Hook, Question};
pub use settings::HookSettings;
pub use token::{Claim, MAX_USES, TOKEN_GRAIN, Terms, TokenHash, TokenName, Unfit, millis};
pub use tokens::{Listed, Taken, Ticket, Tokens};
