//! What the kernel's tables say of one TCP port.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;

use anyhow::Context;
use saltgate_core::os::files;

const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PortUse {
    pub listeners: Vec<IpAddr>,
    /// How many connections come from other hosts, and where one of them does.
    pub strangers: Option<(usize, IpAddr)>,
}

impl PortUse {
    pub fn of(port: u16) -> anyhow::Result<Self> {
        let mut usage = Self::default();
        // A kernel without IPv6 lacks the second.
        let tables =
            [File::open("/proc/net/tcp").map(Some), files::optional(File::open("/proc/net/tcp6"))];
        for table in tables {
            let Some(table) = table.context("cannot read the socket tables in /proc/net")? else {
                continue;
            };
            for line in BufReader::new(table).lines() {
                usage.add(port, &line?);
            }
        }
        Ok(usage)
    }

    fn add(&mut self, port: u16, line: &str) -> Option<()> {
        let mut fields = line.split_whitespace().skip(1);
        let (local, _) = endpoint(fields.next()?).filter(|(_, found)| *found == port)?;
        let (peer, _) = endpoint(fields.next()?)?;
        match fields.next()? {
            LISTENING => self.listeners.push(local),
            // A program on this host has the very address that it dials.
            ESTABLISHED if peer != local && !peer.is_loopback() => {
                self.strangers.get_or_insert((0, peer)).0 += 1;
            }
            _ => {}
        }
        Some(())
    }
}

/// An address is printed as 32-bit words, in this machine's byte order.
fn endpoint(text: &str) -> Option<(IpAddr, u16)> {
    let (address, port) = text.split_once(':')?;
    let printed = hex::decode(address).ok()?;
    let words = printed.as_chunks().0.iter();
    let bytes: Vec<_> = words.flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let address = v4.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?))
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
        let mut usage = PortUse::default();
        table.lines().for_each(|line| _ = usage.add(4516, line));
        let listeners = ["0.0.0.0", "::1"].map(|text| text.parse().unwrap()).into();
        assert_eq!(usage, PortUse { listeners, strangers: Some((2, [192, 0, 2, 7].into())) });
    }
}
