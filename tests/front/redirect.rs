//! `saltgate redirect`'s arguments, and the daemon's side of its probe. What needs nftables is in
//! `interop/test_redirect.py`.

use std::io::{Read, Write};
use std::process::Command;

use crate::support::{Client, Daemon, Monitor, SelfSigned, State, Wire};

/// The exit code, and all that was printed. With no `nft` on its path, it can change nothing.
fn redirect(arguments: &str) -> (Option<i32>, String) {
    let (empty, mut command) = (State::empty(), Command::new(env!("CARGO_BIN_EXE_saltgate")));
    command.env("PATH", empty.dir()).arg("redirect").args(arguments.split(' '));
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_dry_run_shows_merged_subnets_and_needs_no_nft() {
    let subnets = "--subnet 10.0.0.0/8 10.1.0.0/16 --subnet fd00::/64,192.0.2.7";
    let (code, said) = redirect(&format!("--port 14506 --to [::]:4507 {subnets} --dry-run"));
    assert_eq!(code, Some(0), "{said}");
    for part in [
        "inet saltgate_14506 ipv4 { 10.0.0.0/8 timeout 5s, 192.0.2.7/32 timeout 5s }",
        "inet saltgate_14506 ipv6 { fd00::/64 timeout 5s }",
        "tcp dport 14506",
        "redirect to :4507",
    ] {
        assert!(said.contains(part), "{part}: {said}");
    }
}

#[test]
fn a_bad_argument_is_explained() {
    let cases = [
        ("--to 0.0.0.0:4507", "--subnet"),
        ("--to 4507 --subnet 10.0.0.0/8", "ADDRESS:PORT"),
        ("--to 0.0.0.0:0 --subnet 10.0.0.0/8", "needs the port"),
        ("--to 0.0.0.0:4506 --subnet 10.0.0.0/8", "needs another"),
        ("--port 0 --to 0.0.0.0:4507 --subnet 10.0.0.0/8", "--port"),
        ("--to 192.0.2.1:4507 --subnet fd00::/64", "other IP version"),
        ("--to 0.0.0.0:4507 --subnet 10.0.0.0/33", "not a subnet"),
        ("--to 0.0.0.0:4507 --subnet 010.0.0.0/8", "not a subnet"),
        ("--to 0.0.0.0:4507 --subnet 10.0.0.0/8};", "not a subnet"),
        ("--to 0.0.0.0:4507 --subnet 10.0.0.5/8", "10.0.0.0/8 for the subnet"),
        ("--to 0.0.0.0:4507 --subnet ::ffff:10.0.0.0/104", "write it as IPv4"),
    ];
    for (arguments, remedy) in cases {
        let (code, said) = redirect(&format!("--dry-run {arguments}"));
        assert!(matches!(code, Some(1 | 2)) && said.contains(remedy), "{arguments}: {said}");
    }
}

#[test]
fn the_probe_is_answered_under_any_settings_and_only_for_this_host() {
    let (monitor, tls) = (Monitor::SETTING, SelfSigned::TABLE);
    let state = State::new(&format!(
        "{monitor}\nlog.level = 'debug'\nproxy_protocol_from = ['127.0.0.1']\n{tls}\nallow_plain = false"
    ));
    SelfSigned::install(&state);
    let daemon = Daemon::start(&state);
    let probe = |source: [u8; 4]| {
        let mut client = Client::connect_from(source.into(), daemon.address, Wire::Tcp);
        let mut answer = String::new();
        client.stream().write_all(b"saltgate?\n").unwrap();
        client.stream().read_to_string(&mut answer).unwrap();
        answer
    };
    let before = daemon.log();
    assert_eq!(probe([127, 0, 0, 1]), "saltgate one\n");
    assert_eq!(daemon.log(), before);
    assert_eq!(probe([127, 0, 0, 2]), "");
}
