//! The password and TLS.

use crate::support::operator::{Ran, key};
use crate::support::{
    Daemon, Database, Minion, Postgres, SelfSigned, State, saltgate, saved_forms,
};

fn without_password(database: &Database) -> String {
    database.url().replace(&format!(":{}@", database.password()), "@")
}

#[test]
fn the_password_comes_from_a_file_however_it_is_saved_or_from_the_environment() {
    let database = Database::fresh();
    let state = State::node(&without_password(&database), "");
    key(&state, "-L").fails_with("SALTGATE_STORE_PASSWORD");
    let list = |password| Ran::of(saltgate("key", &state).env("SALTGATE_STORE_PASSWORD", password));
    list(database.password()).ok();
    list("wrong").fails_with("store_password_file");

    let state = State::node(&without_password(&database), "store_password_file = 'password'");
    for (name, form) in saved_forms(&format!("{}\n", database.password())) {
        state.write("password", form);
        match name {
            "comment on top" => key(&state, "-L").fails_with("one line"),
            "indented" => key(&state, "-L").fails_with("password authentication failed"),
            _ => key(&state, "-L").ok(),
        };
    }
}

#[test]
fn a_password_in_the_url_is_in_no_log_or_message() {
    let database = Database::fresh();
    let (link, password) = (database.link(), database.password());
    let url = database.url_at(link.address);
    let state = State::node(&url, "[log]\nlevel = 'debug'");
    let daemon = Daemon::start(&state);
    Minion::new("web1").sign_in(daemon.address);
    let why = Ran::of(saltgate("why", &state).args(["web1", "--store", &url])).ok();
    link.cut();
    daemon.logged(&["database is lost", &database.name]);
    let mut said = daemon.log() + &why.out + &why.err;
    let typos = [("postgres", "mysql"), ("sslmode", "ssl"), ("@", "@@"), ("@", ""), ("?", "?")];
    for url in typos.map(|(right, wrong)| url.replace(right, wrong)) {
        said += &key(&State::empty(), &format!("--store {url}")).fails_with("saltgate: ").err;
        said += &Daemon::refusal(&State::node(&url, ""));
    }
    assert!(!said.contains(password), "{said}");
}

#[test]
fn tls_is_required_and_verified_unless_the_url_turns_it_off() {
    let plain = Database::fresh();
    for mode in ["", "?sslmode=prefer"] {
        let state = State::node(&plain.url().replace("?sslmode=disable", mode), "");
        key(&state, "-L").fails_with("server does not support TLS").says("sslmode=disable");
    }

    let files = State::empty();
    SelfSigned::install(&files);
    let database = Postgres::with_tls(&files).database();
    let (url, authority) =
        (database.url().replace("?sslmode=disable", ""), files.path("server.crt"));
    let trusting = format!("store_ca_file = '{}'", authority.display());
    key(&State::node(&url, ""), "-L").fails_with("certificate").says("store_ca_file");
    let other_name = url.replace("127.0.0.1", "localhost");
    key(&State::node(&other_name, &trusting), "-L").fails_with("not valid for name");
    let as_for_psql = format!("{url}?sslmode=verify-full&sslrootcert={}", authority.display());
    key(&State::node(&as_for_psql, ""), "-L").ok();

    let state = State::node(&url, &trusting);
    let daemon = Daemon::start(&state);
    Minion::new("web1").sign_in(daemon.address);
    let sessions = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
        WHERE application_name = 'saltgate'";
    assert_eq!(
        (database.sql(sessions), database.keys()),
        ("t".into(), vec!["pending/web1".into()])
    );
    for (_, form) in saved_forms(&std::fs::read_to_string(&authority).unwrap()) {
        files.write("server.crt", form);
        key(&state, "-L").ok();
    }
}
