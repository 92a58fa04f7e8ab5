//! Decisions that need no operator.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use rmpv::Value;

use crate::support::enrolment::command;
use crate::support::{Daemon, Key, Minion, Reply, State, saved_forms, wait_until};

const FILES: &str = "autosign_file = 'sign'\nautoreject_file = 'reject'";

#[test]
fn autoreject_beats_autosign_and_neither_touches_an_accepted_key() {
    let state = State::new(FILES);
    state.write("sign", "web*\n");
    state.write("reject", "*-bad\n");
    state.put_key("accepted", "old-bad", &Key::nth(0).public_pem);
    let daemon = Daemon::start(&state);
    let sign_in = |id| Minion::new(id).sign_in(daemon.address);
    assert!(sign_in("web1").is_accepted() && sign_in("old-bad").is_accepted());
    assert_eq!([sign_in("web-bad"), sign_in("Web1")], [Reply::Refused, Reply::Pending]);
    assert_eq!(Minion::with_key("web1", Key::nth(1)).sign_in(daemon.address), Reply::Refused);
    let expected =
        ["accepted/old-bad", "accepted/web1", "denied/web1", "pending/Web1", "rejected/web-bad"];
    assert_eq!(state.keys(), expected);
}

#[test]
fn an_edit_holds_at_once_and_moves_pending_keys() {
    let state = State::new(FILES);
    let daemon = Daemon::start(&state);
    let sign_in = |id| Minion::new(id).sign_in(daemon.address);
    assert_eq!([sign_in("a"), sign_in("b")], [Reply::Pending, Reply::Pending]);
    state.write("sign", "a");
    state.write("reject", "b");
    assert_eq!(Minion::with_key("a", Key::nth(1)).sign_in(daemon.address), Reply::Refused);
    assert!(sign_in("a").is_accepted());
    assert_eq!(sign_in("b"), Reply::Refused);
    assert_eq!(state.keys(), ["accepted/a", "denied/a", "rejected/b"]);
}

#[test]
fn rule_files_mean_the_same_however_they_are_saved() {
    let state = State::new(FILES);
    let daemon = Daemon::start(&state);
    let forms = saved_forms("web\\d+\ndb*\n").into_iter().zip(saved_forms("bad*\ndb-old*\n"));
    for (n, ((name, sign), (_, reject))) in forms.enumerate() {
        state.write("sign", sign);
        state.write("reject", reject);
        let sign_in = |prefix| Minion::new(&format!("{prefix}{n}")).sign_in(daemon.address);
        assert!(sign_in("web").is_accepted() && sign_in("db").is_accepted(), "{name}");
        let others = ["bad", "db-old", "x"].map(sign_in);
        assert_eq!(others, [Reply::Refused, Reply::Refused, Reply::Pending], "{name}");
    }
}

#[test]
fn a_file_that_others_can_write_admits_nobody() {
    for (permissive, mode, admitted) in
        [(false, 0o644, true), (false, 0o664, false), (true, 0o664, true), (true, 0o666, false)]
    {
        let state = State::new(&format!("{FILES}\npermissive_pki_access = {permissive}"));
        state.write("sign", "*");
        state.chmod("sign", mode);
        let daemon = Daemon::start(&state);
        assert_eq!(Minion::new("a").sign_in(daemon.address).is_accepted(), admitted, "{mode:o}");
        assert_eq!(daemon.log().contains("too open"), !admitted);
    }
}

#[test]
fn while_the_autoreject_file_is_unusable_no_new_key_gets_in() {
    let state = State::new(&format!("{FILES}\nauto_accept = true"));
    let daemon = Daemon::start(&state);
    assert!(Minion::new("known").sign_in(daemon.address).is_accepted());
    for (content, mode, cause) in [("bad", 0o666, "too open"), ("\n(?i)bad", 0o600, "line 2")] {
        state.write("reject", content);
        state.chmod("reject", mode);
        assert_eq!(Minion::new("new").sign_in(daemon.address), Reply::Pending);
        assert!(Minion::new("known").sign_in(daemon.address).is_accepted());
        daemon.logged(&["reject", cause]);
    }
    state.write("reject", "bad");
    assert!(Minion::new("new").sign_in(daemon.address).is_accepted());
}

#[test]
fn a_stub_admits_its_id_once_and_not_after_its_time() {
    let state = State::new("autosign_timeout = 10");
    let daemon = Daemon::start(&state);
    let [fresh, old] =
        ["fresh", "old"].map(|id| state.write(format!("state/minions_autosign/{id}"), ""));
    File::open(&old).unwrap().set_modified(SystemTime::now() - Duration::from_secs(660)).unwrap();
    assert!(Minion::new("fresh").sign_in(daemon.address).is_accepted());
    assert_eq!(Minion::new("old").sign_in(daemon.address), Reply::Pending);
    assert!(!fresh.exists() && !old.exists());
    fs::remove_file(state.key_path("accepted", "fresh")).unwrap();
    assert_eq!(Minion::new("fresh").sign_in(daemon.address), Reply::Pending);
}

