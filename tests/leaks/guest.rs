//! A gate inside a host's process leaves nothing there.

use std::future::poll_fn;
use std::net::TcpListener;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use saltgate::{Gate, KeyState, Outcome, Peer, Received, Transport};
use tokio::runtime::Runtime;

use crate::support::{Client, Minion, PATIENCE, State, Wire};
use crate::usage::Baseline;

/// Its blocking threads are the host's, and here they go as soon as they are idle.
fn runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_keep_alive(Duration::from_millis(1));
    builder.enable_all().build().unwrap()
}

/// The signals that the process catches or ignores.
fn signal_handlers() -> Vec<String> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let masks =
        status.lines().filter(|line| line.starts_with("SigCgt") || line.starts_with("SigIgn"));
    masks.map(Into::into).collect()
}

pub fn a_hundred_gates_built_and_dropped() {
    let (state, runtime) = (State::in_memory(""), runtime());
    let (handlers, request) = (signal_handlers(), Minion::new("web1").request());
    let round = |number: u32| {
        let gate = runtime.block_on(Gate::builder(state.dir()).auto_accept(true).build()).unwrap();
        runtime.block_on(gate.publication(b"\x80")).unwrap();
        if number % 2 == 1 {
            // Plainly dropped, the gate has freed its folder by the next line.
            return drop(gate);
        }
        let (listener, clone) = (TcpListener::bind("127.0.0.1:0").unwrap(), gate.clone());
        let address = listener.local_addr().unwrap();
        let serving = runtime.spawn(async move { clone.serve(listener, |_| async { None }).await });
        let mut client = Client::connect(address, Wire::ZeroMq);
        client.exchange(&request.bytes());
        client.send(&request.bytes()).unwrap();
        serving.abort();
        runtime.block_on(async { tokio::time::timeout(PATIENCE, gate.close()).await }).unwrap();
    };
    let baseline = Baseline::on(&runtime).warm_up(|| round(0));
    (1..=100).for_each(round);
    baseline.assert_within(256 * 1024);
    print!("heap +{} bytes ", baseline.heap_growth());
    assert_eq!(signal_handlers(), handlers);
    assert!(!tracing::dispatcher::has_been_set());
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

/// Starts a future, and drops it after a moment.
async fn abandon(future: impl Future, microseconds: u64) {
    let mut future = pin!(future);
    poll_fn(|context| Poll::Ready(future.as_mut().poll(context).is_ready())).await;
    std::thread::sleep(Duration::from_micros(microseconds));
}

pub fn futures_that_are_dropped() {
    let (state, runtime) = (State::in_memory(""), runtime());
    let (request, id) = (Minion::new("web1").request().bytes(), "web1".parse().unwrap());
    let peer = Peer::new([127, 0, 0, 1].into(), Transport::Tcp);
    let life = || async {
        let gate = Gate::builder(state.dir()).auto_accept(true).build().await.unwrap();
        for moment in (0..2000).step_by(50) {
            abandon(gate.receive(&request, peer), moment).await;
            abandon(gate.publication(b"\x80"), moment).await;
            abandon(gate.rotate(), moment).await;
            abandon(gate.list_keys(KeyState::Accepted), moment).await;
            abandon(gate.delete_key(&id), moment).await;
        }
        gate.publication(b"\x80").await.unwrap();
        let received = gate.receive(&Minion::new("web2").request().bytes(), peer).await;
        assert!(matches!(received, Received::Answered(it) if it.outcome() == Outcome::Accepted));
        gate.close().await;
        abandon(Gate::builder(state.path("other")).build(), 0).await;
    };
    let baseline = Baseline::on(&runtime).warm_up(|| runtime.block_on(life()));
    runtime.block_on(life());
    baseline.assert_within(256 * 1024);
    assert!(crate::support::saltgate("fsck", &state).output().unwrap().status.success());
}
