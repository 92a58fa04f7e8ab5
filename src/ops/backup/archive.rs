//! The backup's format: a gzipped tar of regular files, between a manifest and a seal.
//!
//! The seal is the SHA-256 of each earlier member's name, a NUL, its size and time as 64-bit
//! big-endian numbers, and its content. From format 2, a signature of the seal follows it.

use std::io::{self, BufReader, Read, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, bail, ensure};
use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use saltgate_proto::crypto::Fingerprint;
use saltgate_proto::text::Escaped;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::members::Part;
use super::signing::{self, SigningKey};

const FORMAT: u64 = 2;
/// The format that had no signature.
const UNSIGNED_FORMAT: u64 = 1;
const MANIFEST: &str = "saltgate-backup.json";
const SEAL: &str = "sha256";
const SIGNATURE: &str = "signature";
/// The most that is read of the manifest, the seal or a name.
const MAX_TEXT_BYTES: u64 = 4096;
/// The most that may follow the seal. Other writers pad to a multiple of their block size.
const MAX_PADDING_BYTES: u64 = 1 << 20;
const MAX_FILES: u64 = 10_000_000;
const MAX_TOTAL_BYTES: u64 = 16 << 30;

/// What a backup says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u64,
    /// The saltgate that took it.
    pub release: String,
    /// RFC 3339, in UTC.
    pub taken: String,
    /// Whether it holds a stock master's key folder too.
    pub stock_master: bool,
    pub master_finger: Option<Fingerprint>,
    /// The key that signs it. Only format 1 has none.
    pub signed_by: Option<Fingerprint>,
}

impl Manifest {
    pub(super) fn now(stock_master: bool, finger: Option<Fingerprint>, key: &SigningKey) -> Self {
        Self {
            format: FORMAT,
            release: env!("CARGO_PKG_VERSION").into(),
            taken: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            stock_master,
            master_finger: finger,
            signed_by: Some(key.fingerprint()),
        }
    }

    fn parse(text: &[u8]) -> anyhow::Result<Self> {
        let fields: serde_json::Value = serde_json::from_slice(text)?;
        let format = fields["format"].as_u64().context("it names no format")?;
        ensure!(
            [UNSIGNED_FORMAT, FORMAT].contains(&format),
            "its format is {format}, not {FORMAT}; use a newer saltgate"
        );
        let manifest = Self::deserialize(fields).ok();
        let manifest = manifest.filter(|it| humantime::parse_rfc3339(&it.taken).is_ok());
        let manifest = manifest.filter(|it| it.signed_by.is_none() == (format == UNSIGNED_FORMAT));
        manifest.context("its manifest is damaged")
    }
}

/// The hash and the totals. The writer and the reader share these limits, so that every backup that
/// is written can be read.
#[derive(Default)]
struct Tally {
    hash: Sha256,
    files: u64,
    bytes: u64,
}

impl Tally {
    fn admit(&mut self, part: Part, path: &str, size: u64) -> anyhow::Result<()> {
        let shown = format!("{}{}", part.prefix(), Escaped(path.as_bytes()));
        let limit = part.limit(path).with_context(|| format!("{shown} is no file of a backup"))?;
        ensure!(size <= limit, "{shown} has {size} bytes, and the limit is {limit}");
        (self.files, self.bytes) = (self.files + 1, self.bytes + size);
        ensure!(self.files <= MAX_FILES, "it has over {MAX_FILES} files");
        ensure!(self.bytes <= MAX_TOTAL_BYTES, "it has over {MAX_TOTAL_BYTES} bytes");
        Ok(())
    }

    /// A member's content, which is hashed as it is read, and must be of the size given.
    fn content<R: Read>(&mut self, name: &str, size: u64, time: u64, from: R) -> Content<'_, R> {
        for field in [name.as_bytes(), &[0], &size.to_be_bytes(), &time.to_be_bytes()] {
            self.hash.update(field);
        }
        Content { hash: &mut self.hash, rest: from.take(size) }
    }

    fn seal(&self) -> String {
        hex::encode(self.hash.clone().finalize()) + "\n"
    }
}

struct Content<'a, R> {
    hash: &'a mut Sha256,
    rest: io::Take<R>,
}

impl<R: Read> Read for Content<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest.read(buffer)?;
        if count == 0 && !buffer.is_empty() && self.rest.limit() > 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short"));
        }
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

pub(super) struct Writer<W: Write> {
    tar: tar::Builder<GzEncoder<W>>,
    tally: Tally,
    started: SystemTime,
}

impl<W: Write> Writer<W> {
    pub(super) fn start(output: W, manifest: &Manifest) -> anyhow::Result<Self> {
        let tar = tar::Builder::new(GzEncoder::new(output, Compression::fast()));
        let mut writer = Self { tar, tally: Tally::default(), started: SystemTime::now() };
        writer.append_text(MANIFEST, &(serde_json::to_string(manifest)? + "\n"))?;
        Ok(writer)
    }

    pub(super) fn add(&mut self, part: Part, path: &str, bytes: &[u8]) -> anyhow::Result<()> {
        self.add_stream(part, path, bytes.len() as u64, self.started, bytes)
    }