#[test]
fn one_listed_grain_admits_a_minion_and_no_grain_name_is_a_path() {
    let state = State::new("autosign_grains_dir = 'grains'");
    state.write("outside", "secret");
    state.write("grains/uuid", "# hosts\r\n\r\nsecret\r\n");
    let daemon = Daemon::start(&state);
    let admitted = |id, grains: &[(&str, Value)]| {
        let grains = grains.iter().map(|(name, value)| ((*name).into(), value.clone())).collect();
        let request = Minion::new(id).request().set("autosign_grains", Value::Map(grains));
        request.send_to(daemon.address).is_accepted()
    };
    assert!(admitted("a", &[("os", "Debian".into()), ("uuid", "secret".into())]));
    for grain in [("uuid", "Secret".into()), ("uuid", "".into()), ("uuid", Value::Nil)] {
        assert!(!admitted("b", &[grain]));
    }
    assert!(!admitted("b", &[("../outside", "secret".into()), ("rack", 42.into())]));
    state.write("grains/rack", "42");
    assert!(admitted("b", &[("rack", 42.into())]));
    assert!(!daemon.log().contains("secret"));
}

#[test]
fn an_autoreject_file_that_has_gone_lets_nobody_in_until_the_setting_goes() {
    let state = State::new(&format!("{FILES}\nauto_accept = true"));
    let daemon = Daemon::start(&state);
    assert!(Minion::new("known").sign_in(daemon.address).is_accepted(), "there never was one");
    state.write("reject", "bad*");
    wait_until("the file to be seen without a sign-in", || state.dir().join("rule-files").exists());
    fs::remove_file(state.path("reject")).unwrap();
    let holds = |daemon: Daemon| {
        assert_eq!(Minion::new("bad1").sign_in(daemon.address), Reply::Pending);
        assert!(Minion::new("known").sign_in(daemon.address).is_accepted());
        daemon.logged(&["autoreject file is missing", "remove the setting autoreject_file"]);
    };
    holds(daemon);
    holds(Daemon::start(&state));
    state.configure("autoreject_file = 'mistyped'\nauto_accept = true");
    holds(Daemon::start(&state));
    command(&state, "doctor").says("autoreject file is missing");

    state.configure("auto_accept = true");
    assert!(Minion::new("bad1").sign_in(Daemon::start(&state).address).is_accepted());
    state.configure(&format!("{FILES}\nauto_accept = true"));
    assert!(Minion::new("bad2").sign_in(Daemon::start(&state).address).is_accepted());
}

#[test]
fn a_record_of_rule_files_of_format_1_is_written_at_start_and_holds() {
    let fixture = include_str!("../fixtures/rule-files-1/rule-files");
    let state = State::new(FILES);
    state.write("reject", "bad*");
    drop(Daemon::start(&state));
    assert_eq!(fs::read_to_string(state.dir().join("rule-files")).unwrap(), fixture);
    assert!(!command(&state, "fsck").ok().out.contains("rule-files"));
    for record in [fixture, "", "saltgate rule files 2\n"] {
        let state = State::new(&format!("{FILES}\nauto_accept = true"));
        state.write("state/rule-files", record);
        assert_eq!(Minion::new("bad1").sign_in(Daemon::start(&state).address), Reply::Pending);
    }
}

#[test]
fn an_accept_line_admits_only_what_it_names_and_a_reject_line_is_as_wide_as_in_salt() {
    let state = State::new(FILES);
    state.write("sign", "web1.example.com\na|b\nold*\n");
    state.write("reject", "old1.lab\nold2|old3\n");
    let daemon = Daemon::start(&state);
    for id in ["web1.example.com", "web1-example.com", "a", "ax", "old1-lab", "old2x"] {
        Minion::new(id).sign_in(daemon.address);
    }
    let expected = "accepted/a accepted/web1.example.com pending/ax pending/web1-example.com \
        rejected/old1-lab rejected/old2x";
    assert_eq!(state.keys().join(" "), expected);
}

#[test]
fn what_editors_and_packagers_leave_behind_admits_nobody() {
    let state = State::new("autosign_grains_dir = 'grains'");
    let daemon = Daemon::start(&state);
    for name in ["uuid~", "#uuid#", "uuid.bak", "uuid.dpkg-old", "uuid.rpmsave", "uuid"] {
        state.write(format!("grains/{name}"), "removed");
        state.write(format!("state/minions_autosign/{name}"), "");
        let grains = Value::Map(vec![(name.into(), "removed".into())]);
        let admitted = || {
            let request = Minion::new("a").request().set("autosign_grains", grains.clone());
            request.send_to(daemon.address).is_accepted()
        };
        if name == "uuid" {
            wait_until("the real file to count", admitted)
        } else {
            assert!(!admitted(), "{name}")
        }
        assert_eq!(Minion::new(name).sign_in(daemon.address).is_accepted(), name == "uuid");
    }
}

#[test]
fn ten_thousand_expressions_are_compiled_aside_and_at_start() {
    let lines = |name| String::from_iter((0..10_000).map(|n| format!("{name}{n}-\\w{{20}}\n")));
    let id = |name| format!("{name}9999-{}", "x".repeat(20));
    let state = State::new(FILES);
    state.write("sign", lines("web"));
    let daemon = Daemon::start(&state);
    let gets_in = |id: &str| Minion::new(id).sign_in(daemon.address).is_accepted();
    assert!(gets_in(&id("web")));
    state.write("sign", lines("db"));
    assert!(gets_in(&id("web")) && !gets_in(&id("web").replace('9', "1")));
    wait_until("the new rules", || gets_in(&id("db")));
    state.write("sign", ("?".repeat(4000) + "\n").repeat(1000));
    daemon.logged(&["sign: line ", "more than 64 MiB"]);
}
