//! The history's way into the database and back.

use rusqlite::types::Value;
use saltgate::internal::Config;
use saltgate::internal::history::{check_copy, copy_in, copy_out};
use saltgate_core::state::Disk;
use saltgate_postgres::InDatabase;

use crate::history::database as file_of;
use crate::support::operator::state_with;
use crate::support::{Database, State};

fn content(state: &State) -> [Vec<Vec<Value>>; 2] {
    ["sightings", "watches"].map(|table| {
        let file = file_of(state);
        let mut query = file.prepare(&format!("SELECT * FROM {table}")).unwrap();
        let width = query.column_count();
        let rows = query.query_map([], |row| (0..width).map(|column| row.get(column)).collect());
        rows.unwrap().map(Result::unwrap).collect()
    })
}

#[test]
fn every_row_and_watch_survives_both_ways_and_replaces_what_was_there() {
    let ([from, to], database) = ([(); 2].map(|()| state_with(&[])), Database::fresh());
    from.write(
        "state/history/history.db",
        include_bytes!("../fixtures/history-1/history/history.db"),
    );
    to.write("state/history/history.db", "stale and damaged");
    let more = "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 6000)
        INSERT INTO sightings SELECT 'é' || n, '::ffff:10.0.0.1', 'shed', x'', 0, n, n + 1, 7, 'ws', NULL,
            'a' || char(0) || 'b' FROM numbers";
    file_of(&from).execute(more, []).unwrap();

    let node = State::node(&database.url(), "");
    let settings = Config::load(Some(&node.config_file())).unwrap().database();
    let store = saltgate_core::sign_in::KeyLocation::open(&settings.unwrap(), &node.dir()).unwrap();
    let [source, target] = [&from, &to].map(|state| Disk::open_state(&state.dir()).unwrap());
    let moved = store.database().unwrap().run_slow(async |client| {
        let transaction = client.transaction().await?;
        copy_in(&source, &transaction, None).await?;
        copy_in(&source, &transaction, None).await?;
        copy_out(&transaction, &target).await?;
        Ok(transaction.commit().await?)
    });
    moved.unwrap();
    check_copy(&to.dir().join("history/history.db")).unwrap();
    let [sightings, watches] = content(&from);
    assert_eq!(
        database.sql("SELECT others + admitted FROM saltgate.history"),
        sightings.len().to_string()
    );
    assert!(!watches.is_empty() && content(&to) == [sightings, watches]);
}
