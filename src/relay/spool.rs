//! Job returns that were taken in and not delivered, kept from one run to the next.
//!
//! The file is a line that names the format, and then each envelope.

use anyhow::{Context, ensure};

use crate::store::Disk;
use crate::wire::scan::Scanner;

const FORMAT: &[u8] = b"saltgate returns 1\n";

/// Writes the file, if there is anything to keep.
pub fn save(disk: &Disk, name: &str, returns: &[impl AsRef<Vec<u8>>]) -> anyhow::Result<()> {
    if returns.is_empty() {
        return Ok(());
    }
    let mut bytes = FORMAT.to_vec();
    returns.iter().for_each(|envelope| bytes.extend(envelope.as_ref()));
    Ok(disk.replace_file(name, &bytes)?)
}

/// Reads the file, and leaves it there.
pub fn read(disk: &Disk, name: &str) -> anyhow::Result<Vec<Vec<u8>>> {
    // It is no larger than what earlier runs held in memory.
    let Some(file) = disk.read(name, isize::MAX.unsigned_abs())? else {
        return Ok(Vec::new());
    };
    parse(&file.bytes)
        .with_context(|| format!("{}; move it away", disk.path().join(name).display()))
}

/// Reads the file and removes it, so that no return is sent twice.
pub fn take(disk: &Disk, name: &str) -> anyhow::Result<Vec<Vec<u8>>> {
    let returns = read(disk, name)?;
    if disk.stat(name)?.is_some() {
        disk.remove(name)?;
        disk.sync(".")?;
    }
    Ok(returns)
}

fn parse(bytes: &[u8]) -> anyhow::Result<Vec<Vec<u8>>> {
    let mut rest = bytes.strip_prefix(FORMAT).context("its format is unknown")?;
    let mut returns = Vec::new();
    while let Ok(Some(length)) = Scanner::default().scan(rest, rest.len()) {
        returns.push(rest[..length].to_vec());
        rest = &rest[length..];
    }
    ensure!(rest.is_empty(), "it is damaged");
    Ok(returns)
}
