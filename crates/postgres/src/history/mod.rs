//! The history in the database, which all nodes write. Its times are by the database's clock.

mod reader;
mod rows;
mod writer;

pub use reader::{HistoryTables, wait_for_nodes};
pub use rows::{copy_in, copy_out};
pub use writer::Writer;

/// The database's clock, as a `Time`.
const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
