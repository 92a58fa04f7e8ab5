//! The history in a state folder, as an SQLite file: its format, and opening, copying and checking
//! it.

mod reader;
mod writer;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, params};
use saltgate_core::history::{Attempt, History};
use saltgate_core::state::Disk;
use saltgate_postgres::{Transaction, history as tables};
use saltgate_proto::crypto::Fingerprint;

pub use reader::HistoryFile;
use reader::{COLUMNS, attempt};
pub use writer::Writer;

/// The history's folder, in the state folder.
pub const HISTORY: &str = "history";
/// Its file.
pub const DATABASE: &str = "history/history.db";
const FORMAT: i32 = 1;
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Times are microseconds since 1970. A fingerprint is 32 bytes, or empty if there was no key.
const SCHEMA: &str = "
    CREATE TABLE sightings (
        id TEXT NOT NULL,
        address TEXT NOT NULL,
        outcome TEXT NOT NULL,
        fingerprint BLOB NOT NULL,
        admitted INTEGER NOT NULL,
        first INTEGER NOT NULL,
        last INTEGER NOT NULL,
        count INTEGER NOT NULL,
        transport TEXT NOT NULL,
        version INTEGER,
        reason TEXT,
        PRIMARY KEY (id, address, outcome, fingerprint)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE watches (start INTEGER PRIMARY KEY, end INTEGER NOT NULL) STRICT;
";
/// Its first nine parameters are also those of the update of a row.
const INSERT: &str = "INSERT INTO sightings VALUES (?1, ?2, ?3, ?4, ?11, ?10, ?5, ?6, ?7, ?8, ?9)";

fn connect(path: &Path) -> anyhow::Result<Connection> {
    // Opening a FIFO would never return.
    ensure!(path.symlink_metadata()?.is_file(), "it is not a regular file");
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE
        | OpenFlags::SQLITE_OPEN_NOFOLLOW
        | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let database = Connection::open_with_flags(path, flags)?;
    database.busy_timeout(LOCK_PATIENCE)?;
    // Root may be reading a file that another user wrote.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    Ok(database)
}

/// Whether the tables are there. It is an error if they are those of another format.
fn has_tables(database: &Connection) -> anyhow::Result<bool> {
    let found: i32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        [0, FORMAT].contains(&found),
        "its format is {found}, not {FORMAT}; use a newer saltgate"
    );
    Ok(found == FORMAT)
}

/// SQLite gives its side files to the database's owner, even when root opens it.
fn connect_in(state: &Disk) -> anyhow::Result<Connection> {
    connect(&state.path().canonicalize()?.join(DATABASE))
}

/// Opens the database, unless no daemon has made one yet.
fn open_existing(state: &Disk) -> anyhow::Result<Option<Connection>> {
    let open = || {
        let database = state.stat(DATABASE)?.map(|_| connect_in(state)).transpose()?;
        let usable = database.as_ref().map(has_tables).transpose()? == Some(true);
        anyhow::Ok(database.filter(|_| usable))
    };
    open().with_context(|| format!("cannot read {}", state.path().join(DATABASE).display()))
}

/// Opens the database for the daemon, and makes it first if it is missing.
fn open_for_writing(state: &Disk) -> anyhow::Result<Connection> {
    if state.stat(DATABASE)?.is_none() {
        state.make_folder(HISTORY)?;
        state.open_marker(DATABASE)?;
    }
    let database = connect_in(state)?;
    let has_tables = has_tables(&database)?;
    // A power cut may cost the latest batches, and never the database.
    database.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY;
         PRAGMA journal_size_limit = 16777216; PRAGMA max_page_count = 262144;",
    )?;
    if !has_tables {
        database
            .execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"))?;
    }
    Ok(database)
}

/// Writes the database as it is at one moment to a new file, and syncs it. A daemon may be
/// serving. Says whether there was a database. The copy's place is `history/history.db`.
pub fn copy_to(state: &Disk, target: &Path) -> anyhow::Result<bool> {
    let Some(database) = open_existing(state)? else {
        return Ok(false);
    };
    let copy = || {
        let file = File::options().write(true).create_new(true).mode(0o600).open(target)?;
        let path = target.canonicalize()?;
        database.execute("VACUUM INTO ?1", [path.to_str().context("its name is not UTF-8")?])?;
        anyhow::Ok(file.sync_all()?)
    };
    copy().with_context(|| format!("cannot copy the history to {}", target.display()))?;
    Ok(true)
}

/// Checks that a copy is whole, and of a format that this release reads.
pub fn check_copy(copy: &Path) -> anyhow::Result<()> {
    let check = || {
        let database = connect(&copy.canonicalize()?)?;
        ensure!(has_tables(&database)?, "it is not saltgate's history");
        let verdict: String =
            database.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        ensure!(verdict == "ok", "it is damaged: {verdict:?}");
        let history = HistoryFile(Some(database));
        history.watch()?;
        history.each_id(|_, _| {})
    };
    check().with_context(|| format!("cannot use {} as the history", copy.display()))
}

fn key_column(fingerprint: Option<&Fingerprint>) -> &[u8] {
    fingerprint.map_or(&[], |finger| finger.as_bytes())
}

/// Puts the folder's history in the database. For a `master`, it takes that one's name and whether
/// it is the first. Only a further master's history leaves the database's own in place.
pub async fn copy_in(
    state: &Disk,
    transaction: &Transaction<'_>,
    master: Option<(&str, bool)>,
) -> anyhow::Result<()> {
    let file = HistoryFile::open(state)?;
    let unreadable = || format!("cannot read {DATABASE}; if it is damaged, delete it");
    let (watch, all) = (file.watch()?, format!("SELECT {COLUMNS} FROM sightings ORDER BY id"));
    let watch = (watch, master.is_none_or(|(_, is_first)| is_first));
    let named = |attempt| Attempt { master: master.map(|(name, _)| name.into()), ..attempt };
    let Some(file) = &file.0 else {
        return tables::copy_in(transaction, watch, std::iter::empty()).await;
    };
    let mut query = file.prepare(&all).with_context(unreadable)?;
    let rows = query.query_and_then([], |row| anyhow::Ok((row.get(0)?, named(attempt(row)?))))?;
    tables::copy_in(transaction, watch, rows.map(|row| row.with_context(unreadable))).await
}

/// Puts the database's history in place of the folder's, durably. No daemon may serve the folder.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    for name in ["-wal", "-shm", ""].map(|ending| format!("{DATABASE}{ending}")) {
        state.stat(&name)?.map(|_| state.remove(&name)).transpose()?;
    }
    let file = open_for_writing(state)?;
    file.execute_batch("PRAGMA synchronous = FULL; BEGIN IMMEDIATE")?;
    let insert = |id: &str, attempt: Attempt| {
        let Attempt { outcome, first, last, count, transport, version, reason, .. } = &attempt;
        let (address, admitted) = (attempt.address.to_string(), attempt.is_admitted());
        let key = key_column(attempt.fingerprint.as_ref());
        let row = params![
            id, address, outcome, key, last, count, transport, version, reason, first, admitted
        ];
        Ok(file.prepare_cached(INSERT)?.execute(row).map(drop)?)
    };
    let watch = tables::copy_out(transaction, insert).await?;
    for (start, end) in watch.0 {
        file.execute("INSERT INTO watches VALUES (?1, ?2)", [start, end])?;
    }
    Ok(file.execute_batch("COMMIT")?)
}
