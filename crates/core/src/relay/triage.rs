//! In which class a request goes to the master.

use saltgate_proto::id::MinionId;
use saltgate_proto::refusal::Refusal;
use saltgate_proto::wire::value::{Map, Value};
use sha2::{Digest, Sha256};

use super::{Class, Name};
use crate::requests::{Checked, Demands, Keyring, Proven, authenticate};

/// The fields that a minion makes anew each time that it encrypts a request.
const VOLATILE: [&[u8]; 4] = [b"nonce", b"ts", b"tok", b"sig"];

/// What is known of a request that may pass.
pub struct Classified {
    pub(super) class: Class,
    pub(super) minion: Option<MinionId>,
    pub(super) content: Option<Name>,
}

impl Classified {
    /// Checks a request that is not a sign-in, and finds its class.
    pub async fn of(keys: &dyn Keyring, envelope: &[u8]) -> Result<Self, Refusal> {
        Ok(match authenticate(keys, envelope, Demands::default(), Self::proven).await? {
            Checked::Ping => Self::unproven(None),
            Checked::Proven(classified) => classified,
            Checked::Unproven(minion) => Self::unproven(minion),
        })
    }

    /// A request whose sender cannot be told, though it may claim an id.
    pub fn unproven(minion: Option<MinionId>) -> Self {
        Self { class: Class::Unproven, minion, content: None }
    }

    fn proven(Proven { id: minion, load, .. }: Proven<'_>) -> Self {
        let class = match load.bytes("cmd").filter(|_| minion.is_some()) {
            Some(b"_return" | b"_syndic_return") => Class::Return,
            Some(b"_pillar") => Class::Pillar,
            _ => Class::Ordinary,
        };
        // Scheduled jobs all return as `req`, and two of those can be alike without being one.
        let is_one_job =
            class == Class::Return && load.bytes("jid").is_some_and(|jid| jid != b"req");
        Self { class, minion, content: is_one_job.then(|| lasting_content(&load)) }
    }
}

fn lasting_content(load: &Map<'_>) -> Name {
    let lasting = load.entries().filter(|(name, _)| !VOLATILE.contains(name));
    let add = |hash: Sha256, (name, value): (&[u8], Value<'_>)| {
        hash.chain_update(name.len().to_be_bytes()).chain_update(name).chain_update(value.raw())
    };
    lasting.fold(Sha256::new(), add).finalize().into()
}
