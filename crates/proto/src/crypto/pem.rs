//! PEM text as people save it, and Salt's fingerprint of it.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::text;

/// The first PEM block of a text, less indentation and blank lines.
#[derive(Debug)]
pub struct Pem<'a> {
    label: &'a str,
    lines: Vec<&'a str>,
}

impl<'a> Pem<'a> {
    /// Finds the block. Whatever stands before or after it is ignored.
    pub fn find(text: &'a str) -> Option<Self> {
        let mut rest = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
        let label = rest.find_map(|line| armour(line, "-----BEGIN "))?;
        let mut lines = Vec::with_capacity(16);
        for line in rest {
            if let Some(end) = armour(line, "-----END ") {
                return (end == label).then_some(Self { label, lines });
            }
            lines.push(line);
        }
        None
    }

    /// Whether a text starts more than one block.
    pub fn has_several(text: &[u8]) -> bool {
        const BEGIN: &[u8] = b"-----BEGIN";
        text.windows(BEGIN.len()).filter(|&part| part == BEGIN).count() > 1
    }

    /// What the block says it holds, such as `PUBLIC KEY`.
    pub fn label(&self) -> &str {
        self.label
    }

    /// The decoded content.
    pub fn der(&self) -> Option<Vec<u8>> {
        BASE64_STANDARD.decode(self.lines.concat()).ok()
    }

    /// The block alone, with LF line ends and no final one.
    pub fn text(&self) -> String {
        let mut text = format!("-----BEGIN {}-----\n", self.label);
        for line in &self.lines {
            text.push_str(line);
            text.push('\n');
            // The last header of an encrypted key must be followed by an empty line.
            if line.starts_with("DEK-Info:") {
                text.push('\n');
            }
        }
        text + "-----END " + self.label + "-----"
    }

    /// The lines that Salt hashes for a fingerprint.
    pub fn body(&self) -> String {
        Vec::from_iter(self.lines.iter().flat_map(|line| [line, "\n"])).concat()
    }

    /// The form that a minion's `master_finger` needs: a hash of the lines, not of the key.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Sha256::new();
        for line in &self.lines {
            hasher.update(line);
            hasher.update("\n");
        }
        Fingerprint(hasher.finalize().into())
    }
}

fn armour<'a>(line: &'a str, start: &str) -> Option<&'a str> {
    line.strip_prefix(start)?.strip_suffix("-----")
}

/// PEM for `der`, in lines of 64 characters, with a final newline.
pub(super) fn encode(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk)).collect();
    Pem { label, lines: lines.iter().map(String::as_str).collect() }.text() + "\n"
}

/// SHA-256 of a key's PEM lines, shown as hex pairs joined by colons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Stands for the key where only the audit log knows it, and so only in this spelling.
    pub fn mark(self) -> super::KeyMark {
        std::array::from_fn(|place| self.0[place])
    }

    /// The fingerprint of a saved key, if the file holds PEM.
    pub fn of_file(file: &[u8]) -> Option<Self> {
        let text = Zeroizing::new(text::decode(file).into_owned());
        Pem::find(&text).map(|pem| pem.fingerprint())
    }
}

impl From<[u8; 32]> for Fingerprint {
    fn from(digest: [u8; 32]) -> Self {
        Self(digest)
    }
}

impl FromStr for Fingerprint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.trim().replace(':', ""), &mut bytes)
            .map_err(|_| "a fingerprint is 32 pairs of hex digits, as `saltgate key -f` prints")?;
        Ok(Self(bytes))
    }
}

impl serde::Serialize for Fingerprint {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Fingerprint {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Without `write!` for each pair, which would be most of the cost of a long listing.
        let mut text = [b':'; 95];
        for (pair, byte) in text.chunks_mut(3).zip(self.0) {
            hex::encode_to_slice([byte], &mut pair[..2]).map_err(|_| fmt::Error)?;
        }
        f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}
