//! The admission rule of a program that embeds the gate. The daemon's is its policy hook.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use crate::enrolment::{HookSettings, TOKEN_GRAIN, TokenName};
use crate::id::MinionId;
use crate::policy::Rule;
use crate::wire::value::Map;

/// Says what becomes of a new or pending key, or with `None` leaves that to the settings.
pub type HostRule = Arc<dyn Fn(Offer) -> Pin<Box<dyn Future<Output = Said> + Send>> + Send + Sync>;
/// After a failure, the key stays pending.
pub type Said = Result<Option<Rule>, String>;

/// The names and values of the grains that are text.
pub type TextGrains = Vec<(String, String)>;

/// What a minion claims.
pub struct Offer {
    pub id: MinionId,
    /// Its key, as PEM.
    pub text: Vec<u8>,
    pub address: IpAddr,
    /// Without the join token.
    pub grains: TextGrains,
    /// The token that would admit it.
    pub token: Option<TokenName>,
}

pub(super) fn text_grains(grains: &Map<'_>) -> TextGrains {
    let text = |bytes| str::from_utf8(bytes).ok().map(str::to_owned);
    let shown = grains.entries().filter(|(name, _)| *name != TOKEN_GRAIN.as_bytes());
    shown.filter_map(|(name, value)| text(name).zip(text(value.bytes()?))).collect()
}

/// A hook that cannot be set up fails at each call.
#[cfg(feature = "server")]
pub(super) fn of_hook(settings: &HookSettings, state_owner: u32) -> HostRule {
    use crate::enrolment::{Hook, Question};
    let hook = Arc::new(Hook::new(settings, state_owner).map_err(|error| format!("{error:#}")));
    Arc::new(move |Offer { id, text, address, grains, token }| {
        let hook = Arc::clone(&hook);
        Box::pin(async move {
            let fingerprint = crate::crypto::Fingerprint::of_file(&text);
            let question = Question {
                id: id.as_str(),
                address,
                fingerprint: fingerprint.map(|it| it.to_string()).unwrap_or_default(),
                public_key: &String::from_utf8_lossy(&text),
                grains: grains.iter().map(|(name, value)| (&**name, &**value)).collect(),
                token: token.map(|name| name.to_string()),
            };
            (*hook).as_ref()?.ask(&question).await.map_err(|error| format!("{error:#}"))
        })
    })
}
