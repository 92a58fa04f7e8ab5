//! Which state folder may serve which database, and the schema's life.

use std::fs;

use saltgate_postgres::{Database as Open, DatabaseSettings};

use crate::ops::import::{import, salt_master};
use crate::support::operator::{Ran, key, pem};
use crate::support::{Daemon, Database, Key, Minion, Node, State, saltgate};

fn setting(database: &Database) -> String {
    format!("store = '{}'", database.url())
}

#[test]
fn the_first_node_may_make_the_master_key_and_no_other_key_joins() {
    let database = Database::fresh();
    let [first, keyless] = [(); 2].map(|()| State::empty());
    [&first, &keyless].into_iter().for_each(|state| state.configure(&setting(&database)));
    let _daemon = Daemon::start(&first);
    assert!(Daemon::refusal(&keyless).contains("has none; copy master.pem"));
    assert!(!keyless.dir().join("master.pem").exists());

    let other = State::node(&database.url(), "");
    assert!(Daemon::refusal(&other).contains("its nodes have another master key"));
    assert!(!other.dir().join("database").exists());
    let pki = salt_master(&[("minions/web1", 0)]);
    pki.configure(&setting(&database));
    import(&pki).fails_with("its nodes have another master key");
    assert_eq!(database.keys(), [""; 0]);

    keyless.write("state/master.pem", fs::read(first.dir().join("master.pem")).unwrap());
    Daemon::start(&keyless);
}

#[test]
fn a_folder_that_has_joined_is_of_no_use_without_that_very_database() {
    let (database, other) = (Database::fresh(), Database::fresh());
    let state = State::node(&database.url(), "");
    drop(Daemon::start(&state));
    state.write("pki/master.pem", &Key::master().private_pem);
    for (settings, refusal) in
        [("", "name that with --store"), (&*setting(&other), "not the database")]
    {
        state.configure(settings);
        assert!(Daemon::refusal(&state).contains(refusal));
        key(&state, "-L").fails_with(refusal);
        key(&state, "-d web1 -y").fails_with(refusal);
        import(&state).fails_with(refusal);
        Ran::of(saltgate("export", &state).arg(state.path("out"))).fails_with(refusal);
    }
    assert!(
        !fs::read_to_string(state.dir().join("database")).unwrap().contains(database.password())
    );
}

#[test]
fn keys_in_files_are_not_hidden_by_a_database() {
    let state = State::node(&Database::fresh().url(), "auto_accept = true");
    state.put_key("rejected", "web1", pem(0));
    assert!(Daemon::refusal(&state).contains("saltgate store move-in"));
}

#[test]
fn no_node_starts_while_an_import_is_unfinished_and_none_brings_a_deleted_key_back() {
    let database = Database::fresh();
    let [first, second] =
        [(); 2].map(|()| salt_master(&[("minions/web1", 0), ("minions/web2", 0)]));
    [&first, &second].into_iter().for_each(|state| state.configure(&setting(&database)));
    key(&first, "-L").ok();
    database.sql("ALTER TABLE saltgate.keys ADD CONSTRAINT fault CHECK (id <> 'web2')");
    import(&first).fails_with("unfinished");
    let node = State::node(&database.url(), "auto_accept = true");
    assert!(Daemon::refusal(&node).contains("unfinished"));

    database.sql("ALTER TABLE saltgate.keys DROP CONSTRAINT fault");
    import(&first).ok();
    assert!(Minion::new("web2").sign_in(Daemon::start(&node).address).is_accepted());
    key(&node, "-d web1 -y").ok();
    import(&second).ok();
    assert_eq!(database.keys(), ["accepted/web2"]);
}

#[test]
fn a_command_needs_no_state_folder_and_makes_none() {
    let (database, state) = (Database::fresh(), State::empty());
    let node = Node::start(&database, "");
    Minion::new("web1").sign_in(node.daemon.address);
    key(&state, &format!("--store {} -a web1 -y", database.url())).ok();
    assert_eq!(database.keys(), ["accepted/web1"]);
    assert!(!state.dir().exists());
}

#[test]
fn a_later_release_migrates_once_and_whole_and_this_one_then_stays_out() {
    let database = Database::fresh();
    let node = Node::start(&database, "auto_accept = true");
    Minion::new("web1").sign_in(node.daemon.address).grant();
    let url = database.url().try_into().unwrap();
    let settings = DatabaseSettings { url, password_file: None, ca_file: None };
    let step = "CREATE TABLE later (); SELECT pg_sleep(0.2)";
    assert!(Open::open_as_of(&settings, &[&[step], &["no such statement"]]).is_err());
    assert_eq!(database.sql("TABLE saltgate.format"), "4");
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| Open::open_as_of(&settings, &[&[step]]).unwrap()));
    });
    assert_eq!(database.sql("TABLE saltgate.format"), "5");
    assert_eq!(database.keys(), ["accepted/web1"]);
    key(&node.state, "-L").fails_with("its schema is version 5, not 4; use a newer saltgate");
    node.daemon.logged(&["database is lost", "newer saltgate"]);
}
