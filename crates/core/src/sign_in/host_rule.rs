//! The admission rule of a program that embeds saltgate. The daemon's is its policy hook.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use saltgate_proto::id::MinionId;
use saltgate_proto::policy::RuleAction;
use saltgate_proto::wire::value::Map;

use crate::tokens::{PROOF_GRAIN, TOKEN_GRAIN, TokenName};

/// Says what becomes of a new or pending key, or with `None` leaves that to the settings.
pub type HostRule =
    Arc<dyn Fn(Offer) -> Pin<Box<dyn Future<Output = RuleAnswer> + Send>> + Send + Sync>;
/// After a failure, the key stays pending.
pub type RuleAnswer = Result<Option<RuleAction>, String>;

#[derive(Clone)]
pub struct PolicyHook {
    /// Who is asked. Nodes compare it, so it holds no secret.
    pub summary: String,
    /// Makes it ready, for keys that belong to the user with this number.
    pub start: Arc<dyn Fn(u32) -> HostRule + Send + Sync>,
}

pub type TextGrains = Vec<(String, String)>;

/// What a minion claims.
pub struct Offer {
    pub id: MinionId,
    /// Its key, as PEM.
    pub text: Vec<u8>,
    pub address: IpAddr,
    /// Without the join token and the proof.
    pub grains: TextGrains,
    /// The token that would admit it.
    pub token: Option<TokenName>,
}

pub(super) fn text_grains(grains: &Map<'_>) -> TextGrains {
    let text = |bytes| str::from_utf8(bytes).ok().map(str::to_owned);
    let shown = grains
        .entries()
        .filter(|(name, _)| ![TOKEN_GRAIN, PROOF_GRAIN].map(str::as_bytes).contains(name));
    shown.filter_map(|(name, value)| text(name).zip(text(value.bytes()?))).collect()
}
