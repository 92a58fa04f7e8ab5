//! Several nodes on one PostgreSQL.

mod rig;
