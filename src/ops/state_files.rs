//! What saltgate keeps at the top of a state folder. A backup and fsck both go by these names.

use saltgate_core::audit::AUDITED_KEYS;
use saltgate_core::autosign::RULE_FILES;
use saltgate_core::state::{
    AUDIT, AUTOSIGN_STUBS, Disk, FORMAT_FILE, IMPORTED, INSTANCES, JOINED, KEY_RECORD, KEYS,
    LAST_MASTER_KEY, MASTER_RECORD, MEMBER, MIRROR_RECORD, REKEY_PINS, REKEY_RECORD, REPLACED,
    REVOKED, ROTATE, SEEN_REVOCATIONS, SPOOL, STAGING, StoreError, TOKENS, UNFINISHED_IMPORT,
    UNFINISHED_MERGE, UNFINISHED_RESTORE, UPSTREAM_SPOOL,
};

use crate::history::HISTORY;

/// The folder where fsck keeps damage.
pub const QUARANTINE: &str = "quarantine";
/// The key that signs backups: a line that names the format, and the seed in hex.
pub const SIGNING_KEY: &str = "backup.key";
/// The files that say what saltgate has seen.
pub const RECORDS: [&str; 5] = [IMPORTED, INSTANCES, KEY_RECORD, AUDITED_KEYS, RULE_FILES];

/// Whether saltgate gives this name. The master's files and the control socket are not counted.
pub fn is_saltgates(name: &str) -> bool {
    match name {
        FORMAT_FILE | KEYS | TOKENS | AUDIT | HISTORY | AUTOSIGN_STUBS | REVOKED | REKEY_RECORD => {
            true
        }
        // These belong to one host, and are in no backup.
        JOINED | MASTER_RECORD | QUARANTINE | REPLACED | ROTATE | SIGNING_KEY | SPOOL | STAGING
        | MEMBER | MIRROR_RECORD | UNFINISHED_MERGE | UNFINISHED_IMPORT | UNFINISHED_RESTORE
        | UPSTREAM_SPOOL | REKEY_PINS | LAST_MASTER_KEY => true,
        _ => RECORDS.contains(&name) || SEEN_REVOCATIONS.contains(&name),
    }
}

/// The path of each entry of a folder. A missing folder is an empty one.
pub fn paths_in(disk: &Disk, folder: &str) -> Result<Vec<String>, StoreError> {
    let mut paths = Vec::new();
    disk.list(folder, |name| paths.push(format!("{folder}/{}", String::from_utf8_lossy(name))))?;
    Ok(paths)
}
