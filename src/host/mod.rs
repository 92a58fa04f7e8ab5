//! What the command reads and changes on this host, outside saltgate's own state.

pub mod draft;
pub mod firewall;
pub mod runtime;
pub mod socket_name;
pub mod sockets;

/// This host's name, for people to read.
pub fn name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}
