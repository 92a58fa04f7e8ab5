//! What is inside the encrypted messages that follow a sign-in.

use super::pack::{Dialect, Packer};
use super::value::{Map, Value};

/// What a minion signs to make its `tok`.
pub const TOKEN_TEXT: &[u8] = b"salt";
/// The largest greeting on the publish port. One with the largest key's `tok` is under 3 KB.
pub const MAX_GREETING_BYTES: usize = 8 * 1024;
/// A minion cuts exactly so many bytes off the front of a reply.
const NONCE_BYTES: usize = 32;

/// A reply's start, which ties it to its request.
pub type Nonce = [u8; NONCE_BYTES];

/// The map that `packed` is, if it repeats no key.
pub fn map(packed: &[u8]) -> Option<Map<'_>> {
    Value::parse(packed).and_then(Value::map).ok()?
}

/// A request's nonce. Being hex digits, it cannot make the reply read as a request.
pub fn nonce(load: &Map<'_>) -> Option<Nonce> {
    let nonce = Nonce::try_from(load.bytes("nonce")?).ok()?;
    nonce.iter().all(u8::is_ascii_hexdigit).then_some(nonce)
}

/// The load without what proved its sender, so that no `tok` ends up in a job cache.
pub fn without_proofs(load: &Map<'_>) -> Vec<u8> {
    let kept = || load.entries().filter(|(name, _)| !matches!(*name, b"tok" | b"nonce"));
    let mut packed = Packer::new(Dialect::Raw);
    packed.map(kept().count());
    kept().fold(&mut packed, |packed, (name, value)| packed.text(name).raw(value.raw())).finish()
}

/// Whether `packed` is one whole map, of any size.
pub fn is_map(packed: &[u8]) -> bool {
    Value::parse(packed).is_ok() && rmp::decode::read_map_len(&mut { packed }).is_ok()
}

/// A job with its serial number added. `None` if it is no map, or has a number already.
pub fn numbered(job: &[u8], serial: u64) -> Option<Vec<u8>> {
    map(job).filter(|job| job.get("serial").is_none())?;
    let mut entries = job;
    let count = usize::try_from(rmp::decode::read_map_len(&mut entries).ok()?).ok()?;
    Some(Packer::new(Dialect::Raw).map(count + 1).raw(entries).text("serial").uint(serial).finish())
}

/// The ciphertext in the frame that a subscriber on TCP starts with.
pub fn greeting(frame: &[u8]) -> Option<&[u8]> {
    let frame = (frame.len() <= MAX_GREETING_BYTES).then(|| map(frame))??;
    let envelope = frame.get("body")?.map().ok()??;
    envelope.bytes("load").filter(|_| envelope.bytes("enc") == Some(b"aes"))
}
