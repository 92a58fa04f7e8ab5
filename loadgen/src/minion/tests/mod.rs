//! Minions against a scripted master, in memory.

mod checks;
mod master;
mod pillar;
mod timing;

use std::sync::Arc;
use std::time::Duration;

use saltgate_proto::crypto::Hash;
use saltgate_proto::wire::framing::Transport;
use tokio::time::Instant;

use self::master::{Act, MASTER, Master, Seen};
use super::attempt::MasterPub;
use crate::backoff::Retry;
use crate::fleet::tests::FLEET;
use crate::minion::pass::{Pass, Stage};
use crate::plan::{Plan, Schedule};
use crate::seed::Seed;
use crate::tally::Tally;
use crate::verifier::{Decrypter, Signer};

/// It verifies nothing, because a paused clock would jump while a verifier thread works.
const ONE_MINION: Plan = Plan {
    minions: 1,
    schedule: Schedule::AllAtOnce,
    in_flight: 1,
    in_waves: false,
    transport: Transport::ZeroMq,
    retry: Retry::Salt,
    hash: Hash::Sha1,
    verify: 0.0,
    seed: Seed(1),
    fetches_pillar: false,
    announces: false,
};

fn cached_master() -> MasterPub {
    MasterPub::parse(MASTER.public().to_pem().unwrap().as_bytes()).unwrap()
}

/// Runs a pass with the master key cached. The master follows `script`, and then accepts.
async fn play(plan: Plan, script: &[Act], timeout_seconds: u64) -> (Tally, Vec<Seen>) {
    let pass = run_pass(plan, script, timeout_seconds).await;
    let tally = pass.tally.lock().clone();
    (tally, pass.stage.dialer.seen())
}

async fn run_pass(plan: Plan, script: &[Act], timeout_seconds: u64) -> Arc<Pass<Master>> {
    let stage = Stage {
        target: "127.0.0.1:4506".into(),
        dialer: Master::new(plan.transport, script),
        fleet: FLEET.clone(),
        decrypter: Decrypter::start(1, FLEET.clone()).unwrap(),
        signer: Signer::start(1).unwrap(),
        deadline: Instant::now() + Duration::from_secs(timeout_seconds),
    };
    let pass = Pass::new(stage.into(), plan, Some(cached_master().into()));
    pass.clone().run().await.unwrap();
    pass
}
