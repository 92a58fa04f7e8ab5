//! A real PostgreSQL, run by `tests/bin/postgres.py`, and databases in it.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};

use serde::Deserialize;

use super::operator::{Ran, start};
use super::{Link, State};

/// A server. It goes when it and all its databases are dropped, or with this process.
#[derive(Clone)]
pub struct Postgres(Arc<Running>);

struct Running {
    script: Mutex<Child>,
    facts: Facts,
}

#[derive(Deserialize)]
struct Facts {
    port: u16,
    user: String,
    password: String,
    programs: PathBuf,
    folder: PathBuf,
}

impl Postgres {
    /// A server for one test alone. The flags are the script's, such as `--set=NAME=VALUE`.
    pub fn private(flags: &[&str]) -> Self {
        let mut script =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bin/postgres.py"));
        script.args(flags).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut script = script.spawn().expect("tests/bin/postgres.py needs python3");
        let facts = serde_json::from_str(&answer(&mut script)).unwrap();
        Self(Arc::new(Running { script: Mutex::new(script), facts }))
    }

    /// One that also offers TLS, with what [`super::SelfSigned::install`] wrote in `state`.
    pub fn with_tls(state: &State) -> Self {
        let [cert, key] = ["server.crt", "server.key"].map(|name| state.path(name));
        Self::private(&["--tls", cert.to_str().unwrap(), key.to_str().unwrap()])
    }

    /// A new, empty database, whose owner is no superuser.
    pub fn database(&self) -> Database {
        let name = format!("test_{:x}", rand::random::<u64>());
        self.sql(&format!("CREATE DATABASE {name} OWNER {}", self.0.facts.user));
        Database { server: self.clone(), name }
    }

    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.0.facts.port).into()
    }

    /// Runs SQL as the superuser, outside the tests' databases.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.psql("postgres", sql)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.0.facts.folder.join("log")).unwrap()
    }

    /// Ends all sessions and shuts down in good order.
    pub fn stop(&self) {
        self.tell("stop");
    }

    /// Stops at once, with no checkpoint.
    pub fn crash(&self) {
        self.tell("crash");
    }

    /// Starts again on the same port, and returns when it takes connections.
    pub fn start(&self) {
        self.tell("start");
    }

    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    fn tell(&self, command: &str) {
        let mut script = self.0.script.lock().unwrap();
        writeln!(script.stdin.as_mut().unwrap(), "{command}").unwrap();
        assert_eq!(answer(&mut script), "ok\n");
    }

    fn client(&self, program: &str, database: &str) -> Command {
        let mut command = Command::new(self.0.facts.programs.join(program));
        command.arg(format!("--dbname=postgres://postgres@{}/{database}", self.address()));
        command.env("PGPASSWORD", &self.0.facts.password);
        command
    }

    #[track_caller]
    fn psql(&self, database: &str, sql: &str) -> String {
        Ran::of(self.client("psql", database).args(["-XqAtc", sql])).ok().out.trim_end().into()
    }
}

fn answer(script: &mut Child) -> String {
    let mut line = String::new();
    BufReader::new(script.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(!line.is_empty(), "no PostgreSQL: run tests/bin/install-package postgresql");
    line
}

impl Drop for Running {
    fn drop(&mut self) {
        // Waiting closes the script's input, which ends it.
        let _ = self.script.get_mut().map(Child::wait);
    }
}

#[derive(Clone)]
pub struct Database {
    pub server: Postgres,
    pub name: String,
}

impl Database {
    /// A new, empty one on the server that all tests share, and that none may stop.
    pub fn fresh() -> Self {
        static SHARED: LazyLock<Postgres> = LazyLock::new(|| Postgres::private(&[]));
        SHARED.database()
    }

    pub fn user(&self) -> &str {
        &self.server.0.facts.user
    }

    pub fn password(&self) -> &str {
        &self.server.0.facts.password
    }

    /// With the password, and without TLS.
    pub fn url(&self) -> String {
        self.url_at(self.server.address())
    }

    /// The same through another address, such as a link's.
    pub fn url_at(&self, address: SocketAddr) -> String {
        let (user, password) = (self.user(), self.password());
        format!("postgres://{user}:{password}@{address}/{}?sslmode=disable", self.name)
    }

    /// A new link to the server.
    pub fn link(&self) -> Link {
        Link::to(self.server.address())
    }

    /// Runs SQL as the superuser. Gives a line for each row, with `|` between the columns.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.server.psql(&self.name, sql)
    }

    /// Runs a part of a dump, statement by statement.
    pub fn restore(&self, script: &str) {
        let mut psql = self.server.client("psql", &self.name);
        let script = Vec::from_iter(script.lines().filter(|line| !line.contains("restrict ")));
        Ran::answered(start(psql.args(["-Xq", "--set=ON_ERROR_STOP=1"])), &script.join("\n")).ok();
    }

    /// What `pg_dump` writes. Binary columns are in hex.
    pub fn dump(&self) -> String {
        Ran::of(&mut self.server.client("pg_dump", &self.name)).ok().out
    }
}
