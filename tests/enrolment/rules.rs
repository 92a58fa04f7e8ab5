//! The `[[rule]]` tables, and `saltgate policy test`.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::enrolment::{audit, command, send_from};
use crate::support::operator::state_with;
use crate::support::{Daemon, Key, Minion, Reply, State};

const RULES: &str = "
autosign_file = 'in'
autoreject_file = 'out'
[[rule]]
action = 'reject'
id = 'test*'
[[rule]]
action = 'accept'
id = ['web*', 'old*']
from = '127.0.0.2/31'
[[rule]]
action = 'hold'
id = 'db*'
[[rule]]
action = 'reject'
from = '127.0.0.9'
";

fn configured(keys: &[(&str, &str, usize)]) -> State {
    let state = state_with(keys);
    state.configure(RULES);
    state.write("in", "db*\ntest*\nmail*\n");
    state.write("out", "old*\n");
    state
}

#[test]
fn the_first_rule_decides_and_policy_test_foretells_it() {
    let state = configured(&[]);
    let daemon = Daemon::start(&state);
    for (id, host, action, decider, rule) in [
        ("test1", 2, "reject", "rule", Some(1)),
        ("web1", 3, "accept", "rule", Some(2)),
        ("web2", 4, "hold", "default", None),
        ("old1", 2, "reject", "autoreject_file", None),
        ("db1", 9, "hold", "rule", Some(3)),
        ("mail1", 9, "reject", "rule", Some(4)),
        ("mail2", 2, "accept", "autosign_file", None),
    ] {
        let told = command(&state, &format!("policy test {id} --from 127.0.0.{host} --json"));
        let expected = json!({
            "id": id, "address": format!("127.0.0.{host}"), "action": action,
            "decided_by": decider, "rule": rule, "asks_hook": false,
            "note": (id == "mail1").then_some("That depends on the address, so the key is refused and not stored."),
        });
        assert_eq!(told.ok().out.parse::<Value>().unwrap(), expected);
        let done = match send_from(host, &Minion::new(id).request(), daemon.address) {
            Reply::Accepted(_) => "accept",
            Reply::Pending => "hold",
            _ => "reject",
        };
        assert_eq!(done, action, "{id}");
    }
    assert_eq!(
        state.keys().join(" "),
        "accepted/mail2 accepted/web1 pending/db1 pending/web2 rejected/old1 rejected/test1"
    );
    daemon.logged(&["db1", "rule 3 holds it"]);
    let (accepted, rejected) = (&audit(&state, "admissions")[0], &audit(&state, "attempts")[0]);
    assert_eq!(
        [&accepted["by"], &accepted["name"], &accepted["address"]],
        ["rule", "2", "127.0.0.3"]
    );
    assert_eq!([&rejected["by"], &rejected["name"], &rejected["id"]], ["rule", "1", "test1"]);
    command(&state, "policy test db\x1b --from ::1")
        .ok()
        .says(r"db\u{1b} from ::1: hold, by rule 3");
}

#[test]
fn rules_revoke_nothing_and_a_stranger_cannot_turn_them_on_a_stored_key() {
    let state = configured(&[
        ("accepted", "test1", 0),
        ("rejected", "web1", 0),
        ("pending", "web2", 0),
        ("pending", "test2", 0),
    ]);
    let daemon = Daemon::start(&state);
    let sign_in = |id, key, host| {
        send_from(host, &Minion::with_key(id, Key::nth(key)).request(), daemon.address)
    };
    assert!(sign_in("test1", 0, 9).is_accepted());
    for (id, key, host) in [("web1", 0, 2), ("web2", 1, 2), ("web2", 0, 9), ("web3", 1, 9)] {
        assert_eq!(sign_in(id, key, host), Reply::Refused, "{id}");
    }
    daemon.logged(&["web3", "rule 4 rejects it from this address"]);
    assert!(sign_in("web2", 0, 2).is_accepted() && sign_in("web3", 0, 2).is_accepted());
    assert_eq!(sign_in("test2", 0, 2), Reply::Refused);
    assert!(state.key_path("rejected", "test2").exists());
}

#[test]
fn a_reload_takes_new_rules_and_keeps_the_old_after_a_mistake() {
    let state = State::in_memory("auto_accept = true\n[[rule]]\naction = 'hold'");
    let daemon = Daemon::start(&state);
    let reload = |settings, said| {
        state.configure(settings);
        daemon.signal(Signal::HUP);
        daemon.logged(&[said]);
        Minion::new("web1").sign_in(daemon.address)
    };
    for (settings, said) in [
        ("[[rule]]\naction = 'allow'", "line 2: unknown variant"),
        ("[[rule]]\naction = 'accept'\nids = 'db*'", "did you mean `id`"),
        ("[[rule]]\naction = 'accept'\nfrom = []", "line 3: this is empty"),
        ("[[rule]]\naction = 'accept'\nfrom = 'lan'", "is not a subnet"),
        ("open_mode = true\n[[rule]]\naction = 'hold'", "open_mode: it would"),
        ("auto_accept = true\n[hook]\nprogram = 'missing'", "hook.program"),
    ] {
        assert_eq!(reload(settings, said), Reply::Pending, "{settings}");
    }
    assert!(reload("[[rule]]\naction = 'accept'", "INFO reloaded").is_accepted());
}

#[test]
fn policy_test_gives_the_running_daemons_answer_with_its_flags_caps_and_keys() {
    let state = state_with(&[("accepted", "web1", 0), ("rejected", "old", 0)]);
    state.configure("max_accepted_keys = 2");
    let told = |id| {
        let told = command(&state, &format!("policy test {id} --from ::1 --json")).ok().out;
        let told: Value = told.parse().unwrap();
        ["action", "decided_by"].map(|field| told[field].as_str().unwrap()).join(" ")
    };
    assert_eq!(told("new"), "hold default");
    let daemon = Daemon::try_start(&state, |serve| _ = serve.arg("--auto-accept")).unwrap();
    state.configure("[[rule]]\naction = 'reject'");
    assert_eq!(told("new"), "accept auto_accept");
    assert!(Minion::new("new").sign_in(daemon.address).is_accepted());
    assert_eq!(
        ["next", "web1", "old"].map(told),
        ["full max_accepted_keys", "accept accepted_key", "reject rejected_key"]
    );
    assert!(!Minion::new("next").sign_in(daemon.address).is_accepted());
}
