//! The state folder, and a key folder in Salt's layout: their names, their locks, and every system
//! call that touches them.

mod disk;
mod home;
mod layout;
mod placeholder;
mod revoked;
mod root;
mod rotation_request;
mod state_dir;

pub use disk::{Disk, DiskHook, Lookup, Step, StoreError};
pub use home::{JOINED, Joined, MASTER_RECORD, MEMBER, Member, master_record, recorded_master};
pub use layout::{Folder, KEYS, Layout, SHARDS, Shard};
pub use placeholder::Placeholder;
pub use revoked::REVOKED;
pub use rotation_request::{RotationRequest, RotationRequests};
pub use state_dir::{
    AUDIT, AUTOSIGN_STUBS, FORMAT_FILE, IMPORTED, INSTANCES, KEY_RECORD, LAST_MASTER_KEY,
    MIRROR_RECORD, REKEY_PINS, REKEY_RECORD, REPLACED, ROTATE, SEEN_REVOCATIONS, SPOOL, STAGING,
    TOKENS, UNFINISHED_IMPORT, UNFINISHED_MERGE, UNFINISHED_RESTORE, UPSTREAM_SPOOL,
};
