//! A slow or dead worker of the master's, and a minion that waits long, cost no more than without
//! saltgate.

use std::time::Duration;

use serde_json::json;

use super::mock::{Load, Rig, Site};
use crate::support::{Minion, Wire};

/// Longer than a minion with Salt's defaults waits for a sign-in, and than saltgate's own rounds.
const A_LONG_WAIT: Duration = Duration::from_secs(6);

#[test]
fn with_one_of_three_workers_held_the_other_two_get_their_returns() {
    for wire in Wire::ALL {
        let rig = Rig::new(wire, "");
        let _slow = rig.send(&Load::new("_pillar").sealed());
        let mut held = vec![rig.next()];
        let mut clients =
            Vec::from_iter((0..60).map(|_| rig.send(&Load::job_return("req").sealed())));
        for turn in 1..=60 {
            if turn % 3 == 0 { held.push(rig.next()) } else { rig.next().answer("stored") }
        }
        rig.await_metric("relay_requests", 21);
        held.into_iter().for_each(|taken| taken.answer("stored"));
        clients
            .iter_mut()
            .for_each(|client| assert_eq!(client.receive().unwrap(), "stored".into()));
        rig.assert_master_got_nothing();
    }
}

#[test]
fn the_window_counts_the_workers_of_all_pools() {
    let pools = json!({"auth": {"worker_count": 1, "commands": ["_auth"]},
        "default": {"worker_count": 11, "commands": ["*"]}});
    let rig = Site::new(Wire::ZeroMq, json!({"worker_pools": pools})).run("");
    let _clients = [(); 12].map(|()| rig.send(&Load::new("_pillar").sealed()));
    let _held = [(); 12].map(|()| rig.next());
    assert_eq!(rig.metric("relayed_total{class=pillar}"), 12.0);
}

#[test]
#[ignore = "slow"]
fn the_resend_of_a_request_that_a_dead_worker_took_along_is_answered() {
    let rig = Rig::new(Wire::ZeroMq, "");
    let loads = [Load::new("_pillar"), Load::new("_mine_get"), Load::job_return("1")];
    let requests = loads.map(|load| load.sealed());
    let _lost = requests.each_ref().map(|request| {
        let _client = rig.send(request);
        rig.next().expect(request)
    });
    std::thread::sleep(A_LONG_WAIT);
    requests.iter().for_each(|request| rig.assert_relayed(request));
    rig.await_metric("relay_requests", 0);
}

#[test]
fn a_passed_sign_in_waits_with_its_minion_and_meets_the_rules_of_the_time() {
    let waiting = Wire::ALL.map(|wire| {
        let mut rig = Site::new(wire, json!({})).run_with(None, "");
        rig.site.master.stop();
        let requests = ["web1", "banned"].map(|id| Minion::new(id).request().bytes());
        let clients = requests.each_ref().map(|request| rig.send(request));
        rig.await_metric("relay_requests", 2);
        (rig, requests, clients)
    });
    std::thread::sleep(A_LONG_WAIT);
    for (rig, ..) in &waiting {
        rig.reload("[[rule]]\nid = 'banned'\naction = 'reject'");
    }
    for (mut rig, [request, _], [mut web1, mut banned]) in waiting {
        assert_eq!(banned.receive().unwrap(), "bad load".into());
        rig.site.master.start();
        rig.next().expect(&request).answer("welcome");
        assert_eq!(web1.receive().unwrap(), "welcome".into());
        rig.assert_master_got_nothing();
    }
}
