//! Runs a test that was written for files on PostgreSQL too.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use super::{Database, State};

thread_local! {
    static IS_ON_POSTGRES: Cell<bool> = const { Cell::new(false) };
}

/// Runs these tests of the enclosing module again. Each [`State`] then has a database of its own.
macro_rules! also_on_postgres {
    ($($test:ident),* $(,)?) => {
        mod on_postgres {
            $(#[test]
            fn $test() {
                $crate::support::on_postgres(super::$test);
            })*
        }
    };
}
pub(crate) use also_on_postgres;

pub fn on_postgres(test: fn()) {
    IS_ON_POSTGRES.set(true);
    test();
    IS_ON_POSTGRES.set(false);
}

/// A database with the schema in it, if this test is to have one.
pub(super) fn database_for_this_test() -> Option<Database> {
    IS_ON_POSTGRES.get().then(Database::with_schema)
}

impl Database {
    /// A new one with saltgate's tables, and no keys.
    pub fn with_schema() -> Self {
        use saltgate_postgres::{Database as Open, DatabaseSettings};
        let database = Self::fresh();
        let url = database.url().try_into().unwrap();
        Open::open(&DatabaseSettings { url, password_file: None, ca_file: None }).unwrap();
        database
    }

    /// Writes a key behind the nodes' backs, in place of any that the id has.
    pub fn put_key(&self, folder: &str, id: &str, content: impl AsRef<[u8]>) {
        let (id, pem) = (text(id), hex::encode(content));
        // The lock comes first, or the DELETE would miss a row that a node is writing just now.
        self.sql(&format!(
            "DO $$ BEGIN PERFORM FROM saltgate.fleet FOR UPDATE; END $$;
            DELETE FROM saltgate.keys WHERE id = {id} AND (state = 'denied') = ('{folder}' = 'denied');
            INSERT INTO saltgate.keys (id, state, pem) VALUES ({id}, '{folder}', '\\x{pem}')"
        ));
    }

    pub fn remove_key(&self, folder: &str, id: &str) {
        self.sql(&format!("DELETE FROM {}", row(folder, id)));
    }

    pub fn key_text(&self, folder: &str, id: &str) -> String {
        unhex(&self.sql(&format!("SELECT encode(pem, 'hex') FROM {}", row(folder, id))))
    }

    /// Every key, as `state/id`, sorted.
    pub fn keys(&self) -> Vec<String> {
        let names =
            "SELECT encode(convert_to(state || '/' || id, 'UTF8'), 'hex') FROM saltgate.keys";
        let mut keys = Vec::from_iter(self.sql(names).lines().map(unhex));
        keys.sort();
        keys
    }
}

impl State {
    /// With a database, waits until a daemon on this folder has all changes, as one on files does.
    pub fn settle(&self) {
        let socket = self.database().and(UnixStream::connect(self.dir().join("control.sock")).ok());
        if let Some(mut socket) = socket {
            socket.write_all(b"{\"version\": 1, \"command\": \"publish_key\"}\n").unwrap();
            BufReader::new(socket).read_line(&mut String::new()).unwrap();
        }
    }
}

fn row(folder: &str, id: &str) -> String {
    format!("saltgate.keys WHERE state = '{folder}' AND id = {}", text(id))
}

fn text(text: &str) -> String {
    format!("convert_from('\\x{}', 'UTF8')", hex::encode(text))
}

fn unhex(digits: &str) -> String {
    String::from_utf8(hex::decode(digits).unwrap()).unwrap()
}
