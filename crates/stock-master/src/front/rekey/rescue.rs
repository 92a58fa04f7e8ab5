//! Pillar for a minion that pins another key than the master signs with.
//!
//! It would refuse the master's, and a minion that starts without pillar never takes a job. It gets
//! one with only an error in it, which stops every state run.

use std::time::Duration;

use saltgate_core::os::clock;
use saltgate_core::rekey::Side;
use saltgate_core::requests::reply_terms;
use saltgate_core::secrets::random_key;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::pack::{Dialect, Packer};
use saltgate_proto::wire::value::Map;

use crate::front::master_run::MasterRun;

/// A stranger's sign-in must not cost a minion that has moved its pillar. If that minion is
/// running, a job shows its pin again in this time.
const DOUBT: Duration = Duration::from_secs(15);
const ERROR: &str = "The master's key is being changed, and this minion has no pillar until it \
    pins the key that the master uses. On the master, run: saltgate rekey status";

impl MasterRun {
    /// The reply to a request that `id` is proven to have sent, if the master's would be useless.
    pub(in crate::front) fn rescue(
        &self,
        id: &MinionId,
        load: &Map<'_>,
        envelope: &[u8],
    ) -> Option<Vec<u8>> {
        let auth = self.auth.as_ref().filter(|_| load.bytes("cmd") == Some(b"_pillar"))?;
        let (served, pins) = (auth.master_keys().current(), &self.pin_jobs.rekeying.pins);
        let (record, _) = served.change.as_ref()?;
        let masters = (*self.pin_jobs.masters_side.lock())?;
        let pin = pins.of(id).unwrap_or_default();
        // A minion of which nothing is known signed in ahead of the change.
        let side = pin.key.unwrap_or(Side::Old);
        let is_in_doubt = pin.doubted_at.is_some_and(|at| clock::now() - at < clock::micros(DOUBT));
        if side == masters || (is_in_doubt && side != record.wanted) {
            return None;
        }
        let minion = auth.keys().lookup(id).ok()??.key.clone()?.ok()?;
        let terms = reply_terms(envelope, load, self.settings.transport.dialect())?;
        let pillar = Packer::new(Dialect::Raw).map(1).text("_errors").array(1).text(ERROR).finish();
        let reply =
            terms.pillar(&served.on(side).key, &minion, &random_key().ok()?, &pillar).ok()?;
        pins.update(record, id, |pin| pin.lacks_pillar = true);
        auth.metrics().rescued_pillars.inc();
        Some(reply)
    }
}
