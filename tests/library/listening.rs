//! A gate that owns the request port.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};

use saltgate::Request;
use tokio::task::JoinHandle;

use super::rig::{Host, Session};
use crate::support::{Client, Minion, SelfSigned, State, Wire, pack};

/// Answers with the sender's id and the size of its load.
fn serve(host: &Host) -> (SocketAddr, JoinHandle<()>) {
    let (gate, listener) = (host.gate.clone(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = listener.local_addr().unwrap();
    let handler = |request: Request| async move {
        assert_ne!(request.command(), "panic", "injected fault");
        if request.command() == "hang" {
            std::future::pending::<()>().await;
        }
        let answer = format!("{} {} MB", request.id(), request.load().len() / 1_000_000);
        request.reply(&pack(&answer.into())).await.ok()
    };
    (address, host.runtime.spawn(async move { gate.serve(listener, handler).await.unwrap() }))
}

fn sign_in(address: SocketAddr) -> Session<'static> {
    Session::new(Minion::new("web1").sign_in(address).grant(), Minion::new("web1"))
}

#[test]
fn on_each_transport_the_handler_gets_only_what_is_believed() {
    let host = Host::open();
    let (address, _) = serve(&host);
    for wire in Wire::ALL {
        let (mut client, minion) = (Client::connect(address, wire), Minion::new("web1"));
        let web1 = Session::new(minion.request().send_on(&mut client).grant(), minion);
        let ask = web1.ask("_return").set("return", vec![0_u8; 2_000_000]);
        let bytes = ask.bytes();
        assert_eq!(ask.read(&client.exchange(&bytes)), "web1 2 MB".into());
        assert_eq!(client.exchange(&bytes), "bad load".into());
    }
}

#[test]
fn the_settings_tls_holds_on_the_port() {
    let state = State::new("");
    let certificate = SelfSigned::install(&state);
    let [certfile, keyfile] = ["server.crt", "server.key"].map(|name| state.path(name));
    let tls = format!("[tls]\ncertfile = {certfile:?}\nkeyfile = {keyfile:?}\nallow_plain = false");
    let host = Host::on(state, |gate| gate.auto_accept(true).settings(tls));
    let (address, _) = serve(&host);
    let mut client = Client::over(certificate.connect(address).unwrap(), Wire::Tcp).unwrap();
    assert!(Minion::new("web1").request().send_on(&mut client).is_accepted());
    assert!(Client::over(Client::socket(address).unwrap(), Wire::ZeroMq).is_err());
}

#[test]
fn a_panic_in_the_handler_costs_one_connection() {
    let host = Host::open();
    let (address, _) = serve(&host);
    let web1 = sign_in(address);
    let [mut unlucky, mut other] = [(); 2].map(|()| Client::connect(address, Wire::ZeroMq));
    unlucky.send(&web1.ask("panic").bytes()).unwrap();
    assert_eq!(unlucky.stream().read(&mut [0]).unwrap(), 0);
    let ask = web1.ask("_return");
    assert_eq!(ask.read(&other.exchange(&ask.bytes())), "web1 0 MB".into());
}

#[test]
fn dropping_the_future_closes_every_connection_and_lets_the_gate_go() {
    let host = Host::open();
    let (address, serving) = serve(&host);
    let (web1, mut events) = (sign_in(address), host.events());
    let [mut idle, mut busy] = [Wire::ZeroMq, Wire::Tcp].map(|wire| Client::connect(address, wire));
    let ask = web1.ask("_return");
    busy.send(&web1.ask("hang").bytes()).unwrap();
    ask.read(&busy.exchange(&ask.bytes()));
    serving.abort();
    for client in [&mut idle, &mut busy] {
        assert_eq!(client.stream().read(&mut [0]).unwrap(), 0);
    }
    let Host { gate, runtime, state: _state } = host;
    let closing = async { tokio::time::timeout(crate::support::PATIENCE, gate.close()).await };
    runtime.block_on(closing).unwrap();
    assert_eq!(runtime.block_on(events.next()), None);
}

crate::support::also_on_postgres![on_each_transport_the_handler_gets_only_what_is_believed,];
