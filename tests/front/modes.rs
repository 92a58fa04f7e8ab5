//! The shadow and pass modes.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rmpv::Value;
use serde_json::json;

use super::mock::{Rig, Site};
use crate::support::operator::{pem, snapshot};
use crate::support::{Key, Minion, PATIENCE, Wire, pack, saltgate};

/// Has the master answer a sign-in with this field in its signed load.
pub fn master_says(rig: &Rig, minion: &Minion, field: &str, value: impl Into<Value>) {
    let load = pack(&Value::Map(vec![(field.into(), value.into())]));
    let reply = Value::Map(vec![("enc".into(), "clear".into()), ("load".into(), load.into())]);
    let request = minion.request().bytes();
    let mut client = rig.send(&request);
    rig.next().expect(&request).answer(reply.clone());
    assert_eq!(client.receive().unwrap(), reply);
}

#[test]
fn shadow_mode_reports_each_disagreement_and_changes_nothing() {
    let site = Site::new(Wire::ZeroMq, json!({}));
    site.state.write("pki/minions_autosign/invited", "");
    site.state.write("pki/minions/no-session", pem(0));
    let files = |site: &Site| ["pki", "cache"].map(|folder| snapshot(&site.path(folder)));
    let before = files(&site);
    let mut rig = site.run("mode = 'shadow'");
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut reader = saltgate("events", &rig.site.state);
    let mut reader =
        reader.stdout(OwnedFd::from(theirs)).stderr(std::process::Stdio::null()).spawn().unwrap();
    let lines = BufReader::new(ours).lines();
    let mut events = lines.map(|line| line.unwrap().parse::<serde_json::Value>().unwrap());
    assert_eq!(events.next().unwrap()["event"], "subscribed");

    let impostor = Minion::with_key("web1", Key::nth(1));
    for id in ["web1", "invited", "no-session"] {
        master_says(&rig, &Minion::new(id), "aes", "key");
    }
    master_says(&rig, &Minion::new("newcomer"), "ret", true);
    master_says(&rig, &impostor, "ret", false);
    assert_eq!(rig.metric("shadow_disagreements_total"), 0.0);
    master_says(&rig, &impostor, "aes", "key");
    master_says(&rig, &Minion::new(".hidden"), "ret", true);
    master_says(&rig, &Minion::new("web1"), "ret", "full");
    let found = events.filter(|event| event["event"] == "disagreement").take(3);
    assert_eq!(
        found
            .map(|event| json!([event["id"], event["saltgate"], event["master"]]))
            .collect::<Vec<_>>(),
        [
            json!(["web1", "denied", "accepted"]),
            json!([".hidden", "refused", "pending"]),
            json!(["web1", "accepted", "full"])
        ]
    );
    assert_eq!(rig.metric("shadow_disagreements_total"), 3.0);
    assert_eq!(rig.metric("sign_ins_total{outcome=passed}"), 8.0);
    rig.daemon.logged(&["the master disagrees", ".hidden"]);
    rig.stop_daemon();
    reader.wait().unwrap();
    assert_eq!(files(&rig.site), before);
}

#[test]
fn the_mode_changes_on_reload_and_open_connections_stay() {
    let rig = Rig::new(Wire::Tcp, "mode = 'pass'");
    let mut client = rig.connect();
    let (mut disagreements, web1) = (0.0, Minion::new("web1"));
    for mode in ["answer", "shadow", "pass", "answer"] {
        rig.reload(&format!("mode = '{mode}'"));
        if mode == "answer" {
            assert!(web1.request().send_on(&mut client).is_accepted());
        } else {
            master_says(&rig, &web1, "ret", false);
        }
        disagreements += f64::from(mode == "shadow");
        assert_eq!(rig.metric("shadow_disagreements_total"), disagreements, "{mode}");
        assert_eq!(rig.metric("answering"), f64::from(mode == "answer"));
    }
    rig.assert_master_got_nothing();
}
