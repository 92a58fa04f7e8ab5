//! The sign-in exchange: transports, versions, algorithms and what an accepted minion is given.

use rmpv::Value;

use crate::support::{Client, Daemon, Key, Minion, Reply, State, Wire};

#[test]
fn every_version_and_algorithm_signs_in_on_every_transport() {
    for backend in ["auto", "aws-lc", "portable"] {
        let settings = "auto_accept = true\nminimum_auth_version = 0\npublish_port = 7505";
        let state = State::new(&format!("{settings}\nrsa_backend = '{backend}'"));
        let daemon = Daemon::start(&state);
        let first = Minion::new("web1").sign_in(daemon.address).grant();
        assert!(first.token_returned);
        assert_eq!((first.publish_port, &first.pub_sig), (7505, &None));
        assert_eq!(first.pub_key, Key::master().public_pem.trim_end());
        for wire in Wire::ALL {
            let mut client = Client::connect(daemon.address, wire);
            for (version, sha224) in
                [(0, false), (1, false), (2, false), (2, true), (3, true), (9, false)]
            {
                let minion = Minion { version, sha224, ..Minion::new("web1") };
                assert_eq!(
                    minion.request().send_on(&mut client).grant(),
                    first,
                    "{wire:?} {version}"
                );
            }
        }
    }
}

#[test]
fn minions_share_the_publish_key_and_not_their_session_keys() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let [a, b] = ["a", "b"].map(|id| Minion::new(id).sign_in(daemon.address).grant());
    assert_eq!(a.aes, b.aes);
    assert_ne!(a.session, b.session);
    assert_ne!(a.session, a.aes);
}

#[test]
fn binary_fields_are_str_on_zeromq_and_websocket_and_bin_on_tcp() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    for wire in Wire::ALL {
        let reply =
            Client::connect(daemon.address, wire).exchange(&Minion::new("a").request().bytes());
        assert_eq!(matches!(reply["sig"], Value::Binary(_)), wire == Wire::Tcp, "{wire:?}");
    }
}

#[test]
fn old_minions_get_unsigned_refusals() {
    let state = State::new("minimum_auth_version = 0");
    let daemon = Daemon::start(&state);
    let old = |key| Minion { version: 0, ..Minion::with_key("web1", Key::nth(key)) };
    assert_eq!(old(0).sign_in(daemon.address), Reply::Pending);
    assert_eq!(old(1).sign_in(daemon.address), Reply::Refused);
}

#[test]
fn an_absent_low_or_ill_typed_version_is_refused_by_default() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let versions =
        [Value::from(2), 0.into(), (-1).into(), "3".into(), 3.0.into(), true.into(), Value::Nil];
    for version in versions.into_iter().map(Some).chain([None]) {
        let mut request = Minion::new("web1").request();
        request.envelope.retain(|(key, _)| key.as_str() != Some("version"));
        request.envelope.extend(version.clone().map(|version| ("version".into(), version)));
        assert_eq!(request.send_to(daemon.address), Reply::bad_load(), "{version:?}");
    }
    assert_eq!(state.keys(), [""; 0]);
    daemon.logged(&["too_old", "web1", "minimum_auth_version"]);
}

#[test]
fn an_unknown_algorithm_is_named_and_stores_nothing() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    for (field, ret) in [("enc_algo", "bad enc algo"), ("sig_algo", "bad sig algo")] {
        let reply = Minion::new("web1").request().set(field, "MD5").send_to(daemon.address);
        assert_eq!(reply, Reply::Ret(ret.into()));
    }
    assert_eq!(state.keys(), [""; 0]);
}

#[test]
fn every_token_that_cannot_be_returned_looks_alike() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let without =
        Minion { with_token: false, ..Minion::new("web1") }.sign_in(daemon.address).grant();
    assert!(!without.token_returned);
    // Too short, too long, above the modulus, zero, and bad padding.
    for token in [vec![1; 255], vec![1; 257], vec![0xff; 256], vec![0; 256], vec![1; 256]] {
        let reply = Minion::new("web1").request().set("token", token).send_to(daemon.address);
        assert_eq!(reply.grant(), without);
    }
    daemon.logged(&["web1", "token did not decrypt"]);
}

#[test]
fn a_repeated_request_changes_nothing() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let request = Minion::new("web1").request();
    let first = request.send_to(daemon.address);
    let written =
        || std::fs::metadata(state.key_path("accepted", "web1")).unwrap().modified().unwrap();
    let before = written();
    assert_eq!(request.send_to(daemon.address).grant(), first.grant());
    assert_eq!((state.keys(), written()), (vec!["accepted/web1".into()], before));
}

#[test]
fn one_id_and_key_at_two_addresses_signs_in_and_is_flagged() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    for source in [[127, 0, 0, 1], [127, 0, 0, 2]] {
        assert!(!daemon.log().contains("clone"));
        let mut client = Client::connect_from(source.into(), daemon.address, Wire::Tcp);
        assert!(Minion::new("web1").request().send_on(&mut client).is_accepted());
    }
    daemon.logged(&["likely clone", "web1", "127.0.0.1", "127.0.0.2"]);
}

#[test]
fn ipv4_and_ipv6_are_served_side_by_side() {
    let state = State::new("auto_accept = true");
    let daemon =
        Daemon::try_start(&state, |command| _ = command.args(["--listen", "[::1]:0"])).unwrap();
    daemon.logged(&["listening", "[::1]"]);
    let addresses = daemon.addresses("listening");
    assert_eq!(addresses.len(), 2);
    assert!(
        addresses.into_iter().all(|address| Minion::new("web1").sign_in(address).is_accepted())
    );
}
