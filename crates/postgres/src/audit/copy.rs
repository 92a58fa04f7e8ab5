//! Copying the log, line for line, between a state folder and a database.

use std::io::{BufWriter, Write};

use deadpool_postgres::Transaction;
use rustix::fs::OFlags;
use saltgate_core::audit::{GENERATIONS, Line, Stream, read_file};
use saltgate_core::os::files;
use saltgate_core::state::{AUDIT, Disk};

use super::{GENERATION, Rows, each_text};

/// Torn lines, which no reader shows, are passed over.
pub async fn copy_in(state: &Disk, transaction: &Transaction<'_>) -> anyhow::Result<()> {
    for stream in Stream::ALL {
        for path in (0..GENERATIONS).rev().map(|generation| stream.path(generation)) {
            let mut rows = Rows::default();
            let mut keep = |line: Line, text: &[u8]| {
                rows.push(stream, line.time, String::from_utf8_lossy(text.trim_ascii()).into());
            };
            let file = state.open_at(&path, OFlags::RDONLY);
            let read = files::optional(file.and_then(|file| read_file(file, 0, &mut keep)));
            read.map_err(|cause| state.error(&path, cause))?;
            rows.insert(transaction).await?;
        }
    }
    Ok(())
}

/// Into a folder without a log. Nothing is synced.
pub async fn copy_out(transaction: &Transaction<'_>, state: &Disk) -> anyhow::Result<()> {
    for stream in Stream::ALL {
        let query = "SELECT coalesce(max(place), 0) FROM audit WHERE stream = $1";
        let newest: i64 = transaction.query_one(query, &[&stream.name()]).await?.try_get(0)?;
        let mut generations: [Option<BufWriter<_>>; GENERATIONS as usize] = Default::default();
        each_text(transaction, stream, "", |place, text| {
            let age = u32::try_from(newest / GENERATION - place / GENERATION)?.min(GENERATIONS - 1);
            let file = match &mut generations[age as usize] {
                Some(file) => file,
                none => {
                    state.make_folder(AUDIT)?;
                    none.insert(BufWriter::new(state.open_marker(&stream.path(age))?))
                }
            };
            Ok(writeln!(file, "{text}").map_err(|cause| state.error(&stream.path(age), cause))?)
        })
        .await?;
        let flushed = generations.iter_mut().flatten().try_for_each(Write::flush);
        flushed.map_err(|cause| state.error(AUDIT, cause))?;
    }
    Ok(())
}
