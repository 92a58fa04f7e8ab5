//! The bytes of a spool file: a line that names the format, and then records.
//!
//! A record is its kind (1 byte), the return's serial (8), its failed tries (1), the length of its
//! envelope (8), a checksum of those and of the envelope (16), and the envelope. Numbers are
//! big-endian. A later record replaces an earlier one with the same serial.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltgate_proto::wire::scan::Scanner;
use sha2::{Digest, Sha256};

use crate::relay::backlog::{Kept, Serial};

pub(super) const FORMAT: &[u8] = b"saltgate spool 2\n";
/// After this line come only envelopes. Such a file was written whole.
const FORMAT_1: &[u8] = b"saltgate returns 1\n";
const WAITS: u8 = b'W';
const ANSWERED: u8 = b'A';
const FIELD_BYTES: usize = 18;
const SUM_BYTES: usize = 16;

#[derive(Default)]
pub(super) struct Contents {
    pub returns: BTreeMap<Serial, Kept>,
    /// Whether records can be added at its end as it is.
    pub is_sound: bool,
    /// Whether more is wrong than a last record that is cut short.
    pub is_damaged: bool,
}

pub(super) fn size(kept: Option<&Kept>) -> u64 {
    (FIELD_BYTES + SUM_BYTES + kept.map_or(0, |kept| kept.body.len())) as u64
}

/// Writes that a return waits, or with `None` that it waits no longer.
pub(super) fn write(file: &mut impl Write, serial: Serial, kept: Option<&Kept>) -> io::Result<()> {
    let (kind, tries, body) =
        kept.map_or((ANSWERED, 0, &[][..]), |kept| (WAITS, kept.tries, &kept.body[..]));
    let length = (body.len() as u64).to_be_bytes();
    let fields = [&[kind][..], &serial.to_be_bytes(), &[tries], &length].concat();
    [&fields[..], &checksum(&fields, body), body].iter().try_for_each(|part| file.write_all(part))
}

pub(super) fn parse(bytes: &[u8]) -> anyhow::Result<Contents> {
    if let Some(envelopes) = bytes.strip_prefix(FORMAT_1) {
        return parse_format_1(envelopes);
    }
    let mut rest = bytes.strip_prefix(FORMAT).context("its format is unknown")?;
    let mut contents = Contents::default();
    while let [WAITS | ANSWERED, ..] = rest {
        let Some((serial, tries, body, is_whole)) = next_record(rest) else {
            return Ok(contents);
        };
        match rest[0] {
            _ if !is_whole => contents.is_damaged = true,
            WAITS => {
                _ = contents.returns.insert(serial, Kept { tries, body: Arc::new(body.into()) })
            }
            _ => _ = contents.returns.remove(&serial),
        }
        rest = &rest[FIELD_BYTES + SUM_BYTES + body.len()..];
    }
    contents.is_damaged |= !rest.is_empty();
    contents.is_sound = !contents.is_damaged;
    Ok(contents)
}

/// The serial, the tries, the envelope, and whether the checksum fits. `None` if it is cut short.
fn next_record(bytes: &[u8]) -> Option<(Serial, u8, &[u8], bool)> {
    let (fields, rest) = bytes.split_first_chunk::<FIELD_BYTES>()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let serial = Serial::from_be_bytes(*fields[1..].first_chunk()?);
    let body = rest.get(..u64::from_be_bytes(*fields.last_chunk()?).try_into().ok()?)?;
    Some((serial, fields[9], body, *sum == checksum(fields, body)))
}

fn checksum(fields: &[u8], body: &[u8]) -> [u8; SUM_BYTES] {
    let digest = Sha256::new().chain_update(fields).chain_update(body).finalize();
    std::array::from_fn(|place| digest[place])
}

fn parse_format_1(mut rest: &[u8]) -> anyhow::Result<Contents> {
    let mut contents = Contents::default();
    while let Ok(Some(length)) = Scanner::default().scan(rest, rest.len()) {
        let kept = Kept { tries: 0, body: Arc::new(rest[..length].into()) };
        contents.returns.insert(contents.returns.len() as Serial, kept);
        rest = &rest[length..];
    }
    ensure!(rest.is_empty(), "it is damaged");
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file() -> Vec<u8> {
        let mut bytes = FORMAT.to_vec();
        for serial in 0..3 {
            write(&mut bytes, serial, Some(&Kept { tries: 0, body: vec![7; 6].into() })).unwrap();
        }
        bytes
    }

    #[test]
    fn a_file_that_is_cut_anywhere_keeps_each_whole_record() {
        let bytes = file();
        for length in 0..=120 {
            let read = parse(&bytes[..FORMAT.len() + length]).unwrap();
            let found = (read.returns.len(), read.is_sound, read.is_damaged);
            assert_eq!(found, (length / 40, length % 40 == 0, false));
        }
    }

    #[test]
    fn a_damaged_envelope_loses_only_itself() {
        let mut bytes = file();
        bytes[FORMAT.len() + 79] ^= 1;
        let read = parse(&bytes).unwrap();
        assert!(read.is_damaged && !read.is_sound);
        assert_eq!(Vec::from_iter(read.returns.into_keys()), [0, 2]);
    }
}
