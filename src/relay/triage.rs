//! What may reach a master, and in which class. The caller, which has the keys, opens the request.

use sha2::{Digest, Sha256};

use super::{Class, Name};
use crate::id::MinionId;
use crate::wire::request::MAX_SIGN_IN_BYTES;
use crate::wire::value::{Map, Value};

/// The one clear command that minions send besides `_auth`. `publish`, `wheel`, `runner` and the
/// token commands are for local tools, which go straight to the master.
const CLEAR_COMMANDS: [&[u8]; 1] = [b"ping"];
/// The fields that a minion makes anew each time that it encrypts a request.
const VOLATILE: [&[u8]; 4] = [b"nonce", b"ts", b"tok", b"sig"];

/// What is known of a request that may pass.
pub struct Sorted {
    pub(super) class: Class,
    pub(super) minion: Option<MinionId>,
    pub(super) content: Option<Name>,
}

/// Why a request gets `bad load`.
pub type Refusal = &'static str;

impl Sorted {
    /// A request whose sender cannot be told, though it may claim an id.
    pub fn unproven(minion: Option<MinionId>) -> Self {
        Self { class: Class::Unproven, minion, content: None }
    }

    /// A command in clear text, in the envelope `body`.
    pub fn clear(command: &[u8], body: &[u8]) -> Result<Self, Refusal> {
        (CLEAR_COMMANDS.contains(&command) && body.len() <= MAX_SIGN_IN_BYTES)
            .then(|| Self::unproven(None))
            .ok_or("this clear-text command is not for minions")
    }

    /// A request that was opened. Older minions fetch files without naming themselves.
    pub fn opened(load: &Map<'_>, minion: Option<MinionId>) -> Self {
        let class = match load.bytes("cmd").filter(|_| minion.is_some()) {
            Some(b"_return" | b"_syndic_return") => Class::Return,
            Some(b"_pillar") => Class::Pillar,
            _ => Class::Ordinary,
        };
        // Scheduled jobs all return as `req`, and two of those can be alike without being one.
        let is_one_job =
            class == Class::Return && load.bytes("jid").is_some_and(|jid| jid != b"req");
        Self { class, minion, content: is_one_job.then(|| lasting_content(load)) }
    }
}

fn lasting_content(load: &Map<'_>) -> Name {
    let lasting = load.entries().filter(|(name, _)| !VOLATILE.contains(name));
    let add = |hash: Sha256, (name, value): (&[u8], Value<'_>)| {
        hash.chain_update(name.len().to_be_bytes()).chain_update(name).chain_update(value.raw())
    };
    lasting.fold(Sha256::new(), add).finalize().into()
}
