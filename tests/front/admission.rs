//! What never reaches the master.

use rmpv::Value;
use serde_json::json;

use super::mock::{Load, Rig, SESSION, Site, clear, new_key};
use crate::support::operator::pem;
use crate::support::{Client, Key, Minion, Reply, Wire, pack};

fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.map(|(name, value)| (name.into(), value)).into())
}

#[test]
fn of_the_clear_commands_only_ping_is_relayed_in_any_mode() {
    let commands = ["publish", "wheel", "runner", "mk_token", "get_token", "_prep_auth_info"];
    for (wire, mode) in Wire::ALL.into_iter().zip(["answer", "shadow", "pass"]) {
        let rig = Rig::new(wire, &format!("mode = '{mode}'"));
        for command in commands.into_iter().chain(["_send_pub", "_return", "Ping", "ping\0", ""]) {
            rig.assert_refused(&clear(command));
        }
        // Salt takes the last of two keys.
        let [ping, wheel] = ["ping", "wheel"].map(|command| map([("cmd", command.into())]));
        let two_commands = map([("cmd", "ping".into()), ("cmd", "wheel".into())]);
        let huge = map([("cmd", "ping".into()), ("data", vec![0_u8; 65_536].into())]);
        for envelope in [
            map([("enc", "clear".into()), ("load", two_commands)]),
            map([("enc", "clear".into()), ("load", ping), ("load", wheel.clone())]),
            map([("enc", "clear".into()), ("load", huge)]),
            map([
                ("enc", "aes".into()),
                ("load", wheel),
                ("id", "web1".into()),
                ("version", 3.into()),
            ]),
        ] {
            rig.assert_refused(&pack(&envelope));
        }
        rig.assert_master_got_nothing();
    }
}

#[test]
fn an_id_without_an_accepted_key_gets_no_further() {
    let rig = Rig::new(Wire::ZeroMq, "");
    for (folder, id) in
        [("minions_pre", "waiting"), ("minions_rejected", "banned"), ("minions", ".hidden")]
    {
        rig.site.state.write(format!("pki/{folder}/{id}"), pem(0));
        rig.site.state.write(format!("cache/sessions/{id}"), SESSION);
    }
    for id in ["stranger", "waiting", "banned", ".hidden", "../master.pub", "../minions/web1", ""] {
        rig.assert_refused(&Load::from(id, "_pillar").sealed());
    }
    rig.assert_relayed(&Load::new("_pillar").sealed());
    std::fs::remove_file(rig.site.path("pki/minions/web1")).unwrap();
    rig.assert_refused(&Load::job_return("1").sealed());
    assert_eq!(rig.metric("relay_dropped_total{cause=refused}"), 8.0);
    rig.assert_master_got_nothing();
}

#[test]
fn older_protocols_pass_only_if_the_master_allows_them() {
    let rig = Rig::new(Wire::ZeroMq, "");
    for version in [2, 3] {
        rig.assert_refused(&Load::new("_pillar").sealed_with(&rig.engine().key(), version));
    }
    rig.assert_master_got_nothing();

    let rig = Site::new(Wire::ZeroMq, json!({"minimum_auth_version": 2})).run("");
    let (key, load) = (rig.engine().key(), Load::new("_pillar"));
    rig.assert_refused(&load.sealed_with(&key, 0));
    rig.assert_refused(&load.sealed_with(&new_key(), 2));
    rig.assert_refused(&load.clone().signed_by(Key::nth(1)).sealed_with(&key, 2));
    rig.assert_refused(&Load::from("stranger", "_pillar").sealed_with(&key, 2));
    rig.assert_relayed(&load.sealed_with(&key, 2));
    rig.assert_relayed(&Load::new("_serve_file").without("tok").without("id").sealed_with(&key, 2));
}

#[test]
fn no_secret_reaches_the_log() {
    let rig = Rig::new(Wire::ZeroMq, "[log]\nlevel = 'debug'");
    assert!(Minion::new("web1").sign_in(rig.address()).is_accepted());
    rig.assert_relayed(&Load::job_return("1").set("return", "hunter2").sealed());
    rig.assert_refused(&Load::new("_pillar").set("id", "hunter2").sealed());
    rig.daemon.logged(&["not relayed", "two ids"]);
    for secret in [SESSION, &rig.engine().key(), "hunter2"] {
        assert!(!rig.daemon.log().contains(secret), "{secret}");
    }
}

#[test]
fn only_the_masters_transport_signs_in() {
    let rig = Site::new(Wire::Tcp, json!({"auto_accept": true})).run("");
    for wire in Wire::ALL {
        let reply = Minion::new("new").request().send_on(&mut Client::connect(rig.address(), wire));
        assert_eq!(reply == Reply::bad_load(), wire != Wire::Tcp, "{wire:?}");
    }
}
