//! A whole sign-in through the gate, without sockets, against the cost of its RSA alone.

mod support;

use std::sync::Arc;

use anyhow::{Result, ensure};
use prometheus_client::registry::Registry;
use saltgate::internal::crypto::{Backend, Hash};
use saltgate::internal::wire::framing::Transport;
use saltgate::internal::{Config, Gate, Hooks, Metrics, Outcome, Peer, Received};
use support::{microseconds, new_key, row};
use tokio::task::JoinSet;

const IN_FLIGHT: usize = 64;

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let state_dir = Some(folder.path().into());
    let config = Config { state_dir, auto_accept: true, rsa_threads: 1, ..Config::default() };
    let metrics = Arc::new(Metrics::register(&mut Registry::default()));
    let gate = Arc::new(Gate::start(&config.gate(), config.rules(), metrics, Hooks::default())?);
    let (master, minion) = (&gate.master().key, new_key(2048)?);
    let request =
        |n| support::request(&format!("web{n}"), minion.public(), master.public()).map(Arc::new);
    let requests = (0..IN_FLIGHT).map(request).collect::<Result<Vec<_>>>()?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let wave = || {
        let sign_ins =
            requests.iter().map(|request| sign_in(Arc::clone(&gate), Arc::clone(request)));
        runtime.block_on(async { sign_ins.collect::<JoinSet<_>>().join_all().await })
    };
    wave();
    let whole = microseconds(wave) / IN_FLIGHT as f64;
    let metrics = gate.metrics();
    ensure!(metrics.counted(Outcome::Accepted) == metrics.requests.get(), "some were not accepted");

    let encrypt = |key: &saltgate::internal::crypto::ReadyKey| {
        key.encrypt(Hash::Sha1, &[1; 76], &mut rand::rng())
    };
    let token = encrypt(&master.public().ready(Backend::default())?)?;
    let arithmetic = microseconds(|| {
        let sealed =
            minion.public().ready(Backend::default()).map(|key| [(); 3].map(|()| encrypt(&key)));
        (sealed, master.decrypt(Hash::Sha1, &token), master.sign(Hash::Sha1, &[1; 1600]))
    });
    row("an accepted sign-in, on one RSA thread", whole);
    row("its five RSA operations alone", arithmetic);
    println!("the sign-in takes {:.2} times its RSA", whole / arithmetic);
    Ok(())
}

async fn sign_in(gate: Arc<Gate>, request: Arc<Vec<u8>>) -> Option<Vec<u8>> {
    let peer = Peer { address: [127, 0, 0, 1].into(), transport: Transport::ZeroMq };
    match gate.receive(&request, peer) {
        Received::SignIn(answering) => answering.await,
        _ => None,
    }
}
