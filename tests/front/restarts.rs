//! Restarts of the master, and of saltgate.

use std::fs;

use serde_json::json;

use super::mock::{Load, Rig, Site};
use crate::support::{Daemon, Minion, Reply, Wire, wait_for, wait_until};

const SPOOL: &str = "state/returns.spool";

/// Starts the master, and answers with `bad load` the sign-ins that saltgate passes meanwhile.
/// Gives saltgate's own first reply.
fn first_own_reply(rig: &mut Rig, minion: &Minion) -> Reply {
    rig.start_master();
    wait_for("a reply of saltgate's own", || {
        std::thread::scope(|scope| {
            let address = rig.address();
            let attempt = scope.spawn(move || minion.sign_in(address));
            wait_until("a reply", || {
                rig.site.master.try_next().into_iter().for_each(|taken| taken.answer("bad load"));
                attempt.is_finished()
            });
            Some(attempt.join().unwrap()).filter(|reply| *reply != Reply::bad_load())
        })
    })
}

#[test]
fn after_the_master_restarts_no_sign_in_is_answered_by_its_old_settings() {
    let mut rig = Site::new(Wire::ZeroMq, json!({"auto_accept": true})).run("");
    // Until the restart, the master is running with what it read.
    rig.site.set(json!({"publish_port": 4605}));
    rig.await_ticks(1);
    assert_eq!(Minion::new("web2").sign_in(rig.address()).grant().publish_port, 4505);
    rig.stop_master();
    assert_eq!(first_own_reply(&mut rig, &Minion::new("web3")), Reply::Pending);
    assert!(!rig.site.path("pki/minions/web3").exists());
    rig.stop_master();
    let grant = first_own_reply(&mut rig, &Minion::new("web1")).grant();
    assert_eq!((grant.publish_port, grant.aes), (4605, rig.engine().key().into()));
}

#[test]
fn twenty_restarts_and_reloads_leave_no_descriptor_or_thread_behind() {
    /// The runtime keeps idle threads for a while. A leak would be twenty or more.
    const SPARE: usize = 3;
    let mut rig = Rig::new(Wire::ZeroMq, "");
    rig.await_ticks(2);
    let before = rig.daemon.usage();
    for _ in 0..20 {
        rig.stop_master();
        rig.start_master();
        rig.await_ticks(0);
        rig.reload("");
        assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
        rig.assert_master_got_nothing();
    }
    rig.site.master.stop();
    wait_until("the counts to fall back", || {
        rig.daemon.usage().into_iter().zip(before).all(|(now, then)| now <= then + SPARE)
    });
}

#[test]
fn returns_outlive_a_restart_of_saltgate_while_the_master_is_away() {
    let mut rig = Rig::new(Wire::ZeroMq, "");
    rig.stop_master();
    let (resent, only) = (Load::job_return("1"), Load::job_return("2").sealed());
    for request in [&resent.sealed(), &only, &Load::new("_pillar").sealed()] {
        drop(rig.send(request));
    }
    rig.await_metric("other_requests_total", 3);
    // Twice, so that what came from the spool goes back into it.
    for _ in 0..2 {
        rig.stop_daemon();
        rig.daemon.logged(&["kept for the next start", "count=2"]);
        rig.daemon = Daemon::start(&rig.site.state);
    }
    let again = resent.sealed();
    let _client = rig.send(&again);
    rig.await_metric("relay_dropped_total{cause=duplicate}", 1);
    rig.start_master();
    let taken = [rig.next(), rig.next()];
    assert!([only, again].iter().all(|body| taken.iter().any(|taken| taken.body == *body)));
    taken.into_iter().for_each(|taken| taken.answer("stored"));
    wait_until("the spool to go", || !rig.site.path(SPOOL).exists());
}

#[test]
fn a_stopping_daemon_delivers_the_returns_that_it_holds() {
    let mut rig = Rig::new(Wire::Tcp, "[relay]\nwindow = 1");
    let requests = ["1", "2"].map(|jid| Load::job_return(jid).sealed());
    let mut client = rig.connect();
    requests.iter().for_each(|request| client.send(request).unwrap());
    let first = rig.next().expect(&requests[0]);
    rig.await_metric("relay_requests", 2);
    drop(client);
    rig.daemon.signal(rustix::process::Signal::TERM);
    rig.daemon.logged(&["stopping"]);
    first.answer("stored");
    rig.next().expect(&requests[1]).answer("stored");
    assert!(rig.daemon.wait().success());
    assert!(!rig.site.path(SPOOL).exists());
}

#[test]
fn a_spool_of_format_1_is_delivered_and_a_damaged_one_is_kept() {
    let fixture = include_bytes!("../fixtures/returns-1/returns.spool");
    let mut rig = Rig::new(Wire::ZeroMq, "");
    rig.stop_daemon();
    for damaged in [&fixture[..fixture.len() - 1], b"saltgate returns 2\n"] {
        rig.site.state.write(SPOOL, damaged);
        assert!(Daemon::refusal(&rig.site.state).contains("returns.spool; move it away"));
        assert_eq!(fs::read(rig.site.path(SPOOL)).unwrap(), damaged);
    }
    rig.site.state.write(SPOOL, fixture);
    rig.site.configure("[relay]\nwindow = 1");
    rig.daemon = Daemon::start(&rig.site.state);
    let mut rest = fixture.strip_prefix(b"saltgate returns 1\n").unwrap();
    for _ in 0..2 {
        let taken = rig.next();
        rest = rest.strip_prefix(&taken.body[..]).expect("the next envelope");
        taken.answer("stored");
    }
    assert!(rest.is_empty());
    assert_eq!(rig.metric("relayed_total{class=return}"), 2.0);
}
