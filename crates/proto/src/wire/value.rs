//! Borrowed views of msgpack values. Salt puts raw bytes in a str, so str and bin read alike.

use rmp::Marker;

use super::Malformed;
use super::scan::{self, Head, Scanner};

/// The most entries in a map that is looked into. A sign-in has eight.
pub const MAX_MAP_ENTRIES: usize = 256;

const TRUNCATED: Malformed = Malformed("not one whole msgpack value");

/// One complete msgpack value.
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    raw: &'a [u8],
    head: Head,
}

impl<'a> Value<'a> {
    /// Reads `bytes` as exactly one value.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut rest = bytes;
        let value = Self::take(&mut rest)?;
        if rest.is_empty() { Ok(value) } else { Err(TRUNCATED) }
    }

    fn take(bytes: &mut &'a [u8]) -> Result<Self, Malformed> {
        let length = Scanner::default().scan(bytes, bytes.len());
        let (raw, rest) = bytes.split_at(length.ok().flatten().ok_or(TRUNCATED)?);
        *bytes = rest;
        Ok(Self { raw, head: scan::head(raw)?.ok_or(TRUNCATED)? })
    }

    /// The value's own encoding.
    pub fn raw(self) -> &'a [u8] {
        self.raw
    }

    fn content(self) -> &'a [u8] {
        &self.raw[self.head.size..]
    }

    pub fn is_nil(self) -> bool {
        self.head.marker == Marker::Null
    }

    /// The content of a str or a bin.
    pub fn bytes(self) -> Option<&'a [u8]> {
        use Marker::*;
        matches!(self.head.marker, FixStr(_) | Str8 | Str16 | Str32 | Bin8 | Bin16 | Bin32)
            .then(|| self.content())
    }

    /// The value of an integer of any width.
    pub fn integer(self) -> Option<i128> {
        rmp::decode::read_int(&mut { self.raw }).ok()
    }

    pub fn boolean(self) -> Option<bool> {
        rmp::decode::read_bool(&mut { self.raw }).ok()
    }

    /// The items of an array.
    pub fn items(self) -> Option<impl Iterator<Item = Self>> {
        let mut rest = self.content();
        matches!(self.head.marker, Marker::FixArray(_) | Marker::Array16 | Marker::Array32)
            .then(|| std::iter::from_fn(move || Self::take(&mut rest).ok()))
    }

    /// The entries of a map, or `None` for any other type.
    ///
    /// A repeated key is an error: Salt takes the last, so any choice here could be used to
    /// show Salt one request and saltgate another.
    pub fn map(self) -> Result<Option<Map<'a>>, Malformed> {
        if !matches!(self.head.marker, Marker::FixMap(_) | Marker::Map16 | Marker::Map32) {
            return Ok(None);
        }
        if self.head.children / 2 > MAX_MAP_ENTRIES as u64 {
            return Err(Malformed("a map has too many entries"));
        }
        let mut entries = Vec::with_capacity(8);
        let mut rest = self.content();
        while !rest.is_empty() {
            let (key, value) = (Self::take(&mut rest)?, Self::take(&mut rest)?);
            entries.extend(key.bytes().map(|key| (key, value)));
        }
        entries.sort_unstable_by_key(|&(key, _)| key);
        if entries.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return Err(Malformed("a map repeats a key"));
        }
        Ok(Some(Map(entries)))
    }
}

/// The entries of a map whose keys are text.
#[derive(Debug)]
pub struct Map<'a>(Vec<(&'a [u8], Value<'a>)>);

impl<'a> Map<'a> {
    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        self.entries().find(|&(name, _)| name == key.as_bytes()).map(|(_, value)| value)
    }

    /// The content of the str or bin under `key`.
    pub fn bytes(&self, key: &str) -> Option<&'a [u8]> {
        self.get(key)?.bytes()
    }

    /// Every entry, sorted by key.
    pub fn entries(&self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        self.0.iter().copied()
    }
}
