//! The public library, used as a host would use it.

pub mod rig;

mod admission;
mod guest;
mod keys;
mod listening;
mod publishing;
mod requests;
mod sign_in;
mod signatures;
mod surface;
