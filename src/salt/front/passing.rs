//! Sign-ins that the master answers: paced, dropped when stale, and in shadow mode compared.

use std::net::IpAddr;

use super::era::Era;
use super::{Front, Mode};
use crate::admission::source;
use crate::enrolment::TOKEN_GRAIN;
use crate::events::Event;
use crate::gate::{Entry, PATIENCE, Peer, Received};
use crate::id::MinionId;
use crate::outcome::{Outcome, ShedCause};
use crate::relay::{Class, Parcel};
use crate::text::Escaped;
use crate::wire::reply::{BAD_LOAD, Gist};
use crate::wire::request::SignIn;

impl Front {
    pub(super) fn pass(
        &self,
        era: &Era,
        request: &SignIn<'_>,
        body: &[u8],
        peer: Peer,
    ) -> Received<'_> {
        let mut entry = Entry::open(&self.shared.journal, peer);
        let minion = MinionId::offered(request.id).ok();
        entry.describe(request, minion.as_ref());
        if let Some((outcome, reason)) = (era.mode == Mode::Answer)
            .then(|| era.preview.objection(request, peer.address))
            .flatten()
        {
            // The master's key may be out of reach, and this is the one reply that needs none.
            entry.close(outcome, Some(&reason));
            return Received::Reply(BAD_LOAD.into());
        }
        let foreseen = (era.mode == Mode::Shadow)
            .then(|| era.preview.foresee(request, peer.address))
            .flatten();
        let foreseen =
            foreseen.map(|outcome| (outcome, entry.claimed_id().unwrap_or_default().to_vec()));
        minion.iter().for_each(|id| self.shared.journal.revoker.passed(id, peer.address));
        let sender = self.shared.relay.sender(source(peer.address));
        let body = without_token(request, body);
        let parcel = Parcel { class: Class::SignIn, sender, minion, content: None, body };
        Received::SignIn(Box::pin(async move {
            let reply = self.ask_master(parcel, &entry).await;
            if let (Ok(Some(reply)), Some((outcome, id))) = (&reply, foreseen) {
                self.compare(outcome, Gist::of(reply), &id, peer.address);
            }
            match &reply {
                Ok(Some(reply)) => entry.close_passed(Gist::of(reply)),
                Ok(None) => entry.close(Outcome::Shed(ShedCause::Expired), None),
                Err(cause) => entry.close(Outcome::Shed(*cause), None),
            }
            reply.ok().flatten()
        }))
    }

    async fn ask_master(
        &self,
        parcel: Parcel,
        entry: &Entry<'_>,
    ) -> Result<Option<Vec<u8>>, ShedCause> {
        let (deadline, pace) = (entry.arrived + PATIENCE, self.pace.read().clone());
        if !pace.turn_before(deadline).await {
            return Err(ShedCause::RateLimited);
        }
        entry.waits_for_master();
        let receipt = self.shared.relay.submit(parcel).ok_or(ShedCause::QueueFull)?;
        Ok(receipt.reply(Some(deadline)).await)
    }

    fn compare(&self, ours: Outcome, masters: Gist, id: &[u8], address: IpAddr) {
        let expected = match ours {
            Outcome::Accepted => Gist::Accepted,
            Outcome::Pending | Outcome::Retry => Gist::Pending,
            Outcome::Rejected | Outcome::Denied | Outcome::Refused => Gist::Refused,
            _ => Gist::Complaint,
        };
        self.count_comparison(id, ours, masters, expected == masters);
        if expected == masters {
            return;
        }
        let (journal, saltgate, master) = (&self.shared.journal, ours.name(), masters.name());
        self.shared.metrics.disagreements.inc();
        journal.events.publish(|| Event::Disagreement {
            id: String::from_utf8_lossy(id).into(),
            address,
            saltgate,
            master,
        });
        if let Some(repeats) = journal.is_news((id, saltgate, master), Outcome::Passed) {
            let id = Escaped(id).to_string();
            tracing::warn!(id, %address, saltgate, master, repeats, "the master disagrees");
        }
    }
}

/// The master may log a sign-in's grains, or put them on its bus. No other byte changes.
fn without_token(request: &SignIn<'_>, body: &[u8]) -> Vec<u8> {
    let mut blanked = body.to_vec();
    if let Some(token) = request.grains.as_ref().and_then(|grains| grains.bytes(TOKEN_GRAIN)) {
        // The request borrows from `body`.
        let start = token.as_ptr().addr().wrapping_sub(body.as_ptr().addr());
        blanked.iter_mut().skip(start).take(token.len()).for_each(|byte| *byte = b'*');
    }
    blanked
}
