//! A sign-in server for Salt minions.
//!
//! The product is the `saltgate` command. This crate has no stable library interface.

mod crypto;
mod handshake;
mod id;
mod outcome;
mod policy;
mod text;
mod wire;

/// What the project's own binaries, tests and benchmarks share. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::handshake::{Challenge, Grant};
    pub use crate::id::MinionId;
    pub use crate::outcome::{Outcome, ShedCause};
    pub use crate::text::Escaped;

    pub mod crypto {
        pub use crate::crypto::*;
    }
    pub mod policy {
        pub use crate::policy::*;
    }
    pub mod wire {
        pub use crate::wire::*;
    }
}
