//! Who is served, in what order and how fast. All state here has a fixed bound.

mod connections;
mod fair_queue;
mod offload;
pub mod pool;
mod rate;
mod read_room;
mod table;
mod work_queue;

use std::net::{IpAddr, Ipv6Addr};

pub use connections::{ByteBudget, Charge, ConnectionSlot, Connections};
pub use fair_queue::{Class, FairQueue, Place};
pub use offload::Offload;
pub use rate::Rate;
pub use read_room::{Claim, FREE_BYTES, ReadRoom};
pub use table::FixedTable;
pub use work_queue::{QueueLimits, WorkQueue};

/// The unit that takes turns: an IPv4 address, or an IPv6 /64, which one host can fill.
pub fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}
