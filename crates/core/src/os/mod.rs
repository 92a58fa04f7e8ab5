//! What the operating system provides.

pub mod clock;
pub mod core_dumps;
pub mod files;
pub mod thread;
