//! The further transports of `transport_opts`. Salt opens a request port for each.

use saltgate_proto::text::Escaped;

use super::MasterSettings;
use super::read::port;
use super::value::Value;

/// A transport other than the main one. saltgate is not in front of its request port.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "transport_opts opens request port {ret_port} on {} for the transport {}, where minions sign \
     in without saltgate's rules",
    Escaped(.interface.as_bytes()),
    Escaped(.transport.as_bytes())
)]
pub struct OtherTransport {
    pub transport: String,
    pub interface: String,
    pub ret_port: u16,
    pub publish_port: u16,
}

impl OtherTransport {
    pub const REMEDY: &str =
        "move its minions to the main transport, remove transport_opts, and restart the master";

    /// As in Salt, an entry takes from the `main` settings whatever it does not set.
    pub(super) fn all(transport_opts: Option<&Value>, main: &MasterSettings) -> Vec<Self> {
        let Some(Value::Map(entries)) = transport_opts else { return Vec::new() };
        let others = entries.iter().filter(|(name, _)| name.text() != Some(main.transport.name()));
        let read = |(name, own): &(Value, Value)| Self {
            transport: name.text().map_or_else(|| name.to_string(), String::from),
            interface: own.get("interface").and_then(Value::text).unwrap_or(&main.interface).into(),
            ret_port: own.get("ret_port").and_then(port).unwrap_or(main.ret_port),
            publish_port: own.get("publish_port").and_then(port).unwrap_or(main.publish_port),
        };
        others.map(read).collect()
    }
}
