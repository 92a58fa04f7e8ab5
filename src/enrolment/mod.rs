//! Ways to admit a minion without an operator and without blind trust.

#[cfg(feature = "server")]
mod hook;
mod settings;
mod token;
mod tokens;

#[cfg(feature = "server")]
pub use hook::{Hook, Question};
pub use settings::HookSettings;
pub use token::{Claim, MAX_USES, TOKEN_GRAIN, Terms, TokenHash, TokenName, Unfit, millis};
pub use tokens::{Listed, RECORD as TOKEN_RECORD, TOKENS, Ticket, Tokens};
