//! What earlier releases stored still opens, whole.

use std::fs;
use std::path::Path;
use std::process::Command;

use rsa::pkcs8::DecodePublicKey;

use crate::support::operator::state_with;
use crate::support::{Daemon, Key, Minion, Reply, State, saltgate};

const STATE_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state-1");

/// Git keeps neither modes nor empty folders, and nor do some backups.
fn restore(from: &Path, state: &State, name: &Path) {
    if from.is_dir() {
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            restore(&entry.path(), state, &name.join(entry.file_name()));
        }
    } else {
        state.write(name, fs::read(from).unwrap());
    }
}

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_state_folder_of_format_1_opens() {
    let state = State::empty();
    restore(Path::new(STATE_1), &state, Path::new(""));
    let read = |name| fs::read_to_string(state.path(name)).unwrap();
    let expected = serde_json::json!({
        "minions": ["reserved", "web1"],
        "minions_pre": ["waiting"],
        "minions_rejected": ["banned"],
        "minions_denied": ["web1"],
    });
    let listing =
        || stdout(saltgate("key", &state).args(["-L", "--out=json"])).parse::<serde_json::Value>();
    assert_eq!(listing().unwrap(), expected);
    stdout(&mut saltgate("fsck", &state));

    let daemon = Daemon::start(&state);
    let key = Key::from_pem(read("web1.pem"));
    let master = rsa::PublicKey::from_public_key_pem(&read("state/master.pub")).unwrap();
    let sign_in = |id| {
        Minion { master: master.clone(), ..Minion::with_key(id, &key) }.sign_in(daemon.address)
    };
    let grant = sign_in("web1").grant();
    assert!(grant.token_returned && grant.pub_sig == Some(read("state/master_pubkey_signature")));
    assert_eq!(
        ["waiting", "reserved", "banned"].map(sign_in),
        [Reply::Pending, Reply::Pending, Reply::Refused]
    );

    // The record of imports still keeps out the key that was deleted after the first.
    state.write("pki/minions/deleted", &key.public_pem);
    for name in ["master.pem", "master.pub"] {
        state.write(format!("pki/{name}"), fs::read(state.dir().join(name)).unwrap());
    }
    stdout(saltgate("import", &state).arg(state.path("pki")));
    assert_eq!(listing().unwrap(), expected);
}

#[test]
fn an_unfinished_import_of_format_1_is_finished_only_with_its_master_key() {
    let state = State::empty();
    let marker = include_str!("../fixtures/import-1/unfinished-import");
    saltgate_core::state::Disk::create_state(&state.dir(), None).unwrap();
    state.write("state/unfinished-import", marker);
    state.write("pki/minions/web1", &Key::nth(0).public_pem);
    let import = |private: &str, public: &str| {
        state.write("pki/master.pem", private);
        state.write("pki/master.pub", public);
        crate::history::run("import", &state, &[state.path("pki").to_str().unwrap()])
    };
    assert!(Daemon::refusal(&state).contains("import"));
    import(&Key::master().private_pem, &Key::master().public_pem)
        .fails_with("an unfinished import with another master key");
    import(include_str!("../fixtures/state-1/state/master.pem"), marker).ok();
    assert_eq!(state.keys(), ["accepted/web1"]);
    assert!(!state.path("state/unfinished-import").exists());
}

#[test]
fn a_token_of_format_1_keeps_its_terms_and_its_uses() {
    let (state, fixture) = (State::in_memory(""), Path::new(STATE_1).with_file_name("tokens-1"));
    restore(&fixture.join("tokens"), &state, Path::new("state/tokens"));
    let token = fs::read_to_string(fixture.join("token.txt")).unwrap();
    let key = Key::from_pem(fs::read_to_string(format!("{STATE_1}/web1.pem")).unwrap());
    let daemon = Daemon::start(&state);
    let gets_in = |id| {
        let grains = rmpv::Value::Map(vec![("saltgate_token".into(), token.as_str().into())]);
        let request = Minion::with_key(id, &key).request().set("autosign_grains", grains);
        request.send_to(daemon.address).is_accepted()
    };
    assert_eq!(["web1", "db1", "web2", "web3"].map(gets_in), [false, false, true, false]);
}

