//! Whom a join token admits.

use std::fs;
use std::sync::Arc;

use parking_lot::Mutex;
use rmpv::Value;
use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Step;

use crate::support::enrolment::{audit, command, offer, send_from, token, tokens};
use crate::support::operator::{fingerprint, key, pem, snapshot, state_with};
use crate::support::{Client, Daemon, Embedded, Minion, Monitor, Reply, State, Wire, wait_until};

#[test]
fn a_token_admits_one_minion_and_repeating_the_sign_in_spends_nothing() {
    let state = State::in_memory(Monitor::SETTING);
    let daemon = Daemon::start(&state);
    let token = token(&state, "--ttl 10m --uses 2");
    assert_eq!(Minion::new("web1").sign_in(daemon.address), Reply::Pending);
    let request = offer("web1", 0, format!("{token}\n"));
    assert!((0..3).all(|_| request.send_to(daemon.address).is_accepted()));
    assert_eq!(tokens(&state)[0]["used"], 1);

    // It resends the token for ever, which must not undo a deletion.
    key(&state, "-d web1 -y").ok();
    assert_eq!(request.send_to(daemon.address), Reply::Pending);
    assert!(offer("web2", 1, &*token).send_to(daemon.address).is_accepted());
    assert_eq!(offer("web3", 1, &*token).send_to(daemon.address), Reply::Pending);
    daemon.logged(&["web3", "is spent"]);
    assert_eq!(state.keys(), ["accepted/web2", "pending/web1", "pending/web3"]);
    let counts = daemon.monitor().scrape();
    let count = |result| counts[&format!("saltgate_join_tokens_total{{result={result}}}")];
    assert_eq!(["admitted", "spent", "unknown"].map(count), [2.0, 2.0, 0.0]);
}

#[test]
fn an_expired_revoked_wrong_or_misplaced_token_leaves_the_key_pending() {
    let state = State::in_memory("");
    let daemon = Daemon::start(&state);
    let (expired, revoked) = (token(&state, "--ttl 1ms"), token(&state, ""));
    let narrow = token(&state, "--id web* --from 10.0.0.0/8,127.0.0.2");
    command(&state, &format!("token revoke {revoked}")).ok();
    let name = tokens(&state)[1]["name"].as_str().unwrap().to_owned();
    for (id, host, token, reason) in [
        ("web1", 2, &*expired, "has expired"),
        ("web2", 2, &revoked, "unknown or revoked"),
        ("web3", 2, &narrow[..narrow.len() - 1], "unknown or revoked"),
        ("web4", 2, &name, "unknown or revoked"),
        ("web5", 2, "../format", "unknown or revoked"),
        ("web6", 3, &narrow, "for other addresses"),
        ("db1", 2, &narrow, "for other ids"),
    ] {
        assert_eq!(send_from(host, &offer(id, 0, token), daemon.address), Reply::Pending, "{id}");
        daemon.logged(&[id, "pending", reason]);
    }
    for odd in [Value::Nil, 7.into(), "".into(), Value::Array(vec![narrow.as_str().into()])] {
        assert_eq!(send_from(2, &offer("web7", 0, odd), daemon.address), Reply::Pending);
    }
    assert!(state.keys().iter().all(|key| key.starts_with("pending/")));
    assert!(send_from(2, &offer("web6", 0, narrow), daemon.address).is_accepted());
}

#[test]
fn a_token_is_spent_even_where_something_else_would_admit_its_minion() {
    let state = State::in_memory("auto_accept = true\n[[rule]]\naction = 'accept'");
    let daemon = Daemon::start(&state);
    assert!(offer("web1", 0, token(&state, "")).send_to(daemon.address).is_accepted());
    assert_eq!(tokens(&state)[0]["state"], "spent");
}

