//! What the command reads and changes on this host, outside saltgate's own state.

pub mod draft;
pub mod firewall;
pub mod runtime;
pub mod socket_name;
pub mod sockets;
