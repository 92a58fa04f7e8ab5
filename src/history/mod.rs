//! What is known of each minion's sign-ins, in SQLite. No decision on a sign-in rests on it.

mod database;
mod diagnosis;
mod reader;
mod recorder;
mod similar;
mod standing;
mod writer;

pub use database::{DATABASE, HISTORY, check_copy, copy_to};
pub use diagnosis::{Diagnosis, diagnose};
pub use reader::{Attempt, History};
pub use recorder::Recorder;
pub use similar::similar_ids;
pub use standing::{KeyFile, Standing};
