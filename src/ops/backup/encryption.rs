//! A backup inside an `age` file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Identity, pq, x25519};
use anyhow::{Context, bail, ensure};
use saltgate_proto::text;
use zeroize::Zeroizing;

use crate::config::recipients::encryptor;

const MAX_IDENTITY_BYTES: u64 = 1 << 20;

/// A backup's file, as it is written.
pub(super) enum Output {
    Plain(BufWriter<File>),
    Encrypted(Box<StreamWriter<BufWriter<File>>>),
}

impl Output {
    /// It is encrypted if there are `recipients`.
    pub(super) fn new(file: File, recipients: &[String]) -> anyhow::Result<Self> {
        let file = BufWriter::new(file);
        Ok(match encryptor(recipients)? {
            Some(encryptor) => Self::Encrypted(encryptor.wrap_output(file)?.into()),
            None => Self::Plain(file),
        })
    }

    pub(super) fn finish(self) -> io::Result<File> {
        let file = match self {
            Self::Plain(file) => file,
            Self::Encrypted(stream) => stream.finish()?,
        };
        Ok(file.into_inner()?)
    }

    pub(super) fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Plain(file) => file,
            Self::Encrypted(stream) => stream,
        }
    }
}

/// The backup in `file`, which a key in `identity_file` opens if it is encrypted.
pub(super) fn open(file: File, identity_file: Option<&Path>) -> anyhow::Result<Box<dyn Read>> {
    let mut input = BufReader::new(file);
    let start = input.fill_buf()?;
    ensure!(
        !start.trim_ascii_start().starts_with(b"-----BEGIN AGE"),
        "it is an age file in text form; decrypt it with `age -d` first"
    );
    if !start.starts_with(b"age-encryption.org/") {
        return Ok(Box::new(input));
    }
    let path = identity_file.context("it is encrypted; give --identity with the age key's file")?;
    let keys = identities(path).with_context(|| format!("cannot use {}", path.display()))?;
    let opened = Decryptor::new_buffered(input)
        .and_then(|decryptor| decryptor.decrypt(keys.iter().map(AsRef::as_ref)));
    match opened {
        Ok(plain) => Ok(Box::new(plain)),
        Err(DecryptError::NoMatchingKeys) => bail!("no key in {} opens it", path.display()),
        Err(_) => bail!("it is damaged: its age header cannot be read"),
    }
}

/// The file may be a pipe from a password manager.
fn identities(path: &Path) -> anyhow::Result<Vec<Box<dyn Identity>>> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(64 * 1024));
    let size = File::open(path)?.take(MAX_IDENTITY_BYTES + 1).read_to_end(&mut bytes)? as u64;
    ensure!(size <= MAX_IDENTITY_BYTES, "it has over {MAX_IDENTITY_BYTES} bytes");
    let (text, mut keys) = (Zeroizing::new(text::decode(&bytes).into_owned()), Vec::new());
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if let Ok(key) = line.parse::<x25519::Identity>() {
            keys.push(Box::new(key) as Box<dyn Identity>);
        } else if let Ok(key) = line.parse::<pq::Identity>() {
            keys.push(Box::new(key));
        } else if !line.is_empty() && !line.starts_with('#') {
            bail!("line {number} is no age secret key, which starts with AGE-SECRET-KEY-");
        }
    }
    Ok(keys)
}
