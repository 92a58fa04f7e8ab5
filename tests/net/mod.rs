//! The request port.

pub mod activation;
pub mod bad_input;
pub mod proxy_protocol;
pub mod slow_disk;
pub mod tls;
