//! Which requests are believed, and who can read their replies.

use std::time::Duration;

use rmpv::Value;
use saltgate::{ErrorKind, Event, Outcome, Peer, Received, Refusal, Transport};

use super::rig::{Ask, Host, decrypt, id, map, now, unpack};
use crate::front::mock::{clear, encrypt, token};
use crate::support::{Key, Minion, pack, saltgate};

#[test]
fn a_request_names_its_sender_and_its_reply_is_for_it_alone() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    for (transport, marker) in [(Transport::ZeroMq, 0xda), (Transport::Tcp, 0xc4)] {
        let ask = web1.ask("_return").set("return", "a secret");
        let peer = Peer::new("::ffff:127.0.0.9".parse().unwrap(), transport);
        let Received::Request(request) = host.wait(host.receive(&ask.bytes(), peer)) else {
            panic!("not believed");
        };
        assert_eq!((request.id(), request.command()), (&id("web1"), "_return"));
        assert_eq!(request.address().to_string(), "127.0.0.9");
        assert!(!format!("{request:?}").contains("secret"));
        let load = unpack(request.load());
        let names: Vec<_> = load.as_map().unwrap().iter().flat_map(|(n, _)| n.as_str()).collect();
        assert_eq!(names, ["cmd", "id", "return", "ts"]);
        assert_eq!(load["return"].as_str(), Some("a secret"));

        let reply = host.wait(request.reply(&pack(&"thanks".into()))).unwrap().into_bytes();
        assert_eq!((reply[0], ask.read(&unpack(&reply))), (marker, "thanks".into()));
        assert_eq!(decrypt(&web1.grant.aes, &unpack(&reply)), None);
    }
}

#[test]
fn pillar_is_signed_for_its_nonce_and_encrypted_to_the_minions_own_key() {
    let host = Host::open();
    for sha224 in [false, true] {
        let web1 = host.admit(Minion { sha224, ..Minion::new("web1") });
        let (ask, minion) = (web1.ask("_pillar"), &web1.minion);
        let pillar = Value::Map((0..300).map(|n| (n.into(), "secret".into())).collect());
        let reply = host.wait(host.opened(&ask.bytes()).reply(&pack(&pillar))).unwrap();
        let reply = unpack(&reply.into_bytes());
        assert_eq!(decrypt(&web1.grant.session, &reply["pillar"]), None);
        let signed = unpack(&decrypt(&minion.decrypt(&reply["key"]), &reply["pillar"]).unwrap());
        let [data, signature] = ["data", "sig"].map(|name| signed[name].as_slice().unwrap());
        assert!(minion.verifies(&minion.master, data, signature));
        let data = unpack(data);
        assert_eq!((&data["pillar"], &data["key"]), (&pillar, &reply["key"]));
        assert_eq!(data["nonce"].as_str(), Some(&*ask.nonce));
    }
}

#[test]
fn an_answer_that_a_minion_could_not_read_is_an_error() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    let cases: [(&str, &[u8]); 4] =
        [("_return", b""), ("_return", b"\xc0\xc0"), ("_pillar", b"\xc0"), ("_pillar", b"\x81")];
    for (command, answer) in cases {
        let reply = host.wait(host.opened(&web1.ask(command).bytes()).reply(answer));
        assert_eq!(reply.unwrap_err().kind(), ErrorKind::Invalid);
    }
}

#[test]
fn a_forged_request_is_refused() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    let ask = web1.ask("_pillar");
    let ciphertext = ask.ciphertext();
    for place in [0, 16, ciphertext.len() - 33, ciphertext.len() - 1] {
        let mut changed = ciphertext.clone();
        changed[place] ^= 1;
        host.assert_refuses(&ask.around(changed), Refusal::WrongKey);
    }
    for length in [0, 31, 32, 48, ciphertext.len() - 16] {
        host.assert_refuses(&ask.around(&ciphertext[..length]), Refusal::WrongKey);
    }
    host.assert_refuses(&ask.around(Value::Map(ask.load.clone())), Refusal::Malformed);
    // None of them spent the nonce.
    host.opened(&ask.around(ciphertext));
}

