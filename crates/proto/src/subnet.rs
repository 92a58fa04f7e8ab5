//! A range of addresses, as an operator writes it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::text::Escaped;

/// An IPv4 or IPv6 network in CIDR form. A bare address stands for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Subnet(IpNet);

impl Subnet {
    /// Whether `address` is in it. An IPv4 address must not be in its IPv6 form.
    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    /// Whether `address`, in either of its forms, meets a restriction. No subnets are no restriction.
    pub fn allow(subnets: &[Self], address: IpAddr) -> bool {
        subnets.is_empty() || subnets.iter().any(|subnet| subnet.contains(address.to_canonical()))
    }

    pub fn is_ipv4(self) -> bool {
        self.0.addr().is_ipv4()
    }

    /// The same addresses, in subnets that do not overlap.
    pub fn merge(subnets: &[Self]) -> Vec<Self> {
        let networks = subnets.iter().map(|subnet| subnet.0).collect();
        IpNet::aggregate(&networks).into_iter().map(Self).collect()
    }
}

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (address, prefix) = text.split_once('/').map_or((text, None), |(a, p)| (a, Some(p)));
        // Unlike ipnet's, this parser refuses leading zeros, which other tools read as octal.
        let network = address.parse::<IpAddr>().ok().and_then(|address| match prefix {
            Some(prefix) => IpNet::new(address, prefix.parse().ok()?).ok(),
            None => Some(address.into()),
        });
        let Some(network) = network else {
            let text = Escaped(text.as_bytes());
            return Err(format!(
                "`{text}` is not a subnet; write one like 10.1.0.0/16 or fd00::/64"
            ));
        };
        let (address, whole) = (network.addr(), network.trunc());
        if address != address.to_canonical() {
            Err(format!("{network} would match nothing; write it as IPv4"))
        } else if network != whole {
            // Guessing the wider meaning would take in more hosts than may be meant.
            Err(format!("{network} is unclear; write {whole} for the subnet, or {address} alone"))
        } else {
            Ok(Self(network))
        }
    }
}

impl TryFrom<String> for Subnet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl serde::Serialize for Subnet {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
