//! Publications, greetings and rotation.

use rmpv::Value;
use saltgate::{ErrorKind, Event, Refusal, Transport};
use saltgate_core::state::Disk;

use super::rig::{Host, Session, decrypt, id, map, unpack};
use crate::front::mock::encrypt;
use crate::support::{Key, Minion, pack, saltgate};

fn publish(host: &Host) -> Value {
    let job = pack(&map([("fun", "test.ping".into())]));
    unpack(&host.wait(host.publication(&job)).unwrap().to_bytes(Transport::ZeroMq))
}

fn reads(session: &Session<'_>, publication: &Value) -> bool {
    decrypt(&session.grant.aes, &publication["load"]).is_some()
}

fn greeting(key: &[u8], id: &str, token: &[u8]) -> Vec<u8> {
    let load = encrypt(key, &pack(&map([("id", id.into()), ("tok", token.into())])));
    let body = map([("enc", "aes".into()), ("load", load.into()), ("version", 3.into())]);
    pack(&map([("head", map([])), ("body", body)]))
}

#[test]
fn publications_are_signed_and_numbered() {
    let host = Host::open();
    let web1 = host.admit(Minion { sha224: true, ..Minion::new("web1") });
    for serial in 1..=2 {
        let publication = publish(&host);
        let job = unpack(&decrypt(&web1.grant.aes, &publication["load"]).unwrap());
        assert_eq!(job, map([("fun", "test.ping".into()), ("serial", serial.into())]));
        let [load, signature] = ["load", "sig"].map(|name| publication[name].as_slice().unwrap());
        assert_eq!(publication["sig_algo"].as_str(), Some("PKCS1v15-SHA224"));
        assert!(web1.minion.verifies(&web1.minion.master, load, signature));
    }
    for job in [&b""[..], b"\x90", b"\x80\x80", b"\x81\xa6serial\x01"] {
        assert_eq!(host.wait(host.publication(job)).unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(host.wait(host.publication(b"\x80")).unwrap().serial(), 3);
}

#[test]
fn no_revoked_minion_reads_the_next_job_even_while_rotations_are_merged() {
    let host = Host::with(|gate| gate.auto_accept(true).settings("rotation_merge_seconds = 3600"));
    let command = |name: &str| {
        assert!(
            saltgate("key", &host.state)
                .args(["-y", "-d", name])
                .output()
                .unwrap()
                .status
                .success()
        );
    };
    let revocations: [&dyn Fn(&str); 3] =
        [&command, &|name| host.wait(host.delete_key(&id(name))).unwrap(), &|name| {
            host.wait(host.reject_key(&id(name))).unwrap()
        }];
    let round = |name: &str, revoke: &dyn Fn(&str)| {
        let leaver = host.admit(Minion::new(name));
        assert!(reads(&leaver, &publish(&host)));
        revoke(name);
        let next = publish(&host);
        assert!(!reads(&leaver, &next), "{name}");
        assert!(reads(&host.admit(Minion::new("stays")), &next), "{name}");
    };
    for (number, revoke) in revocations.into_iter().cycle().take(6).enumerate() {
        round(&format!("web{number}"), revoke);
    }
    // Nor while another command is still at work.
    let (disk, beside) = (Disk::open_state(&host.state.dir()).unwrap(), std::cell::OnceCell::new());
    round("last", &|name| {
        beside.set(disk.request_rotation().unwrap()).unwrap();
        command(name);
    });
}

#[test]
fn rotating_changes_the_publish_key_and_no_session() {
    let host = Host::with(|gate| gate.auto_accept(true).settings("rotate_aes_key = false"));
    let before = host.admit(Minion::new("web1"));
    host.wait(host.rotate()).unwrap();
    let (next, after) = (publish(&host), host.admit(Minion::new("web1")));
    assert!(!reads(&before, &next) && reads(&after, &next));
    host.opened(&before.ask("_return").bytes());
}

#[test]
fn the_gate_rotates_by_itself() {
    let host = Host::with(|gate| gate.settings("publish_session = 1"));
    assert!(matches!(host.wait(host.events().next()), Some(Event::Rotation { .. })));
}

#[test]
fn a_greeting_names_its_minion_and_a_forged_or_foreign_one_is_refused() {
    let host = Host::open();
    let web1 = host.admit(Minion::new("web1"));
    let thief = host.admit(Minion::with_key("thief", Key::nth(1)));
    let (key, check) = (&web1.grant.aes, |frame: &[u8]| host.wait(host.check_greeting(frame)));
    let good = greeting(key, "web1", &web1.token);
    assert_eq!(check(&good), Ok(id("web1")));
    let cases = [
        (greeting(key, "web1", &thief.token), Refusal::WrongTok),
        (greeting(key, "web1", b""), Refusal::WrongTok),
        (greeting(key, "nobody", &web1.token), Refusal::NotAccepted),
        (greeting(&web1.grant.session, "web1", &web1.token), Refusal::WrongKey),
        (greeting(key, "../web1", &web1.token), Refusal::Malformed),
        (greeting(key, "web1", &[0; 8192]), Refusal::Malformed),
        (good[..good.len() - 1].into(), Refusal::Malformed),
    ];
    cases.iter().for_each(|(frame, refusal)| assert_eq!(check(frame), Err(*refusal)));
    host.wait(host.rotate()).unwrap();
    assert_eq!(check(&good), Err(Refusal::WrongKey));
}

crate::support::also_on_postgres![
    no_revoked_minion_reads_the_next_job_even_while_rotations_are_merged,
    rotating_changes_the_publish_key_and_no_session,
    a_greeting_names_its_minion_and_a_forged_or_foreign_one_is_refused,
];
