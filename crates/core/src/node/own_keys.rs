//! A node whose keys and secrets are saltgate's own.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use saltgate_proto::fault::Fault;
use saltgate_proto::id::MinionId;
use saltgate_proto::wire::request::SignIn;

use super::{KeyHolder, kept_returns};
use crate::answering::Received;
use crate::relay::Relay;
use crate::requests::Keyring;
use crate::sign_in::{Auth, Forecast};
use crate::state::{Disk, StoreError};
use crate::store::NodeStore;
use crate::telemetry::{SignInRecord, Telemetry};

impl KeyHolder for Auth {
    fn telemetry(&self) -> &Arc<Telemetry> {
        self.telemetry()
    }

    fn sign_in<'a>(
        &'a self,
        request: &SignIn<'_>,
        _: &[u8],
        entry: SignInRecord<'a>,
    ) -> Received<'a> {
        match self.begin(request, entry, None) {
            Ok(begun) => self.then(begun, |begun| Box::pin(self.finish(begun))),
            Err(reply) => Received::Reply(reply),
        }
    }

    fn keyring(self: Arc<Self>) -> Arc<dyn Keyring> {
        self
    }

    fn resume_returns(self: Arc<Self>, relay: &Relay, state: &Disk) -> anyhow::Result<()> {
        kept_returns::resume(&self, relay, state)
    }

    fn keys(&self) -> Option<Arc<dyn NodeStore>> {
        Some(Arc::clone(self.keys()))
    }

    fn queue_depth(&self) -> usize {
        self.queue_depth()
    }

    fn sign_in_wait(&self) -> Duration {
        self.policy().rules.sign_in_wait
    }

    fn obstacle(&self) -> Option<&'static str> {
        self.keys().obstacle()
    }

    fn faults(&self) -> Vec<Fault> {
        self.faults()
    }

    fn forecast(&self, id: &MinionId, address: IpAddr) -> Result<Forecast, StoreError> {
        self.forecast(id, address)
    }

    fn tick(&self) {
        self.tick();
    }
}
