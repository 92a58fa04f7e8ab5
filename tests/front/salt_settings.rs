//! Reading a stock master's settings. The interop tests compare the values with Salt's own.

use std::fs;
use std::path::Path;

use saltgate_stock_master::settings::MasterSettings;
use serde_json::{Value, json};

use crate::support::saved_forms;

fn load_files(files: &[(&str, &[u8])]) -> Result<MasterSettings, String> {
    let etc = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = etc.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let shorten = |error| format!("{error:#}").replace(etc.path().to_str().unwrap(), "ETC");
    MasterSettings::load(etc.path()).map_err(shorten)
}

fn load(master: &str) -> Result<MasterSettings, String> {
    load_files(&[("master", master.as_bytes())])
}

#[test]
fn a_missing_file_means_defaults_and_a_missing_folder_is_an_error() {
    let settings = load_files(&[]).unwrap();
    assert_eq!((settings.ret_port, settings.publish_port), (4506, 4505));
    assert_eq!(settings.pki_dir, Path::new("/etc/salt/pki/master"));
    assert!(settings.plain_key_files && settings.obstacles.is_empty());

    let folder = tempfile::tempdir().unwrap();
    let error = MasterSettings::load(&folder.path().join("typo")).unwrap_err();
    assert!(error.to_string().contains("typo"), "{error}");
}

#[test]
fn files_are_read_however_they_were_saved() {
    for (form, bytes) in saved_forms("ret_port: 5506\nid: café\n") {
        let settings = load_files(&[("master.d/a.conf", &bytes)]).expect(form);
        assert_eq!((settings.ret_port, settings.id.as_deref()), (5506, Some("café")), "{form}");
    }
}

