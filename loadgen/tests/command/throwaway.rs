//! Every transport and scenario against the throwaway server, and both forms of the report.

use std::process::Command;

use serde_json::Value;

use crate::support::{BINARY, Ran, loadgen};

fn all_get_in(arguments: &str, minions: u64) -> Value {
    let ran = loadgen(&format!("--json {arguments}"));
    let report = ran.json(0);
    assert_eq!([&report["signed_in"], &report["verified"]], [minions; 2], "{arguments}");
    assert_eq!(ran.stderr, "");
    report
}

fn names(object: &Value) -> String {
    object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_transport_serves_first_contact_and_rotation() {
    for transport in ["zeromq", "tcp", "ws"] {
        for rest in ["", "--scenario rotation --retry salt --hash sha224"] {
            let report = all_get_in(&format!("--minions 6 --transport {transport} {rest}"), 6);
            assert_eq!(report["transport"], transport);
        }
    }
}

#[test]
fn tls_works_with_and_without_a_client_certificate() {
    for flags in ["tcp --tls", "ws --tls", "tcp --mutual-tls", "ws --mutual-tls"] {
        assert_eq!(all_get_in(&format!("--minions 3 --transport {flags}"), 3)["tls"], true);
    }
}

#[test]
fn paced_scenarios_follow_their_rate() {
    for (flags, minions) in [("steady", 10), ("ramp --enrol", 5)] {
        let report = all_get_in(&format!("--rate 20 --duration 0.5 --scenario {flags}"), minions);
        // The last minion is not due before this, however fast the machine.
        assert!(report["seconds"].as_f64().unwrap() > 0.44);
    }
}

#[test]
fn a_larger_master_key_works() {
    all_get_in("--minions 3 --keysize 3072 --scenario rotation", 3);
}

#[test]
fn the_json_report_keeps_its_promised_fields() {
    let report = all_get_in("--minions 10 --seed 7 --in-flight 4 --prefix lab.", 10);
    assert_eq!(
        names(&report),
        "minions signed_in seconds per_second ended latency_ms requests retries failures verified \
         verify_share scenario transport tls retry in_flight seed id_prefix target server loadgen \
         lag_ms timeline histogram pillar waves"
    );
    assert_eq!(
        names(&report["failures"]),
        "connect tls closed timeout malformed declined pending refused bad_nonce bad_signature \
         bad_token bad_secret bad_inner_signature master_key_changed no_session"
    );
    assert_eq!(names(&report["latency_ms"]), "p50 p99 max");
    assert_eq!(names(&report["server"]), "cpu_seconds peak_memory_bytes");
    assert_eq!(names(&report["timeline"]), "step_seconds signed_in");
    assert_eq!(names(&report["histogram"][0]), "up_to_ms signed_in");

    assert_eq!([&report["seed"], &report["in_flight"]], [7, 4]);
    assert_eq!([&report["ended"], &report["scenario"]], ["complete", "first-contact"]);
    assert!(report["id_prefix"].as_str().unwrap().starts_with("lab."));
    let steps = report["timeline"]["signed_in"].as_array().unwrap().iter();
    let bins = report["histogram"].as_array().unwrap().iter().map(|bin| &bin["signed_in"]);
    assert_eq!(steps.filter_map(Value::as_u64).sum::<u64>(), 10);
    assert_eq!(bins.filter_map(Value::as_u64).sum::<u64>(), 10);
}

#[test]
fn the_text_report_has_charts_and_states_the_sample() {
    let Ran { status, stdout, .. } = loadgen("--minions 10 --verify 0.2 --seed 7");
    assert_eq!(status, Some(0));
    let parts = ["10 of 10 minions", "over time", "█", "≤", "p99", "2 in full (a 20% sample)"];
    for part in parts.into_iter().chain(["Failures  none", "Server", "Seed  7 "]) {
        assert!(stdout.contains(part), "no {part} in\n{stdout}");
    }
    assert!(!stdout.contains('\x1b'), "a pipe gets no colour");
}

#[test]
fn a_hundred_minions_decrypt_unless_all_are_asked_to() {
    for (flag, verified) in [("", 100), (" --verify 1", 130)] {
        let report = loadgen(&format!("--json --minions 130{flag}")).json(0);
        assert_eq!([&report["signed_in"], &report["verified"]], [130, verified]);
    }
}

#[test]
fn a_fleet_above_the_descriptor_limit_arrives_in_waves() {
    let script = "ulimit -n 128 && exec \"$0\" --json --minions 150 --verify 0";
    let ran = Ran::from(Command::new("sh").args(["-c", script, BINARY]).output().unwrap());
    let report = ran.json(0);
    assert_eq!([&report["signed_in"], &report["waves"], &report["in_flight"]], [150, 3, 50]);
    assert_eq!(report["failures"]["connect"], 0);
    assert!(ran.stderr.contains("descriptor limit of 128") && ran.stderr.contains("waves"));
}