#[test]
fn a_revocation_of_format_1_keeps_its_key_from_an_older_token() {
    let (state, fixture) = (State::in_memory(""), |name| Path::new(STATE_1).with_file_name(name));
    restore(&fixture("tokens-1/tokens"), &state, Path::new("state/tokens"));
    restore(&fixture("revoked-1/revoked"), &state, Path::new("state/revoked"));
    let token = fs::read_to_string(fixture("tokens-1/token.txt")).unwrap();
    let revoked = Key::from_pem(fs::read_to_string(fixture("state-1/web1.pem")).unwrap());
    let daemon = Daemon::start(&state);
    let gets_in = |(id, key)| {
        let grains = rmpv::Value::Map(vec![("saltgate_token".into(), token.as_str().into())]);
        let request = Minion::with_key(id, key).request().set("autosign_grains", grains);
        request.send_to(daemon.address).is_accepted()
    };
    assert_eq!([("web2", &revoked), ("web3", Key::nth(0))].map(gets_in), [false, true]);
}

/// Nodes of different releases must also derive the same keys from it.
#[test]
fn a_database_of_version_1_opens() {
    use crate::support::Database;
    use crate::support::enrolment::command;

    let (database, fixture) = (Database::fresh(), Path::new(STATE_1).with_file_name("database-1"));
    let read = |name: &str| fs::read_to_string(fixture.join(name)).unwrap();
    database.restore(&format!("SET ROLE {};\n{}", database.user(), read("dump.sql")));
    let state = State::empty();
    state.configure(&format!("store = '{}'\npublish_session = 4294967295", database.url()));
    state.write("state/master.pem", read("../state-1/state/master.pem"));
    assert_eq!(command(&state, "key -L --out=json").ok().out, read("keys.json"));
    assert_eq!(command(&state, "audit --json").ok().out, read("audit.jsonl"));
    command(&state, "minions").ok().says("127.0.0.1");

    let daemon = Daemon::start(&state);
    let key = Key::from_pem(read("../state-1/web1.pem"));
    let master = rsa::PublicKey::from_public_key_pem(&read("../state-1/state/master.pub")).unwrap();
    let sign_in = |id: &str| {
        let grains = rmpv::Value::Map(vec![("saltgate_token".into(), read("token.txt").into())]);
        let key = if id.starts_with("new") { Key::nth(0) } else { &key };
        let minion = Minion { master: master.clone(), ..Minion::with_key(id, key) };
        minion.request().set("autosign_grains", grains).send_to(daemon.address)
    };
    let grant = sign_in("web1").grant();
    let derived = [grant.aes, grant.session].map(|key| String::from_utf8(key).unwrap() + "\n");
    assert_eq!(derived.concat(), read("derived.txt"));
    // Its audit log says that the key of node1 was revoked after the token was made.
    let ids = ["reserved", "banned", "node1", "alias", "new1", "new2"];
    assert_eq!(ids.map(|id| sign_in(id).is_accepted()), [false, false, false, false, true, false]);
    command(&state, "fsck").ok();
}

/// The dump is older than the node's copy of the revocations, as after a restore.
#[test]
fn a_database_of_version_2_opens_with_its_policy_and_a_nodes_revocations() {
    use crate::support::Database;
    use crate::support::enrolment::{command, tokens};

    let (database, fixture) = (Database::fresh(), Path::new(STATE_1).with_file_name("database-2"));
    let read = |name: &str| fs::read_to_string(fixture.join(name)).unwrap();
    database.restore(&format!("SET ROLE {};\n{}", database.user(), read("dump.sql")));
    let state = State::empty();
    state.configure(&format!("store = '{}'\n{}", database.url(), read("settings.toml")));
    state.write("rejects", "test-*\n");
    state.write("state/master.pem", read("../state-1/state/master.pem"));
    state.write("state/revocations.jsonl", read("revocations.jsonl"));
    let _daemon = Daemon::start(&state);
    let expected = ["denied/web1", "pending/waiting", "rejected/banned", "rejected/reserved"];
    assert_eq!((database.keys(), tokens(&state).len()), (expected.map(Into::into).into(), 1));
    command(&state, "policy test db1 --from 10.0.0.1").ok().says("hold, by rule 1");
}

