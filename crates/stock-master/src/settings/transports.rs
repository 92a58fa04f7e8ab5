//! The further transports of `transport_opts`. Salt opens a request port for each.

use saltgate_proto::text::Escaped;

use super::MasterSettings;
use super::read::port;
use super::value::Value;

/// A transport other than the main one. saltgate is not in front of its request port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OtherTransport {
    pub transport: String,
    pub interface: String,
    pub ret_port: u16,
    pub publish_port: u16,
}

impl OtherTransport {
    /// What mends it.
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

impl MasterSettings {
    /// Logs each request port that saltgate is not in front of.
    pub(crate) fn log_other_transports(&self) {
        for other in &self.other_transports {
            tracing::error!("{other}; {}", OtherTransport::REMEDY);
        }
    }
}

impl std::fmt::Display for OtherTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "transport_opts opens request port {} on {} for the transport {}, where minions sign \
             in without saltgate's rules",
            self.ret_port,
            Escaped(self.interface.as_bytes()),
            Escaped(self.transport.as_bytes())
        )
    }
}
