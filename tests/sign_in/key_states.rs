//! How a sign-in and the stored key meet.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use saltgate_core::sign_in::TestHooks;
use saltgate_core::state::Step;
use saltgate_proto::outcome::Outcome;

use crate::support::operator::count_opens;
use crate::support::{
    Client, Daemon, Embedded, Key, Minion, Reply, State, Wire, pem_with, saved_forms, wait_until,
};

#[test]
fn a_rejected_id_is_refused_whatever_its_key_and_whatever_else_is_stored() {
    let state = State::new("auto_accept = true");
    state.put_key("rejected", "web1", "junk");
    state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    let daemon = Daemon::start(&state);
    for key in [0, 1] {
        assert_eq!(Minion::with_key("web1", Key::nth(key)).sign_in(daemon.address), Reply::Refused);
    }
}

#[test]
fn keys_are_equal_however_either_side_is_saved() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let key = Key::nth(0);
    let mut forms = saved_forms(&key.public_pem);
    forms.push(("PKCS#1", key.pkcs1_pem().into()));
    for (name, form) in forms {
        let file = state.put_key("accepted", "web1", &form);
        assert!(Minion::new("web1").sign_in(daemon.address).is_accepted(), "stored: {name}");
        assert_eq!(fs::read(file).unwrap(), form, "the file is never rewritten");
        state.put_key("accepted", "web1", &key.public_pem);
        let offered = Minion::new("web1").request().set("pub", form);
        assert!(offered.send_to(daemon.address).is_accepted(), "offered: {name}");
    }
    assert_eq!(state.keys(), ["accepted/web1"]);
}

#[test]
fn junk_and_weak_keys_are_refused_and_not_stored_even_in_open_mode() {
    let good = &Key::nth(0).public_pem;
    let offers = [
        String::new(),
        "junk".into(),
        good[..200].into(),
        Key::nth(0).private_pem.clone(),
        format!("{}\n{good}", "#".repeat(20_000)),
        pem_with(1, 256),
        pem_with(3, 256),
        pem_with(65537, 128),
        pem_with(65537, 1025),
    ];
    for settings in ["", "open_mode = true"] {
        let state = State::new(settings);
        state.put_key("accepted", "old", good);
        let daemon = Daemon::start(&state);
        for (offer, id) in offers.iter().flat_map(|offer| [(offer, "new"), (offer, "old")]) {
            let reply = Minion::new(id).request().set("pub", &**offer).send_to(daemon.address);
            assert_eq!(reply, Reply::Refused, "{id}: {offer}");
        }
        assert_eq!(state.keys(), ["accepted/old"]);
        assert!(Minion::new("old").sign_in(daemon.address).is_accepted());
    }
}

#[test]
fn only_the_pem_block_of_an_offer_is_stored() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let offer = format!("\x1b[2J\n{}{}", Key::nth(0).public_pem, Key::nth(1).public_pem);
    assert_eq!(
        Minion::new("a").request().set("pub", offer).send_to(daemon.address),
        Reply::Pending
    );
    assert_eq!(state.key_text("pending", "a"), Key::nth(0).public_pem);
}

#[test]
fn a_key_with_exponent_one_gets_no_secret_stored_or_offered() {
    let state = State::new("auto_accept = true\nany_key_exponent = true");
    state.put_key("accepted", "stored", pem_with(1, 256));
    let daemon = Daemon::start(&state);
    for id in ["stored", "offered"] {
        let request = Minion::new(id).request().set("pub", pem_with(1, 256));
        assert_eq!(request.send_to(daemon.address), Reply::Refused);
        daemon.logged(&["refused", id, "exponent is 1"]);
    }
    assert_eq!(Minion::new("stored").sign_in(daemon.address), Reply::Pending);
    daemon.logged(&["retry", "accepted/stored", "exponent is 1"]);
}

#[test]
fn a_small_key_signs_in_if_it_is_stored_or_allowed() {
    let small = Key::generate(1024);
    let state = State::new("auto_accept = true");
    state.put_key("accepted", "old", &small.public_pem);
    let daemon = Daemon::start(&state);
    assert!(Minion::with_key("old", &small).sign_in(daemon.address).is_accepted());
    assert_eq!(Minion::with_key("new", &small).sign_in(daemon.address), Reply::Refused);
    drop(daemon);
    state.configure("auto_accept = true\nmin_key_bits = 1024");
    assert!(Minion::with_key("new", &small).sign_in(Daemon::start(&state).address).is_accepted());
}

