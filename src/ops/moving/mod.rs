//! Moving a state folder's keys, tokens, audit log and history into a database, and back out.
//!
//! While either move is under way, the folder is marked as a node's and also holds key files. No
//! daemon serves such a folder. So a move that is cut short can simply be run again.

mod aside;
mod move_in;
mod move_out;

use std::path::PathBuf;

use anyhow::Context;
use saltgate_core::secrets::master_files::{MASTER, MasterKeySettings};
use saltgate_core::secrets::saved::SavedPair;
use saltgate_core::state::Disk;
use saltgate_postgres::moving::Copied;
use saltgate_proto::crypto::PublicKey;
use saltgate_stock_master::key_folder;
use serde::Serialize;

pub use move_in::move_in;
pub use move_out::{copy_out, move_out};

/// While this empty file and the mark are both there, the folder's key files are half a copy.
const UNFINISHED_MOVE_OUT: &str = "unfinished-move-out";

/// What a move has done.
#[derive(Serialize)]
pub struct Moved {
    /// Its `keys` are empty if an earlier run copied everything.
    #[serde(flatten)]
    pub copied: Copied,
    /// Where the folder's own files are now, if it had any.
    pub kept_at: Option<PathBuf>,
}

fn master_key(state: &Disk, settings: &MasterKeySettings) -> anyhow::Result<PublicKey> {
    key_folder::master_finger(state, settings)?;
    let pair = SavedPair::in_folder(MASTER, state.path(), settings)?;
    pair.map(|pair| pair.key).with_context(|| {
        format!(
            "{} holds no master key; copy master.pem and master.pub there",
            state.path().display()
        )
    })
}
