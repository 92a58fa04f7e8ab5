//! Several nodes on one PostgreSQL.

mod audit;
mod history_moving;
mod moving;
mod rig;
mod tokens;
