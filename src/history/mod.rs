//! Recording the history of sign-ins, and what the commands conclude from it.

mod diagnosis;
mod key_file;
mod location;
mod locked_out;
mod recorder;
mod sightings_export;
mod similar;
mod sqlite;

pub use diagnosis::{Diagnosis, diagnose};
pub use key_file::{KeyFile, MinionSummary, key_files, map_attempts};
pub use location::HistoryLocation;
pub use locked_out::LockedOut;
pub use recorder::Recorder;
pub use sightings_export::SightingsExport;
pub use similar::similar_ids;
pub use sqlite::{DATABASE, HISTORY, HistoryFile, check_copy, copy_in, copy_out, copy_to};
