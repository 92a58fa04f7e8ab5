//! The URL, the password, TLS, and what is said when they are wrong.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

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

#[test]
fn urls_that_psql_takes_are_taken_and_each_hosts_error_is_named() {
    let database = Database::fresh();
    let (link, user, password) = (database.link(), database.user(), database.password());
    let (port, name) = (link.address.port(), &database.name);
    let url = |password| {
        format!(
            "postgres:///{name}?host=127.0.0.1,127.0.0.1&port={port},1&user={user}&password={password}\
             &application_name=me@here&connect_timeout=5&target_session_attrs=read-write&sslmode=disable"
        )
    };
    key(&State::node(&url(password), ""), "-L").ok();
    key(&State::node(&url("wrong"), ""), "-L")
        .fails_with(&format!("port {port}: password authentication failed"))
        .says("port 1: error connecting to server: Connection refused");
}

/// Takes one connection, and does with its startup packet what PgBouncer does: refuse its
/// `options`, or with `ignore_startup_parameters` pass it to `server` without them.
fn pooler(server: Option<SocketAddr>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (mut client, mut length) = (listener.accept().unwrap().0, [0; 4]);
        client.read_exact(&mut length).unwrap();
        let mut startup = vec![0; u32::from_be_bytes(length) as usize - 4];
        client.read_exact(&mut startup).unwrap();
        let Some(server) = server else {
            let fields = b"SFATAL\0C08P01\0Munsupported startup parameter: options\0\0";
            let length = u32::try_from(fields.len() + 4).unwrap().to_be_bytes();
            return client.write_all(&[b"E", &length[..], fields].concat()).unwrap();
        };
        // With a dot in its name, it is a setting that nothing reads.
        let at = startup.windows(8).position(|part| part == b"options\0").unwrap();
        startup[at + 3] = b'.';
        let server = TcpStream::connect(server).unwrap();
        (&server).write_all(&[&length[..], &startup].concat()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &server, &mut &client));
            let _ = std::io::copy(&mut &client, &mut &server);
            let _ = server.shutdown(std::net::Shutdown::Both);
        });
    });
    address
}

#[test]
fn a_pooler_in_the_way_is_named() {
    let database = Database::fresh();
    let link = database.link();
    for server in [None, Some(link.address)] {
        key(&State::node(&database.url_at(pooler(server)), ""), "-L").fails_with("PgBouncer");
    }
}

#[test]
#[ignore = "slow: it starts three database servers"]
fn a_certificate_made_as_in_postgresqls_manual_is_refused_with_what_it_needs() {
    let request = "openssl req -new -nodes -subj /CN=localhost";
    let self_signed = format!("{request} -x509 -out server.crt -keyout server.key");
    let signed = format!(
        "{request} -x509 -subj /CN=root -out root.crt -keyout root.key && \
         {request} -out server.csr -keyout server.key && \
         openssl x509 -req -in server.csr -CA root.crt -CAkey root.key -CAcreateserial -out server.crt"
    );
    let as_advised = format!(
        "{self_signed} -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    );
    for (recipe, root, works) in [
        (self_signed, "server.crt", false),
        (signed, "root.crt", false),
        (as_advised, "server.crt", true),
    ] {
        let files = State::empty();
        Ran::of(std::process::Command::new("sh").args(["-c", &recipe]).current_dir(files.path("")))
            .ok();
        let database = Postgres::with_tls(&files).database();
        let query = format!("sslmode=verify-full&sslrootcert={}", files.path(root).display());
        let url =
            database.url().replace("sslmode=disable", &query).replace("127.0.0.1", "localhost");
        let listed = key(&State::node(&url, ""), "-L");
        match works {
            true => listed.ok(),
            false => listed.fails_with("version 3").says("subjectAltName").says("not be a CA"),
        };
    }
}
