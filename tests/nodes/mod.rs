//! Several nodes on one PostgreSQL.

mod history_moving;
mod rig;