    /// Adds the first `size` bytes of `content`.
    pub(super) fn add_stream(
        &mut self,
        part: Part,
        path: &str,
        size: u64,
        modified: SystemTime,
        content: impl Read,
    ) -> anyhow::Result<()> {
        self.tally.admit(part, path, size)?;
        let added = self.append(&[part.prefix(), path].concat(), size, modified, content);
        added.with_context(|| format!("cannot add {}", Escaped(path.as_bytes())))
    }

    pub(super) fn finish(mut self, key: &SigningKey) -> io::Result<()> {
        let seal = self.tally.seal();
        self.append_text(SEAL, &seal)?;
        self.append_text(SIGNATURE, &key.sign(seal.as_bytes()))?;
        self.tar.into_inner()?.finish().map(drop)
    }

    fn append_text(&mut self, name: &str, text: &str) -> io::Result<()> {
        self.append(name, text.len() as u64, self.started, text.as_bytes())
    }

    fn append(&mut self, name: &str, size: u64, at: SystemTime, from: impl Read) -> io::Result<()> {
        let time = at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Regular);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_mtime(time);
        self.tar.append_data(&mut header, name, self.tally.content(name, size, time, from))
    }
}

/// A file of a backup, at a path that its part can have.
pub(super) struct Member<'a> {
    pub part: Part,
    pub path: &'a str,
    pub modified: SystemTime,
    pub content: &'a mut dyn Read,
}

/// Reads a backup to its end. What `unpack` was given is sound only if this succeeds, and
/// is from the key that the manifest names. Whether that key is trusted is for the caller to check.
pub(super) fn read(
    input: impl Read,
    mut unpack: impl FnMut(&Manifest, Member<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<Manifest> {
    let mut tar = tar::Archive::new(MultiGzDecoder::new(BufReader::new(input)));
    // Raw, because the crate would read a long name or an extended header of any size.
    let mut entries = tar.entries()?.raw(true);
    let mut tally = Tally::default();
    let first = next(&mut entries).ok().filter(|(name, _)| name == MANIFEST);
    let (name, entry) = first.context("it is no saltgate backup, or its start is damaged")?;
    let (size, time) = (entry.size(), entry.header().mtime().map_err(plain)?);
    let manifest = Manifest::parse(&text(tally.content(&name, size, time, entry))?)?;
    let seal = loop {
        let (name, entry) = next(&mut entries)?;
        if name == SEAL {
            break text(entry)?;
        }
        let within = |part: Part| Some((part, name.strip_prefix(part.prefix())?));
        let Some((part, path)) = Part::ALL.into_iter().find_map(within) else {
            bail!("{} is no file of a backup", Escaped(name.as_bytes()));
        };
        let (size, time) = (entry.size(), entry.header().mtime().map_err(plain)?);
        tally.admit(part, path, size)?;
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(time));
        let modified = modified.context("a file's time is out of range")?;
        let content = &mut tally.content(&name, size, time, entry);
        unpack(&manifest, Member { part, path, modified, content })?;
    };
    ensure!(seal == tally.seal().as_bytes(), "it is damaged: its files do not match its checksum");
    if let Some(signer) = manifest.signed_by {
        let (name, entry) = next(&mut entries).context("its signature is missing")?;
        ensure!(name == SIGNATURE, "its signature is missing");
        signing::verify(&text(entry)?, &seal, signer)?;
    }
    ensure!(entries.next().transpose().map_err(plain)?.is_none(), "something follows its end");
    // gzip's own checksum comes last of all.
    let padding = io::copy(&mut tar.into_inner().take(MAX_PADDING_BYTES), &mut io::sink())?;
    ensure!(padding < MAX_PADDING_BYTES, "something follows its end");
    Ok(manifest)
}

/// The next member and its name. It must be a regular file.
fn next<'a, R: Read>(
    entries: &mut tar::Entries<'a, R>,
) -> anyhow::Result<(String, tar::Entry<'a, R>)> {
    let mut next = || entries.next().context("it is cut short")?.map_err(plain);
    let mut entry = next()?;
    let mut name = entry.path_bytes().into_owned();
    if entry.header().entry_type().is_gnu_longname() {
        name = text(entry)?;
        name.pop_if(|last| *last == 0);
        entry = next()?;
    }
    let shown = Escaped(&name).to_string();
    ensure!(entry.header().entry_type().is_file(), "{shown} is not a regular file");
    Ok((String::from_utf8(name).ok().with_context(|| format!("{shown} is not UTF-8"))?, entry))
}

fn text(from: impl Read) -> anyhow::Result<Vec<u8>> {
    let mut text = Vec::new();
    let size = from.take(MAX_TEXT_BYTES + 1).read_to_end(&mut text)? as u64;
    ensure!(size <= MAX_TEXT_BYTES, "a name or the manifest has over {MAX_TEXT_BYTES} bytes");
    Ok(text)
}

/// The crate's messages may quote a header.
fn plain(error: io::Error) -> anyhow::Error {
    anyhow::anyhow!("it is damaged: {}", Escaped(error.to_string().as_bytes()))
}
