//! The master's own clients, such as salt-api, that still have the port from before it was moved.

use std::net::IpAddr;

use saltgate_core::os::files;
use saltgate_proto::wire::value::Value;
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::settings::MasterSettings;

const MAX_KEY_BYTES: usize = 1024;
/// The first byte of a msgpack map with room for one more entry.
const SHORT_MAPS: std::ops::Range<u8> = 0x80..0x8f;
/// The name `saltgate`, and the start of a 64-bit number.
const MARK: &[u8] = b"\xa8saltgate\xcf";

/// What to send to the master, if `body` is a clear-text command from this host that shows the
/// key of the master's user. Whoever has that key can command the master on its own port anyway.
pub(super) fn command(master: &MasterSettings, peer: IpAddr, body: &[u8]) -> Option<Vec<u8>> {
    let interface = || master.interface.trim_matches(['[', ']']).parse();
    if !peer.is_loopback() && interface() != Ok(peer) {
        return None;
    }
    let envelope = Value::parse(body).ok()?.map().ok()??;
    if envelope.bytes("enc")? != b"clear" {
        return None;
    }
    let shown = envelope.get("load")?.map().ok()??.bytes("key").filter(|key| !key.is_empty())?;
    let key = user_key(master).ok()?;
    let (first, rest) = body.split_first().filter(|(first, _)| SHORT_MAPS.contains(first))?;
    // The relay takes equal bytes for a resend, and two equal commands are two jobs.
    let unique = || [&[first + 1], rest, MARK, &rand::random::<u64>().to_be_bytes()].concat();
    bool::from(shown.ct_eq(&key)).then(unique)
}

/// What lets the master's user command it.
pub(crate) fn user_key(master: &MasterSettings) -> std::io::Result<Zeroizing<Vec<u8>>> {
    let file = master.cachedir.join(format!(".{}_key", master.user));
    Ok(files::read(&file, MAX_KEY_BYTES)?.bytes.into())
}