#[test]
fn of_a_hundred_racing_minions_exactly_one_gets_in_even_if_the_daemon_is_killed() {
    for replies_before_the_kill in [100, 0, 1, 30] {
        let state = State::in_memory("");
        let mut daemon = Daemon::start(&state);
        let token = token(&state, "");
        // Each id has rivals with other keys.
        let requests =
            Vec::from_iter((0..100).map(|n| offer(&format!("m{}", n / 2), n % 2, &*token)));
        let race = |daemon: &Daemon, replies| {
            let connect = |_| Client::connect(daemon.address, Wire::Tcp);
            let mut racers = Vec::from_iter(requests.iter().map(connect).zip(&requests));
            racers.iter_mut().for_each(|(client, request)| client.send(&request.bytes()).unwrap());
            let mut won =
                |&n: &usize| requests[n].read(&racers[n].0.receive().unwrap()).is_accepted();
            Vec::from_iter((0..replies).filter(|n| won(n)))
        };
        let early = race(&daemon, replies_before_the_kill);
        drop(daemon);
        daemon = Daemon::start(&state);
        let winners = race(&daemon, 100);
        assert_eq!(winners.len(), 1, "{replies_before_the_kill}");
        assert!(early == winners || (early.is_empty() && replies_before_the_kill < 100));
        assert_eq!(state.keys().iter().filter(|key| key.starts_with("accepted/")).count(), 1);
        assert_eq!(tokens(&state)[0]["used"], 1);
    }
}

#[test]
fn a_token_displaces_only_a_pending_key_or_the_one_it_was_made_to_replace() {
    let stored = [("accepted", "web1"), ("accepted", "web2"), ("pending", "web3")];
    let state = state_with(&stored.map(|(folder, id)| (folder, id, 0)));
    let daemon = Daemon::start(&state);
    let (plain, replacing) = (token(&state, "--id web?"), token(&state, "--replace web1"));
    let exposed = Minion::new("web1").sign_in(daemon.address).grant();
    assert_eq!(offer("web1", 1, &*plain).send_to(daemon.address), Reply::Refused);
    daemon.logged(&["web1", "denied", "not made to replace"]);
    assert_eq!(offer("web2", 1, &*replacing).send_to(daemon.address), Reply::Refused);
    assert!(offer("web3", 1, plain).send_to(daemon.address).is_accepted());
    assert_eq!(offer("web1", 0, &*replacing).send_to(daemon.address).grant().aes, exposed.aes);

    let replace = || offer("web1", 1, &*replacing).send_to(daemon.address).grant();
    let mut fresh = replace();
    // On a database, the rotation follows the change.
    if state.database().is_some() {
        wait_until("the rotation", || replace().aes != exposed.aes);
        fresh = replace();
    }
    assert!(fresh.aes != exposed.aes && fresh.session != exposed.session);
    assert_eq!(Minion::new("web2").sign_in(daemon.address).grant().aes, fresh.aes);
    for rival in [0, 2] {
        assert_eq!(offer("web1", rival, &*replacing).send_to(daemon.address), Reply::Refused);
    }
    assert_eq!(state.key_text("accepted", "web1").trim(), pem(1).trim());
}

#[test]
fn rejections_and_holds_beat_a_token_and_leave_it_unspent() {
    let state = state_with(&[("rejected", "banned", 1), ("accepted", "old2", 1)]);
    state.put_key("accepted", "held2", pem(1));
    state.configure(
        "autoreject_file = 'out'\n[[rule]]\naction = 'hold'\nid = 'held*'\n\
         [[rule]]\naction = 'reject'\nid = 'bad*'",
    );
    state.write("out", "old*\n");
    let daemon = Daemon::start(&state);
    let any = token(&state, "");
    for (id, token, reply) in [
        ("banned", any.clone(), Reply::Refused),
        ("banned", token(&state, "--replace banned"), Reply::Refused),
        ("old1", any.clone(), Reply::Refused),
        ("old2", token(&state, "--replace old2"), Reply::Refused),
        ("bad1", any.clone(), Reply::Refused),
        ("held1", any.clone(), Reply::Pending),
        ("held2", token(&state, "--replace held2"), Reply::Pending),
    ] {
        assert_eq!(offer(id, 0, token).send_to(daemon.address), reply, "{id}");
    }
    state.write("out", "(?i)unusable\n");
    assert_eq!(offer("web1", 0, any).send_to(daemon.address), Reply::Pending);
    assert!(tokens(&state).iter().all(|token| token["used"] == 0));
    assert_eq!(["old2", "held2"].map(|id| state.key_text("accepted", id)), [pem(1); 2]);
}

