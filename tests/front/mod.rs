//! `saltgate serve --salt-config`, before a mock master that shares no framing code with it.

pub mod mock;
pub mod redirect;
pub mod salt_settings;
pub mod salt_setup;

mod admission;
mod bus;
mod config_dir;
mod enrolment;
mod fallback;
mod leaving;
mod limits;
mod links;
pub mod modes;
mod record;
mod relay;
mod releases;
mod restarts;
mod rotation;
mod sessions;
mod spool;
mod stuck;
mod swaps;
mod tls;

pub use swaps::swap_for_a_copy;
