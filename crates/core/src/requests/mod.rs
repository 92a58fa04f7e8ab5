//! Requests other than sign-ins: who sent one, and for a library whether it is a replay.

mod authenticate;
mod opener;
mod own_keyring;
mod senders;

pub use authenticate::{Checked, Demands, Keyring, Proven, authenticate};
pub use opener::{Opened, Opener, Unopened, reply_terms};
pub use senders::OVERTAKING_SECONDS;
