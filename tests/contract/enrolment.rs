//! Join tokens, ordered rules, the hook, and one policy for several nodes.

use saltgate::Gate;

use super::rig::{Rig, Shell};
use super::{Mode, Store, in_every_mode};
use crate::joins::{issuer, with_proof};
use crate::support::enrolment::offer;
use crate::support::{Minion, State};

in_every_mode![
    a_join_token_admits_one_minion,
    a_platforms_word_admits_one_minion,
    ordered_rules_decide,
    the_hook_decides,
    nodes_share_one_policy,
];

/// Why a gate with these settings cannot be built.
pub(super) fn refusal_by_the_library(rig: &Rig, settings: &str) -> String {
    let Shell::Library(host, _) = &rig.shell else { panic!("{:?} is no library", rig.mode) };
    let state = State::empty();
    host.wait(Gate::builder(state.dir()).settings(settings).build()).unwrap_err().to_string()
}

fn a_platforms_word_admits_one_minion(mode: Mode) {
    let files = State::empty();
    let keys = files.write("issuer.json", issuer::key_set(&[3]));
    let rig = Rig::start(mode, &format!("{}jwks_file = '{}'", issuer::JOIN, keys.display()));
    let request = |key| with_proof("new.example", key, &issuer::proof("new", key));
    if !mode.answers() {
        return rig.assert_log_names("[[join]]");
    }
    rig.assert_verdict(&request(1), "accepted");
    rig.run("key -d new.example -y").ok();
    rig.assert_verdict(&request(1), "pending");
    rig.run("key -d new.example -y").ok();
    rig.assert_verdict(&request(2), "pending");
}

fn a_join_token_admits_one_minion(mode: Mode) {
    let rig = Rig::start(mode, "");
    let created = rig.run("token create").ok();
    let token = created.out.trim_end();
    if mode.answers() {
        rig.assert_verdict(&offer("first", 1, token), "accepted");
        rig.assert_verdict(&offer("second", 1, token), "pending");
        assert_eq!(rig.keys(), ["accepted/first", "accepted/web1", "pending/second"]);
        assert!(!created.err.contains("no effect"), "{created:?}");
    } else {
        rig.assert_verdict(&offer("first", 1, token), "pending");
        assert_eq!(rig.keys(), ["accepted/web1"]);
        created.says(&format!("Join tokens have no effect in {} mode", mode.setting()));
        rig.assert_log_names("join tokens");
    }
}

fn ordered_rules_decide(mode: Mode) {
    let rules = ["accept", "hold", "reject"].map(|it| format!("action = '{it}'\nid = '{it}*'"));
    let rig = Rig::start(mode, &format!("[[rule]]\n{}", rules.join("\n[[rule]]\n")));
    // In shadow mode, the rules are compared with the master's answers.
    for (id, verdict) in [("accept", "accepted"), ("hold", "pending"), ("reject", "rejected")] {
        rig.assert_verdict(&Minion::new(id).request(), verdict);
    }
    assert_decided_or_named(&rig, "[[rule]]");
}

fn the_hook_decides(mode: Mode) {
    let rig = Rig::with_hook(mode);
    for (id, verdict) in [("accept", "accepted"), ("hold", "pending"), ("reject", "rejected")] {
        let verdict = if mode.answers() { verdict } else { "pending" };
        rig.assert_verdict(&Minion::new(id).request(), verdict);
    }
    assert_decided_or_named(&rig, "[hook]");
    match mode {
        Mode::Library(_) => assert_eq!(
            refusal_by_the_library(&rig, "[hook]\nprogram = '/bin/true'"),
            "hook: only the daemon has this setting; remove it"
        ),
        _ => assert_eq!(rig.state().path("asked").exists(), mode.answers()),
    }
}

#[track_caller]
fn assert_decided_or_named(rig: &Rig, setting: &str) {
    if rig.mode.answers() {
        let stored = ["accepted/accept", "accepted/web1", "pending/hold", "rejected/reject"];
        assert_eq!(rig.keys(), stored);
    } else {
        assert_eq!(rig.keys(), ["accepted/web1"]);
        rig.assert_log_names(setting);
    }
}

fn nodes_share_one_policy(mode: Mode) {
    let adopt = |rig: &Rig| match &rig.shell {
        Shell::Library(host, _) => host.wait(host.adopt_policy()).map_err(|it| it.to_string()),
        _ => {
            let ran = rig.run("policy adopt");
            if ran.code == 0 { Ok(()) } else { Err(ran.err) }
        }
    };
    let assert_refused = |rig: &Rig, message: &str| {
        let refusal = adopt(rig).unwrap_err();
        assert!(refusal.contains(message), "{refusal}");
    };
    match mode.store() {
        _ if mode.has_database() => {
            let strict = Rig::start(Mode::Alone(Store::Postgres), "");
            let lenient = strict.join(mode, "auto_accept = true");
            lenient.assert_verdict(&Minion::new("web1").request(), "accepted");
            lenient.assert_verdict(&Minion::new("new").request(), "pending");
            adopt(&lenient).unwrap();
            lenient.assert_verdict(&Minion::new("new").request(), "accepted");
        }
        Some(_) => {
            assert_refused(&Rig::start(mode, ""), "only nodes that share a database have a policy");
        }
        None => assert_refused(&Rig::start(mode, ""), "nodes or masters that share a database"),
    }
}