#[test]
fn a_wrong_token_costs_one_lookup_and_a_known_minions_costs_no_read() {
    let state = state_with(&[("pending", "waiting", 0)]);
    let (good, steps) = (token(&state, ""), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&steps);
    let watcher = move |step: Step<'_>| {
        seen.lock().push(format!("{step:?}"));
        Ok(())
    };
    let server = Embedded::start(
        &state,
        TestHooks { disk: Some(Arc::new(watcher)), ..TestHooks::default() },
    );
    let steps_of = |id, token: &str| {
        offer(id, 0, token).send_to(server.address);
        steps.lock().clear();
        offer(id, 0, token).send_to(server.address);
        Vec::from_iter(steps.lock().drain(..).filter(|step| !step.starts_with("Read(\"keys")))
    };
    let wrong = steps_of("waiting", "sgt_wrong");
    assert!(matches!(&wrong[..], [only] if only.starts_with("Read(\"tokens/")), "{wrong:?}");
    assert_eq!(steps_of("web1", &good), [""; 0]);
}

#[test]
fn a_token_is_in_no_file_log_or_event_and_each_change_is_audited() {
    let state = State::in_memory("[log]\nlevel = 'debug'");
    let daemon = Daemon::start(&state);
    let mut events = crate::support::saltgate("events", &state);
    let mut events =
        events.stdout(fs::File::create(state.path("events")).unwrap()).spawn().unwrap();
    let events_say = |part| fs::read_to_string(state.path("events")).unwrap().contains(part);
    wait_until("the subscription", || events_say("subscribed"));
    let token = token(&state, "");
    let name = tokens(&state)[0]["name"].clone();
    assert!(send_from(2, &offer("web1", 0, &*token), daemon.address).is_accepted());
    offer("web1", 1, &*token).send_to(daemon.address);
    offer("web2", 0, format!("{token}0")).send_to(daemon.address);
    offer("web3", 0, &*token).send_to(daemon.address);
    wait_until("the events", || events_say("is spent"));
    events.kill().and_then(|()| events.wait()).unwrap();
    for path in snapshot(&state.path("")).into_keys() {
        let content = fs::read(&path).unwrap_or_default();
        let all = format!("{path:?}{}", String::from_utf8_lossy(&content));
        assert!(!all.contains(&token[4..20]), "{path:?}");
    }
    let said = command(&state, &format!("token revoke {token}0")).fails_with("no such token");
    assert!(!said.err.contains(&token[4..20]));
    command(&state, &format!("token revoke {token}")).ok();

    let mut by_operators = audit(&state, "operators");
    by_operators.retain(|line| line["event"] == "token");
    let [made, revoked] = &by_operators[..] else { panic!("{by_operators:?}") };
    let [used, accepted] = &audit(&state, "admissions")[..] else { panic!("not two lines") };
    for (line, action, by) in
        [(made, "create", "user"), (used, "use", "token"), (revoked, "revoke", "user")]
    {
        assert_eq!(
            [&line["token"], &line["action"], &line["by"]],
            [&name, &action.into(), &by.into()]
        );
    }
    assert_eq!(
        [&accepted["by"], &accepted["address"], &used["address"]],
        ["token", "127.0.0.2", "127.0.0.2"]
    );
    assert_eq!((&accepted["name"], &accepted["fingerprint"]), (&name, &fingerprint(pem(0)).into()));
}

crate::support::also_on_postgres![
    a_token_admits_one_minion_and_repeating_the_sign_in_spends_nothing,
    an_expired_revoked_wrong_or_misplaced_token_leaves_the_key_pending,
    a_token_is_spent_even_where_something_else_would_admit_its_minion,
    of_a_hundred_racing_minions_exactly_one_gets_in_even_if_the_daemon_is_killed,
    a_token_displaces_only_a_pending_key_or_the_one_it_was_made_to_replace,
    rejections_and_holds_beat_a_token_and_leave_it_unspent,
];
