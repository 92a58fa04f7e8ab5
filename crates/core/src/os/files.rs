//! Reading files that someone else may have changed, swapped or made a trap of.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::fs::{Mode, OFlags, Stat};
use saltgate_proto::text;
use zeroize::Zeroizing;

const MAX_SECRET_BYTES: usize = 64 * 1024;
/// ext4, XFS, Btrfs, tmpfs, ZFS, F2FS, overlayfs and bcachefs.
const LOCAL_FILE_SYSTEMS: [u32; 8] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0x794c_7630,
    0xca45_1a4e,
];

/// Whether `path` is on a file system that no other host changes.
pub fn is_local(path: &Path) -> io::Result<bool> {
    let kind = rustix::fs::statfs(path)?.f_type;
    Ok(LOCAL_FILE_SYSTEMS.iter().any(|&local| i128::from(local) == i128::from(kind)))
}

/// Tells one version of a file from another. Inodes are reused at once, so times count too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Survives a rename.
    pub inode: u64,
    /// The last change of content, name or mode, in nanoseconds since 1970.
    pub changed: i64,
    /// The last change of content, in nanoseconds since 1970.
    pub modified: i64,
    pub size: i64,
}

impl From<&Stat> for Identity {
    #[allow(clippy::useless_conversion, reason = "the field types differ between platforms")]
    fn from(stat: &Stat) -> Self {
        let nanoseconds = |seconds: i64, fraction| {
            let fraction = i64::try_from(fraction).unwrap_or_default();
            seconds.saturating_mul(1_000_000_000).saturating_add(fraction)
        };
        Self {
            inode: stat.st_ino.into(),
            changed: nanoseconds(stat.st_ctime.into(), stat.st_ctime_nsec),
            modified: nanoseconds(stat.st_mtime.into(), stat.st_mtime_nsec),
            size: stat.st_size.into(),
        }
    }
}

impl Identity {
    /// The time since the content last changed; none if that lies in the future.
    pub fn age(self) -> Duration {
        let age = u64::try_from(Self::now().saturating_sub(self.modified));
        Duration::from_nanos(age.unwrap_or_default())
    }

    /// The wall clock, on the scale of [`Identity::changed`].
    pub fn now() -> i64 {
        let since_1970 = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        i64::try_from(since_1970.as_nanos()).unwrap_or(i64::MAX)
    }
}

/// A file's content, with the facts of the very handle that was read.
pub struct Contents {
    pub bytes: Vec<u8>,
    /// Taken before the read, so a later change always shows.
    pub identity: Identity,
    pub owner: u32,
    pub mode: u32,
}

/// Reads a regular file of at most `limit` bytes, following links.
pub fn read(path: &Path, limit: usize) -> io::Result<Contents> {
    read_at(rustix::fs::CWD, path, OFlags::empty(), limit)
}

/// Reads a regular file of at most `limit` bytes. A FIFO or a device never blocks the caller.
pub fn read_at(base: impl AsFd, path: &Path, flags: OFlags, limit: usize) -> io::Result<Contents> {
    let flags = flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat(base, path, flags, Mode::empty())?);
    let stat = rustix::fs::fstat(&file)?;
    if !rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "not a regular file"));
    }
    let too_large = || io::Error::new(io::ErrorKind::InvalidData, format!("over {limit} bytes"));
    let size = usize::try_from(stat.st_size).ok().filter(|&size| size <= limit);
    let mut bytes = Vec::with_capacity(size.ok_or_else(too_large)? + 1);
    if file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(too_large());
    }
    Ok(Contents {
        bytes,
        identity: (&stat).into(),
        owner: stat.st_uid,
        mode: stat.st_mode & 0o7777,
    })
}

/// A locked file, which is unlocked when this is dropped. Closing is not enough while a child that
/// is being started holds a copy of the descriptor.
#[derive(Debug)]
pub struct FileLock(pub File);

impl Drop for FileLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

