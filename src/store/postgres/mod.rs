//! Minion keys in PostgreSQL, which several nodes share.

mod fleet;
mod follower;
mod joining;
pub mod revocations;
mod rows;
mod seen;
mod write;

pub use fleet::{
    Fleet, Seed, check_master, master_pin, pin_master, pinned_master, renew_publish_seed, rotate,
    set_policy,
};
pub use follower::{Follower, Onlooker, TRUST};
pub use joining::UNFINISHED_MOVE_IN;
pub(super) use rows::{Ahead, count, list};
pub use rows::{Row, each_row};
pub(super) use write::apply;
