//! A disk that fails, or loses what was not synced, at each step of each kind of change.

mod errors;
mod model;
mod power_cuts;
mod rig;
mod tokens;
