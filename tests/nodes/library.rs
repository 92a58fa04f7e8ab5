//! Gates inside several hosts.

use saltgate::{ErrorKind, Event, Gate, Outcome, Received, Refusal};

use super::TRUST;
use crate::library::rig::{Host, id, peer, unpack};
use crate::support::{Database, Minion, State, pack};

fn host(url: String) -> Host {
    Host::with(|gate| gate.store(url).auto_accept(true))
}

#[test]
fn any_gate_opens_a_request_and_only_one_does_even_after_a_restart() {
    let database = Database::fresh();
    let [one, other] = [(); 2].map(|()| host(database.url()));
    let session = one.admit(Minion::new("web1"));
    let ask = session.ask("_return");
    let bytes = ask.bytes();
    let reply = other.wait(other.opened(&bytes).reply(&pack(&7.into()))).unwrap();
    assert_eq!(ask.read(&unpack(&reply.into_bytes())), 7.into());
    one.assert_refuses(&bytes, Refusal::Replayed);
    drop(other);
    let other = host(database.url());
    other.assert_refuses(&bytes, Refusal::Replayed);

    for _ in 0..20 {
        let bytes = session.ask("_return").bytes();
        let both =
            async { tokio::join!(one.receive(&bytes, peer()), other.receive(&bytes, peer())) };
        let answers = <[_; 2]>::from(one.wait(both));
        assert_eq!(answers.iter().filter(|it| matches!(it, Received::Request(_))).count(), 1);
    }
    database.sql("UPDATE saltgate.requests SET expires = now()");
    (0..11).for_each(|_| drop(one.opened(&session.ask("_return").bytes())));
    assert_eq!(database.sql("SELECT count(*) FROM saltgate.requests"), "11");
}

#[test]
fn a_revocation_on_one_gate_is_an_event_on_another_and_holds_for_its_next_job() {
    let database = Database::fresh();
    let [one, other] = [(); 2].map(|()| host(database.url()));
    let (session, mut events) = (other.admit(Minion::new("web1")), other.events());
    one.wait(one.delete_key(&id("web1"))).unwrap();
    other.wait(other.publication(b"\x80")).unwrap();
    assert_ne!(other.admit(Minion::new("web2")).grant.aes, session.grant.aes);
    other.assert_refuses(&session.ask("_return").bytes(), Refusal::NotAccepted);
    let revoked = |event| if let Event::Revocation { id, .. } = event { Some(id) } else { None };
    assert_eq!(other.next(&mut events, revoked), id("web1"));
}

#[test]
fn a_gate_without_its_database_opens_publishes_and_changes_nothing() {
    let database = Database::fresh();
    let link = database.link();
    let host = host(database.url_at(link.address));
    let session = host.admit(Minion::new("web1"));
    link.cut();
    let unopened = (Outcome::Unopened(Refusal::Unavailable), None);
    assert_eq!(host.answer(&session.ask("_return").bytes()), unopened);
    std::thread::sleep(TRUST);
    assert_eq!(host.outcome(&session.minion), Outcome::Retry);
    let failures = [
        host.wait(host.publication(b"\x80")).map(drop),
        host.wait(host.rotate()),
        host.wait(host.delete_key(&id("web1"))),
    ];
    assert_eq!(failures.map(|failure| failure.unwrap_err().kind()), [ErrorKind::Unavailable; 3]);
    let wrong = host.wait(Gate::builder(State::empty().dir()).store("mysql://db").build());
    assert_eq!(wrong.unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_closed_gate_leaves_no_connection() {
    let database = Database::fresh();
    let link = database.link();
    let Host { gate, runtime, state: _state } = host(database.url_at(link.address));
    assert!(link.connections() > 0);
    runtime.block_on(gate.close());
    crate::support::wait_until("its connections to close", || link.connections() == 0);
}

#[test]
fn a_request_whose_sender_is_revoked_while_it_is_recorded_is_refused() {
    let database = Database::fresh();
    let host = host(database.url());
    let session = host.admit(Minion::new("web1"));
    database.sql(
        "CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM pg_sleep(2.5); RETURN NULL; END $$;
        CREATE TRIGGER slow BEFORE INSERT ON saltgate.requests EXECUTE FUNCTION dawdle()",
    );
    std::thread::scope(|scope| {
        scope.spawn(|| host.assert_refuses(&session.ask("_return").bytes(), Refusal::NotAccepted));
        let is_asleep = "SELECT count(*) FROM pg_stat_activity
            WHERE wait_event = 'PgSleep' AND datname = current_database()";
        crate::support::wait_until("the request", || database.sql(is_asleep) == "1");
        host.wait(host.delete_key(&id("web1"))).unwrap();
    });
}
