//! What must hold for any input. The property tests and the fuzz targets both call these.
//!
//! Each check panics at a fault. Most say whether the input was well-formed, so that a test can
//! tell that its inputs reached past the first error.

pub mod config;
pub mod decision;
pub mod framing;
pub mod keys;
pub mod master_yaml;
pub mod msgpack;
pub mod oaep;
pub mod proofs;
pub mod proxy;
pub mod request;
pub mod rules;
