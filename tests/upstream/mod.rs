//! `saltgate serve --upstream` and the control socket, with a mock master.

mod keys;
mod protocol;
mod relay;
mod repeats;
mod restarts;
pub mod rig;
mod secrets;
mod settings;
