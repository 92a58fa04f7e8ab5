//! What is known of each minion's sign-ins, in SQLite or in the nodes' database. No decision on a
//! sign-in rests on it.

mod bounds;
mod database;
mod diagnosis;
mod evidence;
mod locked_out;
mod postgres;
mod reader;
mod recorder;
mod similar;
mod standing;
mod watch;
mod writer;

pub use database::{DATABASE, HISTORY, check_copy, copy_to};
pub use diagnosis::{Diagnosis, diagnose};
pub use evidence::{Evidence, note_shared_master_key, sign_of_other_masters};
pub use locked_out::LockedOut;
pub use postgres::{copy_in, copy_out};
pub use reader::{Attempt, History};
pub use recorder::Recorder;
pub use similar::similar_ids;
pub use standing::{KeyFile, StoredKeys};
pub use watch::Watch;