#[test]
fn errors_name_the_place_and_quote_nothing() {
    for (text, line, reason) in [
        ("id: a\nkey_pass: hunter2: x\n", 2, "not valid YAML"),
        ("id: a\nkey_pass: *hunter2\n", 2, "not valid YAML"),
        ("id: a\nkey_pass: !hunter2\n", 2, "tag"),
        ("x:\n  hunter2: 1\n  hunter2: 2\n", 3, "also set on line 2"),
        ("hunter2\n", 1, "name: value"),
        ("id: a\n---\nid: hunter2\n", 2, "second document"),
        ("peer: &a [hunter2, *a]\n", 1, "contains itself"),
        ("x: {<<: hunter2}\n", 1, "only maps"),
        ("\ninclude: {hunter2: 1}\n", 2, "list of paths"),
        ("\nret_port: hunter2\n", 2, "not a port"),
        ("\nret_port: 65536\n", 2, "not a port"),
        ("\nret_port: sdb://vault/hunter2\n", 2, "sdb"),
        ("\npki_dir: [hunter2]\n", 2, "not text"),
        ("root_dir: /r\npki_dir: ../hunter2\n", 2, "read differently"),
        ("\ntransport: hunter2\n", 2, "zeromq, tcp or ws"),
        ("\ntransport_opts: {zeromq: {key_pass: hunter2}}\n", 2, "main transport"),
    ] {
        let error = load(text).unwrap_err();
        let place = format!("ETC/master, line {line}");
        assert!(error.contains(&place) && error.contains(reason), "{text:?}: {error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn an_included_file_that_is_no_yaml_map_is_skipped_and_named() {
    let with = |text: &str| {
        load_files(&[("master", b"include: more/*\nret_port: 7"), ("more/a", text.as_bytes())])
    };
    for text in [
        "timeout: 1\nret_port: 9\ntimeout: 2",
        "Files in this folder are read by the master.",
        "Read me\nNote: set the interface here: thanks\n# ret_port: 9",
        "ret_port: 9\n---\nid: a",
    ] {
        let settings = with(text).unwrap();
        assert_eq!(settings.ret_port, 7, "{text}");
        assert!(matches!(&settings.unread[..], [it] if it.contains("more/a, line")), "{text}");
    }
    // Salt might take it, and then the keys would be somewhere else.
    assert!(with("\"pki_dir\" : /x\nx: [").unwrap_err().contains("ETC/more/a"));
    assert!(with("autoreject_file: /x\nx: [").unwrap_err().contains("ETC/more/a"));
}

#[test]
fn a_blank_interface_and_zmq_mean_the_defaults() {
    assert_eq!(load("interface:\ntransport: zmq"), load(""));
}

#[test]
fn an_alias_bomb_in_a_setting_that_saltgate_does_not_use_is_never_expanded() {
    let lines = (1..30).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    let bomb = format!("a0: &a0 x\n{}self: &b [*b]\nret_port: 9\n", lines.collect::<String>());
    assert_eq!(load(&bomb).unwrap().ret_port, 9);
    assert!(load(&format!("{bomb}peer: *a29")).unwrap_err().contains("aliases are expanded"));
}

#[test]
#[ignore = "slow"]
fn a_flat_file_of_14_mb_is_read() {
    let lines: String = (0..1_300_000).map(|n| format!("k{n}: 1\n")).collect();
    assert!(lines.len() > 14_000_000);
    assert_eq!(load(&(lines + "ret_port: 9")).unwrap().ret_port, 9);
}

#[test]
fn size_depth_and_loops_are_bounded() {
    let chain = |link: &dyn Fn(String) -> String, links| {
        let lines = (1..links).map(|n| format!("a{n}: &a{n} {}\n", link(format!("*a{}", n - 1))));
        let lines: String = lines.collect();
        format!("a0: &a0 {}\n{lines}peer: *a{}", "x".repeat(10_000), links - 1)
    };
    for (text, reason) in [
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "more than 64 deep"),
        (chain(&|alias| format!("[{alias}]"), 100), "more than 64 deep"),
        (chain(&|alias| format!("[{alias}, {alias}]"), 15), "aliases are expanded"),
        ("#".repeat((16 << 20) + 1), "over 16777216 bytes"),
        ("include: master".into(), "includes loop"),
        ("include: .".into(), "not a regular file"),
    ] {
        let error = load(&text).unwrap_err();
        assert!(error.contains(reason) && error.contains("ETC"), "{reason}: {error}");
    }
}

#[test]
fn what_cannot_be_honoured_is_named() {
    for (name, harmless, other) in [
        ("keys.cache_driver", "localfs_key", "mmap_key"),
        ("max_minions", "0", "10"),
        ("auth_mode", "1", "2"),
        ("ipc_mode", "ipc", "tcp"),
        ("auth_events_autosign_grains", "[]", "[pend]"),
        ("fips_mode", "no", "yes"),
        ("disable_aes_with_tls", "False", "True"),
        ("key_pass", "hunter2", "sdb://vault/hunter2"),
        ("signing_key_pass", "null", "[hunter2]"),
        ("autoreject_file", "/a", "sdb://vault/hunter2"),
        ("minimum_auth_version", "0", "4"),
        ("publish_session", "1", "0"),
        ("autosign_timeout", "0", "0.5"),
        ("master_sign_pubkey", "on", "'False'"),
    ] {
        let settings = load(&format!("{name}: {harmless}")).unwrap();
        assert!(settings.obstacles.is_empty() && settings.plain_key_files, "{settings:?}");
        assert!(!format!("{settings:?}").contains("hunter2"));

        let settings = load(&format!("{name}: {other}")).unwrap();
        let [obstacle] = &settings.obstacles[..] else { panic!("{name}: {settings:?}") };
        assert!(obstacle.starts_with(name) && obstacle.contains("master, line 1"), "{obstacle}");
        assert!(!obstacle.contains("hunter2"), "{obstacle}");
        assert_eq!(settings.plain_key_files, name != "keys.cache_driver");
    }
}

#[test]
fn tls_is_never_looser_than_the_masters() {
    let tls = |more: &str| {
        load(&format!("transport: tcp\nssl: {{certfile: /c, {more}}}")).map(|it| it.tls.unwrap())
    };
    for (more, clients) in [
        ("ssl_version: PROTOCOL_TLSv1_2", "None"),
        ("ca_certs: /ca", "Required"),
        ("ca_certs: /ca, cert_reqs: CERT_NONE", "None"),
        ("ca_certs: /ca, cert_reqs: CERT_OPTIONAL", "Optional"),
        ("ca_certs: /ca, cert_reqs: CERT_REQUIRED", "Required"),
    ] {
        let tls = tls(more).unwrap();
        assert_eq!(format!("{:?}", tls.client_certificates), clients, "{more}");
        assert_eq!((tls.allow_plain, &*tls.keyfile), (Some(false), Path::new("/c")));
    }
    for (more, named) in [
        ("cert_reqs: CERT_REQUIRED", "ca_certs"),
        ("ca_certs: /ca, cert_reqs: 2", "cert_reqs"),
        ("keyfile: relative", "keyfile"),
        ("ciphers: HIGH", "ciphers"),
        ("verify_flags: [VERIFY_CRL_CHECK_LEAF]", "verify_flags"),
        ("verify_locations: [/ca]", "verify_locations"),
    ] {
        let error = tls(more).unwrap_err();
        assert!(error.contains(named) && error.contains("line 2"), "{error}");
    }
    assert!(load("transport: ws\nssl: True").unwrap_err().contains("certfile"));
    assert_eq!(load("ssl: {ciphers: HIGH}").unwrap().tls, None, "ZeroMQ ignores it");
}

#[test]
fn each_difference_from_the_running_master_is_named() {
    let settings =
        load("user: salt\ninterface: '::'\ntransport: tcp\nssl: {certfile: /c}").unwrap();
    // A name, the running master's value when it agrees, and one when it does not.
    let table = json!([
        ["pki_dir", "/etc/salt/pki/master", "/x"],
        ["cachedir", "/var/cache/salt/master", "/x"],
        ["sock_dir", "/var/run/salt/master", "/x"],
        ["autosign_file", null, "/x"],
        ["autoreject_file", null, "/x"],
        ["autosign_grains_dir", null, "/x"],
        ["autosign_timeout", 120, 0],
        ["user", "salt", "root"],
        ["interface", "[::]", "0.0.0.0"],
        ["ret_port", 4506, 4507],
        ["publish_port", "4505", 4507],
        ["transport", "tcp", "zeromq"],
        ["ssl", {"certfile": "/c"}, {"certfile": "/c", "cert_reqs": "CERT_REQUIRED"}],
        ["minimum_auth_version", 3, 2],
        ["open_mode", false, true],
        ["auto_accept", false, true],
        ["permissive_pki_access", false, true],
        ["publish_session", 86400, 10],
        ["rotate_aes_key", true, false],
        ["auth_events", true, false],
        ["preserve_minion_cache", false, true],
        ["key_pass", false, true],
        ["signing_key_pass", false, true],
        ["master_sign_pubkey", false, true],
        ["master_sign_key_name", "master_sign", "x"],
        ["master_use_pubkey_signature", false, true],
        ["master_pubkey_signature", "master_pubkey_signature", "x"],
        ["cluster_id", null, "x"],
        ["keys.cache_driver", "localfs_key", "mmap_key"],
        ["max_minions", 0, 1],
        ["auth_mode", 1, 2],
        ["ipc_mode", "ipc", "tcp"],
        ["auth_events_autosign_grains", false, true],
        ["fips_mode", false, true],
        ["disable_aes_with_tls", false, true],
    ]);
    let table: Vec<(String, Value, Value)> = serde_json::from_value(table).unwrap();
    let mut running = table.iter().map(|(name, same, _)| (name.clone(), same.clone())).collect();
    assert_eq!(settings.differences(&running), [""; 0]);
    for (name, same, other) in table {
        running[&name] = other;
        assert_eq!(settings.differences(&running), [name.as_str()]);
        running[&name] = same;
    }
    running.remove("minimum_auth_version");
    assert_eq!(settings.differences(&running), [""; 0], "an older master has none");
}
