//! `fsck`, `doctor` and `status` with a database.

use serde_json::json;

use super::history::{desk, set_clock};
use crate::history::{HOSTILE, assert_inert, ids, json_of, run, sign_in_from, why};
use crate::ops::doctor::{assert_finds, findings};
use crate::support::enrolment::token;
use crate::support::operator::{fingerprint, key, pem};
use crate::support::{Database, Key, Minion, Node, Postgres, Reply, State, wait_until};

#[test]
fn damaged_rows_are_set_aside_and_their_ids_stay_reserved() {
    let database = Database::fresh();
    let Node { daemon, state, link: _link } = Node::start(&database, "");
    database.put_key("accepted", "web1", pem(0));
    assert_eq!(run("fsck", &state, &[]).ok().out.lines().count(), 1);
    for (folder, id) in [("accepted", HOSTILE), ("denied", "web1"), ("pending", "a/b")] {
        database.put_key(folder, id, "torn");
    }
    database.sql("UPDATE saltgate.fleet SET rejected = 7");
    let before = database.keys();
    let found = run("fsck", &state, &[]).fails_with("Problems left: 4.");
    assert_inert(&found.says("saltgate.keys/denied/web1").says("impossible name").says("counts"));
    assert_eq!((database.keys(), database.key_text("accepted", HOSTILE)), (before, "torn".into()));

    run("fsck", &state, &["--repair"]).ok().says("Reserved ids: 1. Set aside: 3.");
    run("fsck", &state, &[]).ok().says("Sound keys: 1. Reserved ids: 1.");
    assert_eq!(database.sql("SELECT count(*) FROM saltgate.quarantine WHERE pem = 'torn'"), "3");
    assert_eq!(run("audit", &state, &[]).ok().out.matches("saltgate.quarantine/").count(), 3);
    assert_eq!(Minion::new(HOSTILE).sign_in(daemon.address), Reply::Pending);
    assert_eq!(database.keys(), [format!("accepted/{HOSTILE}"), "accepted/web1".into()]);
}

#[test]
fn what_only_an_operator_can_mend_is_named() {
    let database = Database::fresh();
    let Node { state, link: _link, .. } = Node::start(&database, "");
    token(&state, "");
    database.sql(
        "UPDATE saltgate.tokens SET record = 'torn';
        ALTER TABLE saltgate.keys DISABLE TRIGGER note_delete",
    );
    state.write(state.key_path("accepted", "web1"), pem(0));
    state.write("state/master.pem", &Key::nth(1).private_pem);
    state.write("state/master.pub", pem(1));
    let found = run("fsck", &state, &["--repair"]).fails_with("Problems left: 4.");
    found.says("token revoke").says("a trigger is off").says("hides").says("not the master key");
    state.configure("");
    run("fsck", &state, &[]).fails_with("name that with --store");
    assert_finds(&state, "state", &["problem", "name that with --store"]);
}

#[test]
fn doctor_judges_the_database() {
    let database = Postgres::private(&["--durable"]).database();
    let fresh = desk(&database.url());
    assert_finds(&fresh, "database", &["warning", "no master key yet"]);
    assert_finds(&fresh, "state", &["warning", "this host is no node"]);
    let Node { daemon: _daemon, state, link } = Node::start(&database, "");
    run("doctor", &state, &[]).ok().says("without TLS; nodes that serve: 1");
    assert_eq!(findings(&state, "database"), [""; 0]);

    let _unrecorded = Node::start(&database, "history = false");

    database.sql(&format!("ALTER DATABASE {} CONNECTION LIMIT 20", database.name));
    set_clock(&database, "-1 minute");
    let found = findings(&state, "database").join("\n");
    for part in ["room for 20", "by 1\n", "can be pruned: 1", "s apart"] {
        assert!(found.contains(part), "{part} in {found}");
    }

    state.chmod(state.config_file(), 0o644);
    assert_finds(&state, "files", &["anyone can read", "saltgate.toml"]);
    let url = database.url().replace(&format!(":{}", database.password()), "");
    let other = State::node(&url, "store_password_file = 'password'");
    other.chmod(other.write("password", database.password()), 0o644);
    other.chmod(other.config_file(), 0o644);
    let found = findings(&other, "files");
    assert!(found.len() == 1 && found[0].ends_with("/password"), "{found:?}");

    assert_finds(&desk(&Database::fresh().url()), "database", &["problem: fsync is off"]);

    link.cut();
    assert_finds(&state, "database", &["problem", "check the setting `store`"]);
    assert!(!run("doctor", &state, &[]).out.contains(database.password()));
}

#[test]
fn status_shows_the_keys_of_all_nodes_and_answers_without_the_database() {
    let database = Database::fresh();
    let [here, there] = Node::several(&database, "");
    assert_eq!(json_of("status", &here.state, &[])["pending"], json!([]));
    database.sql(&format!(
        "INSERT INTO saltgate.keys (id, state, pem, written)
        SELECT n, 'pending', '{}', now() - n * interval '1 hour' FROM generate_series(1, 2000) n",
        pem(1)
    ));
    key(&there.state, "-ya 1").ok();
    sign_in_from(7, &Minion::new("web9"), there.daemon.address);
    why(&there.state, "web9");
    let status = json_of("status", &here.state, &[]);
    assert_eq!(status["keys"], json!({"accepted": 1, "pending": 2000, "rejected": 0, "denied": 0}));
    let pending = &status["pending"];
    assert_eq!(
        (ids(pending).len(), &ids(pending)[..2]),
        (20, &["web9".to_owned(), "2".into()][..])
    );
    assert_eq!(
        [&pending[0]["address"], &pending[0]["fingerprint"]],
        ["127.0.0.7", &fingerprint(pem(0))]
    );
    assert_eq!(pending[1]["age_seconds"].as_u64().unwrap() / 3600, 2);

    here.link.freeze();
    wait_until("the node to notice", || !here.is_ready());
    run("status", &here.state, &[]).fails_with("NOT READY").says("cannot be counted");
}
