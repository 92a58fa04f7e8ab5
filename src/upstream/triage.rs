//! Opens a request with the gate's own keys. Only one that is proven reaches the master.
//!
//! Age and repeats are left to the master: a relay has to let a minion's resend through.

use crate::gate::{Gate, load_of};
use crate::id::MinionId;
use crate::refusal::Refusal;
use crate::relay::Sorted;
use crate::wire::other::Other;
use crate::wire::sealed;

pub(super) async fn triage(gate: &Gate, body: &[u8]) -> Result<Sorted, Refusal> {
    match Other::parse(body).map_err(|_| Refusal::Malformed)? {
        Other::Clear(command) => Sorted::clear(command, body).map_err(|_| Refusal::ClearText),
        Other::UnderSessionKey(id, ciphertext) => {
            let (id, credentials, plain) = gate.decrypt_session(id, ciphertext).await?;
            let (load, token) = load_of(&id, &plain)?;
            gate.check_token(&credentials.key, token)?;
            Ok(Sorted::opened(&load, Some(id)))
        }
        Other::UnderPublishKey(version, _) if version < gate.rules().minimum_version => {
            Err(Refusal::OldProtocol)
        }
        Other::UnderPublishKey(_, ciphertext) => {
            let plain = gate.decrypt_shared(ciphertext).await?;
            let load = sealed::map(&plain).ok_or(Refusal::Malformed)?;
            // Older minions leave their id or their token out of some requests.
            let Some(id) = load.get("id") else {
                return Ok(Sorted::opened(&load, None));
            };
            let id = id.bytes().and_then(|id| MinionId::offered(id).ok());
            let id = id.ok_or(Refusal::Malformed)?;
            let key = gate.key_of_sender(&id).await?;
            if let Some(token) = load.get("tok").filter(|token| !token.is_nil()) {
                gate.check_token(&key, token.bytes().unwrap_or_default())?;
            }
            Ok(Sorted::opened(&load, Some(id)))
        }
    }
}