#[test]
fn a_damaged_file_means_retry_and_is_kept_and_named() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    let good = &Key::nth(0).public_pem;
    let empty_place = |id| {
        let path = state.put_key("accepted", id, "");
        fs::remove_file(&path).unwrap();
        path
    };
    state.put_key("accepted", "truncated", &good[..200]);
    state.put_key("accepted", "empty", "");
    let huge = fs::File::create(empty_place("huge")).unwrap();
    huge.set_len(1 << 40).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, empty_place("fifo"), 0o600.into()).unwrap();
    fs::create_dir(empty_place("folder")).unwrap();
    std::os::unix::fs::symlink(state.write("elsewhere", good), empty_place("link")).unwrap();
    let before = state.keys();
    for id in ["truncated", "empty", "huge", "fifo", "folder", "link"] {
        assert_eq!(Minion::new(id).sign_in(daemon.address), Reply::Pending, "{id}");
        daemon.logged(&["retry", &format!("accepted/{id}")]);
    }
    assert_eq!(state.keys(), before);
    assert_eq!(state.key_text("accepted", "truncated"), good[..200]);
    assert!(Minion::new("other").sign_in(daemon.address).is_accepted());
}

#[test]
fn a_file_that_is_gone_when_opened_is_absent() {
    let state = State::new("");
    let file = state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    let vanish = move |step: Step<'_>| match step {
        Step::Read(path) if path.ends_with("accepted/web1") => fs::remove_file(&file),
        _ => Ok(()),
    };
    let server =
        Embedded::start(&state, TestHooks { disk: Some(Arc::new(vanish)), ..TestHooks::default() });
    assert_eq!(Minion::new("web1").sign_in(server.address), Reply::Pending);
    assert_eq!((state.keys(), server.counted(Outcome::Pending)), (vec!["pending/web1".into()], 1));
}

#[test]
fn a_thousand_sign_ins_read_the_key_file_once() {
    let state = State::new("minimum_auth_version = 0");
    state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    let reads = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&reads);
    let count = move |step: Step<'_>| {
        let is_key = matches!(step, Step::Read(path) if path.starts_with("keys/"));
        counter.fetch_add(is_key.into(), Ordering::Relaxed);
        Ok(())
    };
    let server =
        Embedded::start(&state, TestHooks { disk: Some(Arc::new(count)), ..TestHooks::default() });
    let request = Minion { version: 0, with_token: false, ..Minion::new("web1") }.request().bytes();
    let mut client = Client::connect(server.address, Wire::ZeroMq);
    (0..1000).for_each(|_| drop(client.exchange(&request)));
    assert_eq!((server.counted(Outcome::Accepted), reads.load(Ordering::Relaxed)), (1000, 1));
}

#[test]
fn a_change_behind_the_cache_holds_at_the_next_sign_in() {
    let state = State::new("");
    let daemon = Daemon::start(&state);
    let admitted = || {
        [0, 1].map(|key| {
            Minion::with_key("web1", Key::nth(key)).sign_in(daemon.address).is_accepted()
        })
    };
    let file = state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    assert_eq!(admitted(), [true, false]);
    // The same inode and the same size.
    fs::write(&file, &Key::nth(1).public_pem).unwrap();
    assert_eq!(admitted(), [false, true]);
    fs::remove_file(&file).unwrap();
    assert_eq!(admitted(), [false, false]);
}

#[test]
fn a_cache_smaller_than_the_fleet_changes_no_answer() {
    let state = State::new("auto_accept = true\n[limits]\ncached_keys = 0");
    let daemon = Daemon::start(&state);
    for id in ["a", "b", "a", "b"] {
        assert!(Minion::new(id).sign_in(daemon.address).is_accepted());
    }
}

#[test]
fn of_two_first_contacts_for_one_id_exactly_one_wins() {
    let state = State::new("auto_accept = true");
    let daemon = Daemon::start(&state);
    for round in 0..20 {
        let id = format!("web{round}");
        let requests = [0, 1].map(|key| Minion::with_key(&id, Key::nth(key)).request());
        let mut clients = [0, 1].map(|_| Client::connect(daemon.address, Wire::ZeroMq));
        (0..2).for_each(|n| clients[n].send(&requests[n].bytes()).unwrap());
        let replies = [0, 1].map(|n| requests[n].read(&clients[n].receive().unwrap()));
        let winner = replies.iter().position(Reply::is_accepted).unwrap();
        assert_eq!(replies[1 - winner], Reply::Refused);
        assert_eq!(state.key_text("accepted", &id), Key::nth(winner).public_pem.trim());
    }
}

