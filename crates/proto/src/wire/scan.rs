//! Finds where a msgpack value ends, without recursion and without allocating.

use rmp::Marker;

use super::{Malformed, TOO_LARGE};

/// The most values in an envelope. Each takes a byte, so no shorter message has more.
pub(super) const MAX_ENVELOPE_VALUES: u64 = 1 << 20;

/// The start of one msgpack value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Head {
    pub marker: Marker,
    /// Bytes of marker and length.
    pub size: usize,
    /// Bytes of content after the head.
    pub payload: u64,
    /// Nested values after the head.
    pub children: u64,
}

/// Reads a head, or gives `None` if `bytes` ends inside it.
pub(super) fn head(bytes: &[u8]) -> Result<Option<Head>, Malformed> {
    use Marker::*;
    let Some(&first) = bytes.first() else {
        return Ok(None);
    };
    let marker = Marker::from_u8(first);
    let size = 1 + match marker {
        Str8 | Bin8 | Ext8 => 1,
        Str16 | Bin16 | Ext16 | Array16 | Map16 => 2,
        Str32 | Bin32 | Ext32 | Array32 | Map32 => 4,
        _ => 0,
    };
    let Some(length) = bytes.get(1..size).map(big_endian) else {
        return Ok(None);
    };
    let (payload, children) = match marker {
        Reserved => return Err(Malformed("not msgpack")),
        FixPos(_) | FixNeg(_) | Null | True | False => (0, 0),
        U8 | I8 => (1, 0),
        U16 | I16 | FixExt1 => (2, 0),
        FixExt2 => (3, 0),
        U32 | I32 | F32 => (4, 0),
        FixExt4 => (5, 0),
        U64 | I64 | F64 => (8, 0),
        FixExt8 => (9, 0),
        FixExt16 => (17, 0),
        FixStr(length) => (length.into(), 0),
        Str8 | Str16 | Str32 | Bin8 | Bin16 | Bin32 => (length, 0),
        Ext8 | Ext16 | Ext32 => (length + 1, 0),
        FixArray(length) => (0, length.into()),
        Array16 | Array32 => (0, length),
        FixMap(length) => (0, 2 * u64::from(length)),
        Map16 | Map32 => (0, 2 * length),
    };
    Ok(Some(Head { marker, size, payload, children }))
}

/// Up to eight bytes as a number.
pub(super) fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// Scans one value as it arrives. Each byte is looked at once, however the input is split.
#[derive(Debug)]
pub struct Scanner {
    offset: usize,
    values_left: u64,
    /// How many more values may be announced.
    allowance: u64,
}

impl Default for Scanner {
    fn default() -> Self {
        Self { offset: 0, values_left: 1, allowance: u64::MAX }
    }
}

impl Scanner {
    /// For an envelope. A large one is nearly all ciphertext, so millions of values are only a
    /// way to hold up an I/O thread.
    pub fn for_envelope() -> Self {
        Self { allowance: MAX_ENVELOPE_VALUES, ..Self::default() }
    }

    /// The length of the value at the start of `bytes`, once all of it is there.
    ///
    /// A value that claims more than `limit` bytes is refused before they arrive.
    pub fn scan(&mut self, bytes: &[u8], limit: usize) -> Result<Option<usize>, Malformed> {
        while self.values_left > 0 {
            let Some(head) = head(bytes.get(self.offset..).unwrap_or_default())? else {
                return Ok(None);
            };
            let end = (self.offset + head.size) as u64 + head.payload;
            let values_left = self.values_left - 1 + head.children;
            // Every value still to come takes at least one byte.
            if end + values_left > limit as u64 {
                return Err(TOO_LARGE);
            }
            self.allowance = self.allowance.checked_sub(head.children).ok_or(TOO_LARGE)?;
            self.offset = usize::try_from(end).map_err(|_| TOO_LARGE)?;
            self.values_left = values_left;
        }
        Ok((self.offset <= bytes.len()).then(|| std::mem::take(self).offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_ends_only_when_its_last_byte_is_there() {
        // A map holding an ext value, as Salt packs datetimes, and the start of the next value.
        let bytes = b"\x82\xa1a\xc7\x02\x4exy\xa1b\x92\x01\xda\x00\x01z\xc0";
        let mut scanner = Scanner::default();
        for end in 0..bytes.len() - 1 {
            assert_eq!(scanner.scan(&bytes[..end], 100), Ok(None));
        }
        assert_eq!(scanner.scan(bytes, 100), Ok(Some(bytes.len() - 1)));
    }

    #[test]
    fn a_huge_claim_is_refused_from_its_head() {
        for marker in [0xdb, 0xc6, 0xc9, 0xdd, 0xdf] {
            let bytes = [marker, 0xff, 0xff, 0xff, 0xff];
            assert_eq!(Scanner::default().scan(&bytes, 1 << 20), Err(TOO_LARGE));
        }
    }

    #[test]
    fn depth_costs_no_stack() {
        let mut bytes = vec![0x91; 500_000];
        bytes.push(0xc0);
        assert_eq!(Scanner::default().scan(&bytes, 1 << 20), Ok(Some(500_001)));
    }
}
