//! Whole sign-ins through the gate, without sockets: alone, in a crowd, and on two RSA threads.

mod support;

use std::sync::Arc;

use anyhow::{Result, ensure};
use prometheus_client::registry::Registry;
use saltgate::internal::Config;
use saltgate_core::node::Node;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::telemetry::metrics::Metrics;
use saltgate_proto::crypto::{Backend, PrivateKey};
use saltgate_proto::outcome::Outcome;
use saltgate_proto::wire::Peer;
use saltgate_proto::wire::framing::Transport;
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use support::{in_turns, new_key, row};

const CROWD: usize = 256;

struct Rig {
    node: Node,
    requests: Vec<Arc<Vec<u8>>>,
    runtime: Runtime,
    _folder: TempDir,
}

impl Rig {
    fn start(rsa_backend: Backend, rsa_threads: usize, minion: &PrivateKey) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let state_dir = Some(folder.path().into());
        let config =
            Config { state_dir, auto_accept: true, rsa_backend, rsa_threads, ..Config::default() };
        let metrics = Arc::new(Metrics::register(&mut Registry::default()));
        let gate = config.start_auth(None, metrics, TestHooks::default())?;
        let master = &gate.master().key.public().clone();
        let request =
            |n| support::request(&format!("web{n}"), minion.public(), master).map(Arc::new);
        let requests = (0..CROWD).map(request).collect::<Result<_>>()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let rig = Self { node: Node::alone(gate), requests, runtime, _folder: folder };
        rig.sign_in(CROWD);
        Ok(rig)
    }

    fn sign_in(&self, count: usize) {
        let requests = self.requests[..count].iter().cloned();
        let sign_ins = requests.map(|request| sign_in(self.node.clone(), request));
        self.runtime.block_on(async { sign_ins.collect::<JoinSet<_>>().join_all().await });
    }
}

fn main() -> Result<()> {
    let (minion, fastest) = (new_key(2048)?, Backend::Auto.resolved());
    let rigs = [
        Rig::start(Backend::AwsLc, 1, &minion)?,
        Rig::start(fastest, 1, &minion)?,
        Rig::start(fastest, 2, &minion)?,
    ];
    let alone = in_turns(500, [&rigs[0], &rigs[1]].map(|rig| move || rig.sign_in(1)));
    let crowd = in_turns(9, rigs.each_ref().map(|rig| move || rig.sign_in(CROWD)));
    for metrics in rigs.iter().map(|rig| &rig.node.telemetry().metrics) {
        ensure!(
            metrics.counted(Outcome::Accepted) == metrics.requests.get(),
            "some were not accepted"
        );
    }

    let name = fastest.name();
    row("a lone sign-in, aws-lc", alone[0]);
    row(&format!("a lone sign-in, {name}"), alone[1]);
    row("one of a crowd, aws-lc", crowd[0] / CROWD as f64);
    row(&format!("one of a crowd, {name}"), crowd[1] / CROWD as f64);
    row(&format!("one of a crowd, {name}, two RSA threads"), crowd[2] / CROWD as f64);
    println!("two RSA threads are {:.2} times as fast as one", crowd[1] / crowd[2]);
    Ok(())
}

async fn sign_in(node: Node, request: Arc<Vec<u8>>) -> Option<Vec<u8>> {
    let peer = Peer { address: [127, 0, 0, 1].into(), transport: Transport::ZeroMq };
    node.take(request.to_vec(), peer).reply().await
}
