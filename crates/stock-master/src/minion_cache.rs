//! What a stock master has cached of each minion.

use std::io;
use std::path::Path;

use saltgate_core::os::files;
use saltgate_proto::id::MinionId;

/// Removes a minion's grains, pillar and mine, wherever each release keeps them.
pub(crate) fn purge(cachedir: &Path, id: &MinionId) -> io::Result<()> {
    files::optional(std::fs::remove_dir_all(cachedir.join("minions").join(id.as_str())))?;
    for bank in ["grains", "pillar"] {
        match std::fs::remove_file(cachedir.join(bank).join([id.as_str(), "p"].join("."))) {
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {}
            removed => drop(files::optional(removed)?),
        }
    }
    Ok(())
}
