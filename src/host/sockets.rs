//! What the kernel's tables say of one TCP port.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;

use anyhow::Context;
use procfs_core::net::{TcpNetEntries, TcpState};
use procfs_core::{ExplicitSystemInfo, FromReadSI};
use saltgate_core::os::files;

/// The parser of the tables uses only the byte order.
const SYSTEM: ExplicitSystemInfo = ExplicitSystemInfo {
    boot_time_secs: 0,
    ticks_per_second: 0,
    page_size: 0,
    is_little_endian: cfg!(target_endian = "little"),
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PortUse {
    pub listeners: Vec<IpAddr>,
    /// How many connections come from other hosts, and where one of them does.
    pub strangers: Option<(usize, IpAddr)>,
}

impl PortUse {
    pub fn of(port: u16) -> anyhow::Result<Self> {
        let mut usage = Self::default();
        for path in ["/proc/net/tcp", "/proc/net/tcp6"] {
            let added = File::open(path).and_then(|table| usage.add(port, BufReader::new(table)));
            // A kernel without IPv6 has no second table.
            let added = if path.ends_with('6') { files::optional(added).map(drop) } else { added };
            added.context("cannot read the socket tables in /proc/net")?;
        }
        Ok(usage)
    }

    fn add(&mut self, port: u16, table: impl BufRead) -> io::Result<()> {
        // The parser keeps every line, and a master's host can have 200,000 sockets.
        let (mark, mut wanted) = (format!(":{port:04X} "), String::new());
        for (number, line) in table.lines().enumerate() {
            let line = line?;
            if number == 0 || line.contains(&mark) {
                wanted.extend([&line, "\n"]);
            }
        }
        let table =
            TcpNetEntries::from_read(wanted.as_bytes(), &SYSTEM).map_err(io::Error::other)?;
        for socket in table.0.iter().filter(|socket| socket.local_address.port() == port) {
            let local = socket.local_address.ip().to_canonical();
            let peer = socket.remote_address.ip().to_canonical();
            match socket.state {
                TcpState::Listen => self.listeners.push(local),
                TcpState::Established if is_other_host(peer, local) => {
                    self.strangers.get_or_insert((0, peer)).0 += 1;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// A program on this host connects from loopback, or from the same address that it connects to.
pub fn is_other_host(peer: IpAddr, local: IpAddr) -> bool {
    peer != local && !peer.is_loopback()
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn only_other_hosts_that_are_connected_to_the_port_count() {
        let table = "sl local_address rem_address st
            0: 00000000:11A4 00000000:0000 0A
            1: 00000000000000000000000001000000:11A4 00000000000000000000000000000000:0000 0A
            2: 010200C0:11A4 010200C0:9000 01
            3: 0100007F:11A4 0200007F:9000 01
            4: 010200C0:11A5 090200C0:9000 01
            5: 010200C0:11A4 090200C0:9000 06
            6: 010200C0:9000 090200C0:11A4 01
            7: 0000000000000000FFFF0000010200C0:11A4 0000000000000000FFFF0000070200C0:9000 01
            8: 010200C0:11A4 080200C0:9000 01";
        let table =
            String::from_iter(table.lines().map(|line| format!("{line} 0:0 0:0 0 0 0 0\n")));
        let mut usage = PortUse::default();
        usage.add(4516, table.as_bytes()).unwrap();
        let listeners = ["0.0.0.0", "::1"].map(|text| text.parse().unwrap()).into();
        assert_eq!(usage, PortUse { listeners, strangers: Some((2, [192, 0, 2, 7].into())) });
    }
}
