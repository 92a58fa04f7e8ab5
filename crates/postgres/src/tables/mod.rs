//! The tables that keys and tokens both change.

pub mod fleet;
pub mod revocations;
pub mod rows;