#[test]
fn a_reply_cannot_be_sent_back_as_a_request() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    let (ask, echo) = (web1.ask("echo"), pack(&Value::Map(web1.ask("_return").load)));
    let reply = host.wait(host.opened(&ask.bytes()).reply(&echo)).unwrap().into_bytes();
    host.assert_refuses(&ask.around(unpack(&reply).as_slice().unwrap()), Refusal::Malformed);
}

#[test]
fn one_minion_cannot_speak_for_another() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    let thief = host.admit(Minion::with_key("thief", Key::nth(1)));
    // Even with the victim's `tok`, which a greeting shows to the whole fleet.
    let stolen = thief.ask("_pillar").set("id", "web1").set("tok", web1.token.clone());
    host.assert_refuses(&stolen.bytes(), Refusal::IdMismatch);
    let stolen = stolen.outside("id", "web1");
    host.assert_refuses(&stolen.bytes(), Refusal::WrongKey);
    let shared = Ask { key: thief.grant.aes.clone(), ..stolen };
    host.assert_refuses(&shared.bytes(), Refusal::WrongKey);
    for version in [0, 2] {
        host.assert_refuses(
            &shared.clone().outside("version", version).bytes(),
            Refusal::OldProtocol,
        );
    }
    host.assert_refuses(&thief.ask("_pillar").without("id").bytes(), Refusal::IdMismatch);
    let mut twice = thief.ask("_pillar");
    twice.load.push(("id".into(), "web1".into()));
    host.assert_refuses(&twice.bytes(), Refusal::Malformed);
}

#[test]
fn a_missing_or_foreign_tok_is_refused_also_after_a_good_one() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    for _ in 0..2 {
        host.assert_refuses(&web1.ask("_return").without("tok").bytes(), Refusal::WrongTok);
        for tok in [token(Key::nth(1)).into(), Value::Nil, "".into(), vec![0_u8; 256].into()] {
            host.assert_refuses(&web1.ask("_return").set("tok", tok).bytes(), Refusal::WrongTok);
        }
        host.opened(&web1.ask("_return").bytes());
    }
}

#[test]
fn a_replayed_request_is_refused() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    let ask = web1.ask("_return");
    let bytes = ask.bytes();
    host.opened(&bytes);
    (0..200).for_each(|_| drop(host.opened(&web1.ask("_return").bytes())));
    host.admit(Minion::new("web1"));
    host.assert_refuses(&bytes, Refusal::Replayed);
    host.assert_refuses(&ask.set("ts", now() + 1).bytes(), Refusal::Replayed);
}

#[test]
fn a_pillar_request_may_repeat_its_nonce_but_not_its_ciphertext() {
    let host = Host::open();
    let ask = host.admit(Minion::new("web1")).ask("_pillar");
    let ciphertext = ask.ciphertext();
    host.opened(&ask.around(&*ciphertext));
    let reworded = ask.clone().outside("sig_algo", "PKCS1v15-SHA224");
    host.assert_refuses(&reworded.around(ciphertext), Refusal::Replayed);
    host.opened(&ask.bytes());
}

#[test]
fn of_one_request_sent_many_times_at_once_one_is_believed() {
    let host = Host::open();
    let bytes = host.admit(Minion::new("web1")).ask("_return").bytes();
    let is_believed =
        || matches!(host.wait(host.receive(&bytes, super::rig::peer())), Received::Request(_));
    let believed = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(is_believed)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(believed.into_iter().filter(|&it| it).count(), 1);
}

#[test]
fn a_request_from_before_a_restart_is_refused() {
    let host = Host::open();
    let bytes = host.admit(Minion::new("web1")).ask("_return").bytes();
    let Host { gate, runtime, state } = host;
    runtime.block_on(gate.close());
    Host::on(state, |builder| builder).assert_refuses(&bytes, Refusal::WrongKey);
}

#[test]
fn a_request_that_is_too_old_or_too_new_is_refused() {
    let short = Host::with(|gate| gate.auto_accept(true).max_request_age(Duration::from_secs(100)));
    for (host, age) in [(Host::open(), 300), (short, 100)] {
        let web1 = host.admit(Minion::new("web1"));
        let at = |time: i64| web1.ask("_return").set("ts", time).bytes();
        for time in [now() - age - 30, now() + age + 30, 0, i64::MIN, i64::MAX] {
            host.assert_refuses(&at(time), Refusal::Stale);
        }
        host.opened(&at(now() + age - 30));
        host.opened(&at(now() - age + 30));
    }
}

