//! The admission rule of a program that embeds the gate.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use crate::id::MinionId;
use crate::policy::Rule;
use crate::wire::value::Map;

/// Says what becomes of a new or pending key, or with `None` leaves that to the settings.
pub type HostRule =
    Arc<dyn Fn(Offer) -> Pin<Box<dyn Future<Output = Option<Rule>> + Send>> + Send + Sync>;

/// The names and values of the grains that are text.
pub type TextGrains = Vec<(String, String)>;

/// What a minion claims.
pub struct Offer {
    pub id: MinionId,
    /// Its key, as PEM.
    pub text: Vec<u8>,
    pub address: IpAddr,
    pub grains: TextGrains,
}

pub(super) fn text_grains(grains: &Map<'_>) -> TextGrains {
    let text = |bytes| str::from_utf8(bytes).ok().map(str::to_owned);
    grains.entries().filter_map(|(name, value)| text(name).zip(text(value.bytes()?))).collect()
}
