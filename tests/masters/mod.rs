//! Several stock masters that share one database.

mod fleet;
mod losses;
mod moving;
mod outage;
pub mod rig;
mod spreading;
mod turmoil;
