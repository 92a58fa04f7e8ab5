//! An I/O thread reads no file, so a read that hangs holds up only its own request.

use std::net::TcpListener;
use std::sync::Arc;

use rmpv::Value;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Step;

use crate::support::{Client, Embedded, Minion, State, Turnstile, Wire, pack};

#[test]
fn a_key_file_that_hangs_holds_up_no_other_connection() {
    let [slow, known] = ["slow", "known"].map(Minion::new);
    let fields: [(&str, Value); 4] = [
        ("enc", "aes".into()),
        ("load", vec![0_u8; 96].into()),
        ("version", 3.into()),
        ("id", "slow".into()),
    ];
    let relayed = pack(&Value::Map(fields.map(|(name, value)| (name.into(), value)).into()));
    for request in [slow.request().bytes(), relayed] {
        let master = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State::in_memory(&format!("upstream = '{}'", master.local_addr().unwrap()));
        for minion in [&slow, &known] {
            state.put_key("accepted", &minion.id, &minion.key.public_pem);
        }
        let turnstile = Arc::<Turnstile>::default();
        let held = Arc::clone(&turnstile);
        let disk = move |step: Step<'_>| {
            if matches!(step, Step::Read(path) if path.ends_with("/slow")) {
                held.pass();
            }
            Ok(())
        };
        // It has one I/O thread.
        let server = Embedded::start(
            &state,
            TestHooks { disk: Some(Arc::new(disk)), ..TestHooks::default() },
        );
        let mut client = Client::connect(server.address, Wire::WebSocket);
        let hanging = turnstile.catch(|| client.send(&request).unwrap());
        assert!(known.sign_in(server.address).is_accepted());
        drop(hanging);
        client.receive().unwrap();
    }
}
