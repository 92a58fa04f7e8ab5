//! Key management, and its events.

use saltgate::KeyState::{self, Accepted, Denied, Pending, Rejected};
use saltgate::{Error, ErrorKind, Event, Outcome};

use super::rig::{Host, id};
use crate::support::{Key, Minion, pem_with, saltgate};

fn read(host: &Host, name: &str, state: KeyState) -> saltgate::Key {
    host.wait(host.key(&id(name), state)).unwrap().unwrap()
}

fn fault(host: &Host, call: impl Future<Output = Result<(), Error>>) -> ErrorKind {
    host.wait(call).unwrap_err().kind()
}

#[test]
fn a_key_goes_from_pending_to_accepted_to_rejected_to_gone_with_an_event_for_each() {
    let host = Host::with(|gate| gate);
    let (mut events, minion, name) = (host.events(), Minion::new("a*,b"), id("a*,b"));
    assert_eq!(host.outcome(&minion), Outcome::Pending);
    assert_eq!(host.outcome(&Minion::new("ab")), Outcome::Pending);
    assert_eq!(host.wait(host.list_keys(Pending)).unwrap(), [name.clone(), id("ab")]);
    let key = read(&host, "a*,b", Pending);
    assert_eq!((key.id(), key.state(), key.pem()), (&name, Pending, &*minion.key.public_pem));
    let printed = saltgate("key", &host.state).arg("-F").output().unwrap().stdout;
    let printed = String::from_utf8(printed).unwrap();
    assert!(printed.contains(&format!("a*,b:  {}\n", key.fingerprint())), "{printed}");
    assert!(printed.contains(&format!("master.pub:  {}\n", host.master_fingerprint())));

    (0..2).for_each(|_| host.wait(host.accept_key(&key)).unwrap());
    assert_eq!(host.outcome(&minion), Outcome::Accepted);
    (0..2).for_each(|_| host.wait(host.reject_key(&name)).unwrap());
    assert_eq!(host.outcome(&minion), Outcome::Rejected);
    host.wait(host.delete_key(&name)).unwrap();
    assert_eq!(host.state.keys(), ["pending/ab"]);
    assert_eq!(host.wait(host.key(&name, Rejected)).unwrap(), None);
    assert_eq!(fault(&host, host.delete_key(&name)), ErrorKind::NotFound);
    assert_eq!(fault(&host, host.reject_key(&name)), ErrorKind::NotFound);

    let story = [(); 7].map(|()| {
        host.next(&mut events, |event| match event {
            Event::Key { id, state, .. } if id == name => Some(format!("{state:?}")),
            Event::Revocation { id, .. } if id == name => Some("revoked".into()),
            Event::SignIn { id: Some(id), outcome, .. } if id == name => {
                Some(format!("told {outcome:?}"))
            }
            _ => None,
        })
    });
    let expected =
        "Pending, told Pending, Accepted, told Accepted, revoked, Rejected, told Rejected";
    assert_eq!(story.join(", "), expected);
}

#[test]
fn only_the_key_that_was_read_is_accepted() {
    let host = Host::with(|gate| gate);
    host.outcome(&Minion::new("web1"));
    let checked = read(&host, "web1", Pending);
    host.wait(host.delete_key(&id("web1"))).unwrap();
    host.outcome(&Minion::with_key("web1", Key::nth(1)));
    assert_eq!(fault(&host, host.accept_key(&checked)), ErrorKind::NotFound);
    assert_eq!(host.state.keys(), ["pending/web1"]);
}

#[test]
fn accepting_a_denied_key_revokes_the_one_before_but_does_not_get_past_a_rejection() {
    let host = Host::open();
    let [old, new] = [0, 1].map(|number| Minion::with_key("web1", Key::nth(number)));
    let before = host.admit(old.clone());
    assert_eq!(host.outcome(&new), Outcome::Denied);
    let mut events = host.events();
    host.wait(host.accept_key(&read(&host, "web1", Denied))).unwrap();
    assert!(matches!(host.wait(events.next()), Some(Event::Revocation { .. })));
    assert_ne!(host.admit(new).grant.aes, before.grant.aes);

    assert_eq!(host.outcome(&old), Outcome::Denied);
    host.wait(host.reject_key(&id("web1"))).unwrap();
    assert_eq!(fault(&host, host.accept_key(&read(&host, "web1", Denied))), ErrorKind::Conflict);
}

#[test]
fn a_key_can_be_added_ahead_of_its_minion_but_never_over_another() {
    let host = Host::with(|gate| gate);
    let [first, second] = [0, 1].map(|number| &Key::nth(number).public_pem);
    host.wait(host.add_key(&id("web1"), &format!("# note\n{first}"))).unwrap();
    assert_eq!(&host.state.key_text("accepted", "web1"), first);
    assert_eq!(fault(&host, host.add_key(&id("web1"), second)), ErrorKind::Conflict);
    assert_eq!(host.outcome(&Minion::new("web1")), Outcome::Accepted);
    let weak = pem_with(65537, 128);
    for (name, pem) in [("a", ""), ("a", &Key::nth(0).private_pem), ("a", &weak), (".a", first)] {
        assert_eq!(fault(&host, host.add_key(&id(name), pem)), ErrorKind::Invalid);
    }
    assert_eq!(host.wait(host.list_keys(Accepted)).unwrap(), [id("web1")]);
}

#[test]
fn a_revocation_by_the_command_is_an_event_and_a_slow_reader_is_told_what_it_missed() {
    let host = Host::open();
    host.admit(Minion::new("web1"));
    let mut events = host.events();
    saltgate("key", &host.state).args(["-y", "-d", "web1"]).output().unwrap();
    let Some(Event::Revocation { id: revoked, .. }) = host.wait(events.next()) else {
        panic!("no such event");
    };
    assert_eq!(revoked, id("web1"));
    assert!(matches!(host.wait(events.next()), Some(Event::Rotation { .. })));
    (0..4100).for_each(|_| drop(host.answer(b"junk")));
    assert!(matches!(host.wait(events.next()), Some(Event::Missed { count: 4, .. })));
}

crate::support::also_on_postgres![
    a_key_goes_from_pending_to_accepted_to_rejected_to_gone_with_an_event_for_each,
    only_the_key_that_was_read_is_accepted,
    a_key_can_be_added_ahead_of_its_minion_but_never_over_another,
];
