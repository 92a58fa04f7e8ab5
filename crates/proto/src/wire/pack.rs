//! Writes msgpack with the string types that Salt itself uses.

use rmp::Marker;
use rmp::encode::{self, ByteBuf};

/// Which msgpack types carry text and binary data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// ZeroMQ, WebSocket and signed blobs: both go in a str, and never a str8.
    Raw,
    /// The outer layer on TCP: text in a str, binary data in a bin.
    Typed,
}

/// A msgpack message under construction. Each method appends one value.
#[derive(Debug)]
pub struct Packer {
    out: ByteBuf,
    dialect: Dialect,
}

// A `ByteBuf` cannot fail, which is why the results of rmp's writers are dropped.
impl Packer {
    pub fn new(dialect: Dialect) -> Self {
        Self { out: ByteBuf::with_capacity(2048), dialect }
    }

    /// Starts a map; the next `2 * entries` values are its keys and values.
    pub fn map(&mut self, entries: usize) -> &mut Self {
        let _ = encode::write_map_len(&mut self.out, length(entries));
        self
    }

    /// Starts an array; the next `items` values are in it.
    pub fn array(&mut self, items: usize) -> &mut Self {
        let _ = encode::write_array_len(&mut self.out, length(items));
        self
    }

    pub fn nil(&mut self) -> &mut Self {
        self.raw(&[Marker::Null.to_u8()])
    }

    pub fn text(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        let text = text.as_ref();
        match (self.dialect, u8::try_from(text.len())) {
            (Dialect::Raw, Ok(short @ 32..)) => {
                self.raw(&[Marker::Str16.to_u8(), 0, short]);
            }
            _ => drop(encode::write_str_len(&mut self.out, length(text.len()))),
        }
        self.raw(text)
    }

    pub fn binary(&mut self, data: &[u8]) -> &mut Self {
        if self.dialect == Dialect::Raw {
            return self.text(data);
        }
        let _ = encode::write_bin_len(&mut self.out, length(data.len()));
        self.raw(data)
    }

    pub fn uint(&mut self, value: u64) -> &mut Self {
        let _ = encode::write_uint(&mut self.out, value);
        self
    }

    pub fn boolean(&mut self, value: bool) -> &mut Self {
        let _ = encode::write_bool(&mut self.out, value);
        self
    }

    /// Appends bytes that are msgpack already.
    pub fn raw(&mut self, packed: &[u8]) -> &mut Self {
        self.out.as_mut_vec().extend_from_slice(packed);
        self
    }

    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(self.out.as_mut_vec())
    }
}

/// Size limits keep every length far below what msgpack can state.
fn length(length: usize) -> u32 {
    u32::try_from(length).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dialect_uses_salts_types() {
        let start = |dialect| {
            let text = Packer::new(dialect).text([b'a'; 32]).finish();
            let data = Packer::new(dialect).binary(&[0xff; 256]).finish();
            (text[0], data[0])
        };
        assert_eq!(start(Dialect::Raw), (0xda, 0xda));
        assert_eq!(start(Dialect::Typed), (0xd9, 0xc5));
    }
}
