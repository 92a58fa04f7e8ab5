//! The setting `backup_recipients`: the keys that a backup is encrypted to.

use age::{Encryptor, Recipient, pq, x25519};
use anyhow::Context;

const MAX_RECIPIENTS: usize = 100;
/// What to say of recipients that cannot be used. It quotes none, since one may be a secret key.
pub const RECIPIENTS_REMEDY: &str = "give up to 100 age public keys, which start with age1, as \
    `age-keygen -y FILE` prints them; post-quantum keys cannot be mixed with others";

#[allow(deprecated, reason = "X25519 is all that Debian's age-keygen makes")]
pub fn encryptor(texts: &[String]) -> anyhow::Result<Option<Encryptor>> {
    if texts.is_empty() {
        return Ok(None);
    }
    let parse = |text: &String| -> Option<Box<dyn Recipient>> {
        match text.trim().parse::<x25519::Recipient>() {
            Ok(recipient) => Some(Box::new(recipient)),
            Err(_) => Some(Box::new(text.trim().parse::<pq::Recipient>().ok()?)),
        }
    };
    let all: Option<Vec<_>> = texts.iter().map(parse).collect();
    let all = all.filter(|all| all.len() <= MAX_RECIPIENTS);
    let made = all.and_then(|all| Encryptor::with_recipients(all.iter().map(AsRef::as_ref)).ok());
    made.map(Some).with_context(|| format!("a recipient cannot be used: {RECIPIENTS_REMEDY}"))
}