#[test]
fn a_reimaged_minion_in_a_loop_leaves_one_record_one_log_line_and_a_count() {
    let state = State::new("auto_accept = true");
    state.put_key("accepted", "web1", &Key::nth(0).public_pem);
    let server = Embedded::start(&state, TestHooks::default());
    let request = Minion::with_key("web1", Key::nth(1)).request();
    let written = || fs::metadata(state.key_path("denied", "web1")).unwrap().modified().unwrap();
    let go_round =
        |address| (0..50).for_each(|_| assert_eq!(request.send_to(address), Reply::Refused));
    go_round(server.address);
    assert_eq!(server.counted(Outcome::Denied), 50);
    let first = written();
    drop(server);
    let daemon = Daemon::start(&state);
    go_round(daemon.address);
    assert_eq!(daemon.log().matches("denied").count(), 1);
    assert_eq!(
        (state.keys(), written()),
        (vec!["accepted/web1".into(), "denied/web1".into()], first)
    );
    assert!(Minion::new("web1").sign_in(daemon.address).is_accepted());
}

#[test]
fn open_mode_accepts_any_key_and_leaves_each_id_in_one_state() {
    let state = State::new("open_mode = true");
    let daemon = Daemon::start(&state);
    for (folder, key) in
        ["accepted", "pending", "rejected"].into_iter().flat_map(|f| [(f, 0), (f, 1)])
    {
        let id = format!("{folder}{key}");
        state.put_key(folder, &id, &Key::nth(key).public_pem);
        assert!(Minion::new(&id).sign_in(daemon.address).is_accepted());
        assert_eq!(state.key_text("accepted", &id).trim(), Key::nth(0).public_pem.trim());
    }
    assert_eq!(state.keys().len(), 6);
    assert_eq!(fs::read_dir(state.dir().join("staging")).unwrap().count(), 0);
}

#[test]
fn past_the_cap_a_new_minion_is_told_full_and_a_known_one_gets_in() {
    let state = State::new("auto_accept = true\nmax_accepted_keys = 2");
    let daemon = Daemon::start(&state);
    let sign_in = |id| Minion::new(id).sign_in(daemon.address);
    assert!(sign_in("a").is_accepted() && sign_in("b").is_accepted());
    assert_eq!(sign_in("c"), Reply::Ret("full".into()));
    assert!(sign_in("a").is_accepted());
    assert_eq!(state.keys(), ["accepted/a", "accepted/b"]);
    // A folder is counted again only while its last change is too fresh to be sure of.
    let opened =
        count_opens(["a", "b"].map(|id| state.key_path("accepted", id).with_file_name("")));
    wait_until("sign-ins without a scan", || {
        assert!(sign_in("a").is_accepted() && sign_in("c") == Reply::Ret("full".into()));
        opened() == [0, 0]
    });
    fs::remove_file(state.key_path("accepted", "b")).unwrap();
    assert!(sign_in("c").is_accepted());
}

#[test]
fn past_the_cap_on_pending_keys_a_minion_retries_and_nothing_is_stored() {
    let state = State::new("max_pending_keys = 2");
    let daemon = Daemon::start(&state);
    for id in ["a", "b", "c"] {
        assert_eq!(Minion::new(id).sign_in(daemon.address), Reply::Pending);
    }
    assert_eq!(state.keys(), ["pending/a", "pending/b"]);
    daemon.logged(&["retry", "max_pending_keys"]);
    state.remove_key("pending", "a");
    assert_eq!(Minion::new("c").sign_in(daemon.address), Reply::Pending);
    assert_eq!(state.keys(), ["pending/b", "pending/c"]);
}

crate::support::also_on_postgres![
    junk_and_weak_keys_are_refused_and_not_stored_even_in_open_mode,
    only_the_pem_block_of_an_offer_is_stored,
    a_cache_smaller_than_the_fleet_changes_no_answer,
    of_two_first_contacts_for_one_id_exactly_one_wins,
    open_mode_accepts_any_key_and_leaves_each_id_in_one_state,
    past_the_cap_on_pending_keys_a_minion_retries_and_nothing_is_stored,
];