#[test]
fn a_request_with_a_field_missing_or_odd_is_refused() {
    let host = Host::open();
    let ask = host.admit(Minion::new("web1")).ask("_return");
    let mut cases = Vec::from(["cmd", "nonce", "ts"].map(|name| ask.clone().without(name)));
    let odd: [(&str, Value); 6] = [
        ("cmd", vec![0xff_u8].into()),
        ("nonce", "abc".into()),
        ("nonce", "g".repeat(32).into()),
        ("ts", "1".into()),
        ("ts", f64::NAN.into()),
        ("ts", u64::MAX.into()),
    ];
    cases.extend(odd.map(|(name, value)| ask.clone().set(name, value)));
    let outside = [("id", "../web1"), ("version", "3"), ("enc_algo", "x"), ("sig_algo", "x")];
    cases.extend(outside.map(|(name, value)| ask.clone().outside(name, value)));
    cases.iter().for_each(|case| host.assert_refuses(&case.bytes(), Refusal::Malformed));
    host.assert_refuses(&ask.around(encrypt(&ask.key, b"\x90")), Refusal::Malformed);
}

#[test]
fn of_the_clear_commands_only_ping_is_answered_and_none_reaches_the_host() {
    let host = Host::open();
    let mut events = host.events();
    for command in ["publish", "wheel", "runner", "_prep_auth_info", "_pillar"] {
        host.assert_refuses(&clear(command), Refusal::ClearText);
    }
    let pong = pack(&map([("cmd", "ping".into())]));
    assert_eq!(host.answer(&clear("ping")), (Outcome::Ping, Some(pong)));
    let Some(Event::Unopened { refusal, address, .. }) = host.wait(events.next()) else {
        panic!("no such event");
    };
    assert_eq!((refusal, &*address.to_string()), (Refusal::ClearText, "127.0.0.7"));
}

#[test]
fn a_revoked_minion_is_refused_at_once_and_gets_no_reply_that_was_under_way() {
    let host = Host::open();
    let revocations: [&dyn Fn(&str); 4] = [
        &|name| host.wait(host.delete_key(&id(name))).unwrap(),
        &|name| host.wait(host.reject_key(&id(name))).unwrap(),
        &|name| drop(saltgate("key", &host.state).args(["-y", "-d", name]).output().unwrap()),
        &|name| {
            let pending = host.state.put_key("pending", name, "");
            std::fs::rename(host.state.key_path("accepted", name), pending).unwrap();
        },
    ];
    for (number, revoke) in revocations.into_iter().enumerate() {
        let minion = host.admit(Minion::new(&format!("web{number}")));
        let under_way = ["_pillar", "_file_list"].map(|cmd| host.opened(&minion.ask(cmd).bytes()));
        revoke(&minion.minion.id);
        host.assert_refuses(&minion.ask("_return").bytes(), Refusal::NotAccepted);
        for request in under_way {
            assert_eq!(host.wait(request.reply(b"\x80")).unwrap_err().kind(), ErrorKind::NotFound);
        }
    }
}

#[test]
fn the_last_holder_of_an_id_is_refused_once_another_key_has_it() {
    let host = Host::open();
    let old = host.admit(Minion::new("web1"));
    let under_way = host.opened(&old.ask("_pillar").bytes());
    host.wait(host.delete_key(&id("web1"))).unwrap();
    let new = host.admit(Minion::with_key("web1", Key::nth(1)));
    host.assert_refuses(&old.ask("_return").bytes(), Refusal::WrongKey);
    host.assert_refuses(&new.ask("_return").set("tok", old.token).bytes(), Refusal::WrongTok);
    assert_eq!(host.wait(under_way.reply(b"\x80")).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_damaged_key_file_means_silence() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    host.opened(&web1.ask("_return").bytes());
    host.state.put_key("accepted", "web1", "damaged");
    let silence = (Outcome::Unopened(Refusal::Unavailable), None);
    assert_eq!(host.answer(&web1.ask("_return").bytes()), silence);
}

crate::support::also_on_postgres![
    a_request_names_its_sender_and_its_reply_is_for_it_alone,
    a_replayed_request_is_refused,
    a_pillar_request_may_repeat_its_nonce_but_not_its_ciphertext,
    the_last_holder_of_an_id_is_refused_once_another_key_has_it,
];
