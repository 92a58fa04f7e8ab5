//! Decisions that need no operator.

use std::fs::File;
use std::time::{Duration, SystemTime};

use rmpv::Value;

use crate::support::{Daemon, Key, Minion, Reply, State, saved_forms};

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
    std::fs::remove_file(state.key_path("accepted", "fresh")).unwrap();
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