/// Its record has a revocation that was made while the database was down.
#[test]
fn a_database_of_version_3_opens_with_a_masters_name_and_mirror() {
    use crate::masters::rig::Idle;
    use crate::support::Database;

    let (database, fixture) = (Database::fresh(), Path::new(STATE_1).with_file_name("database-3"));
    let read = |name: &str| fs::read_to_string(fixture.join(name)).unwrap();
    database.restore(&format!("SET ROLE {};\n{}", database.user(), read("dump.sql")));
    let idle = Idle::new(&database, "renamed");
    for name in ["database", "master-name", "mirror.jsonl"] {
        idle.site.state.write(format!("state/{name}"), read(name));
    }
    idle.site.state.write("pki/minions/stays", read("../history-1/web1.pub"));
    let host = idle.start("");
    host.settle();
    assert_eq!([database.keys(), host.keys()], [["accepted/stays"]; 2]);
    host.run("status").ok().says("salt1: connected");
    host.run("why stays").ok().says("192.0.2.7");
    host.run("audit stays").ok().says("master=salt1");
}

/// The reader passes over what it cannot parse, so a renamed field would lose lines in silence.
#[test]
fn every_kind_of_audit_line_of_format_1_is_read_whole() {
    let (state, fixture) = (state_with(&[]), Path::new(STATE_1).with_file_name("audit-1/audit"));
    restore(&fixture, &state, Path::new("state/audit"));
    let files = fixture.read_dir().unwrap().map(|file| fs::read_to_string(file.unwrap().path()));
    let stored: String = files.map(Result::unwrap).collect();
    let mut stored = Vec::from_iter(stored.lines());
    stored.sort_unstable();
    let printed = stdout(saltgate("audit", &state).arg("--json"));
    assert_eq!(Vec::from_iter(printed.lines()), stored);
}

/// web1.example has joined and pins the new key of a change, and one token of version 2 is unused.
fn check_join_and_change(state: &State) {
    use crate::rekey::{keys, sign_in, status};
    use crate::support::enrolment::tokens;

    let daemon = Daemon::start(state);
    assert_eq!(status(state)["on_new"], 1);
    assert_eq!(tokens(state).len(), 1);
    for (id, key) in ["late1", "late2"].into_iter().zip(keys(state)) {
        sign_in(id, &key, daemon.address);
    }
    assert!(!daemon.log().contains("the master key has changed"));
}

#[test]
fn joined_instances_and_a_change_of_the_master_key_of_format_1_open() {
    let state = State::empty();
    restore(&Path::new(STATE_1).with_file_name("joins-1"), &state, Path::new(""));
    state.configure("auto_accept = true");
    check_join_and_change(&state);
    let disk = saltgate_core::state::Disk::open_state(&state.dir()).unwrap();
    assert_eq!(saltgate_core::instances::Joined::all_in(&disk).unwrap().len(), 1);
}

#[test]
fn a_database_of_version_4_opens_with_its_instances_and_its_change_of_the_master_key() {
    let database = crate::support::Database::fresh();
    let (state, fixture) = (State::empty(), Path::new(STATE_1).with_file_name("database-4"));
    let dump = fs::read_to_string(fixture.join("dump.sql")).unwrap();
    database.restore(&format!("SET ROLE {};\n{dump}", database.user()));
    restore(&fixture, &state, Path::new(""));
    fs::create_dir(state.path("state/keys")).unwrap();
    for id in ["late1", "late2"] {
        database.put_key("accepted", id, &Key::nth(0).public_pem);
    }
    state.configure("");
    state.name_store(&database);
    check_join_and_change(&state);
    assert_eq!(database.sql("SELECT count(*) FROM saltgate.instances"), "1");
}