pub struct Secret {
    /// As given. Only a file that is marked as UTF-16 is converted, to UTF-8.
    pub bytes: Zeroizing<Vec<u8>>,
    /// If it is not text: what it comes to with U+FFFD in place of each wrong sequence.
    pub mangled: Option<Zeroizing<String>>,
}

/// A secret from `file`, which `setting` names, or else from `variable`.
pub fn secret(
    setting: &str,
    file: Option<&Path>,
    variable: &str,
) -> anyhow::Result<Option<Secret>> {
    let Some(file) = file else {
        let value = std::env::var_os(variable).filter(|value| !value.is_empty());
        return Ok(value.map(|value| {
            let mangled = value.to_str().is_none().then(|| value.to_string_lossy().into_owned());
            Secret { bytes: value.into_encoded_bytes().into(), mangled: mangled.map(Into::into) }
        }));
    };
    let context = || format!("cannot read {setting} {}", file.display());
    let bytes = Zeroizing::new(read(file, MAX_SECRET_BYTES).with_context(context)?.bytes);
    secret_in(&bytes).map(Some).with_context(context)
}

fn secret_in(file: &[u8]) -> anyhow::Result<Secret> {
    let text = Zeroizing::new(text::decode(file).into_owned());
    // Spaces and `#` may be part of it, so no line can be taken for a comment.
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let [(number, line)] = Vec::from_iter(lines)[..] else {
        bail!("it must hold one line, the secret alone")
    };
    if text::decode_strictly(file).map(|text| Zeroizing::new(text.into_owned())).is_ok() {
        return Ok(Secret { bytes: line.as_bytes().to_vec().into(), mangled: None });
    }
    let bytes = match file {
        // Binary, and only by chance marked as UTF-16.
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => file,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => {
            let line = rest.split_inclusive(|&byte| byte == b'\n').nth(number).unwrap_or(rest);
            line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line)
        }
    };
    Ok(Secret { bytes: bytes.to_vec().into(), mangled: Some(line.to_owned().into()) })
}

/// The user id of a folder's owner, or root's if it is not there yet.
pub fn owner_of(folder: &Path) -> u32 {
    rustix::fs::stat(folder).map_or(0, |stat| stat.st_uid)
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// Turns "no such file" into `None`.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Contents {
    /// Refuses a file with any of the `forbidden` mode bits, or one that a stranger owns.
    ///
    /// Root, this process's user and `state_owner` are no strangers.
    pub fn check_trust(&self, forbidden: u32, state_owner: u32) -> io::Result<()> {
        check_trust(self.owner, self.mode, forbidden, state_owner)
    }
}

/// As [`Contents::check_trust`], for a file that is not read.
pub fn check_trust(owner: u32, mode: u32, forbidden: u32, state_owner: u32) -> io::Result<()> {
    let problem = if ![0, rustix::process::geteuid().as_raw(), state_owner].contains(&owner) {
        format!("it belongs to user {owner}; chown it to root or to saltgate's user")
    } else if mode & forbidden != 0 {
        format!("its mode {mode:o} is too open; chmod it to {:o}", mode & !forbidden)
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, problem))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_keeps_its_bytes_however_its_file_is_saved() {
        for (file, secret) in [
            (&b"caf\xe9 #1"[..], &b"caf\xe9 #1"[..]),
            (b"\r\n \ncaf\xe9 \r\n\r\n", b"caf\xe9 "),
            (b"\xef\xbb\xbfcaf\xe9\n", b"caf\xe9"),
            (b"\xff\xfec\0\xe9\0\r\0\n\0", "cé".as_bytes()),
            (b"\xff\xfe\x01\xd8\x02", b"\xff\xfe\x01\xd8\x02"),
        ] {
            assert_eq!(*secret_in(file).unwrap().bytes, secret);
        }
        assert!(secret_in(b"caf\xe9\nmore").is_err());
    }
}
