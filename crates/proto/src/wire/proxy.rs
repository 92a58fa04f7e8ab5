//! The PROXY protocol's header, versions 1 and 2, in which a load balancer names its client.

use std::net::IpAddr;

use ppp::{v1, v2};

use super::Malformed;

const TEXT_PREFIX: &[u8] = b"PROXY ";
/// The protocol's own limit on version 1.
const MAX_TEXT_BYTES: usize = 107;
/// Version 2 up to the end of its length field.
const FIXED_BYTES: usize = 16;
/// The largest header of version 2. It fits in what a connection may hold without a charge.
const MAX_BINARY_BYTES: usize = 4096;
/// Version 2, and the command with which a balancer speaks for itself.
const LOCAL: u8 = 0x20;

const INVALID: Malformed = Malformed("the header is not valid");
const TOO_LARGE: Malformed = Malformed("the header is too large");

#[derive(Debug, PartialEq, Eq)]
pub struct Header {
    /// Its length in bytes.
    pub size: usize,
    /// The client. There is none if the balancer speaks for itself, as in a health check.
    pub source: Option<IpAddr>,
}

impl Header {
    /// Whether `input` starts as a header does, as far as it goes.
    pub fn may_start(input: &[u8]) -> bool {
        agrees(input, TEXT_PREFIX) || agrees(input, v2::PROTOCOL_PREFIX)
    }

    /// Reads the header at the start of `input`, once all of it is there.
    pub fn read(input: &[u8]) -> Result<Option<Self>, Malformed> {
        if agrees(input, TEXT_PREFIX) {
            text(input)
        } else if agrees(input, v2::PROTOCOL_PREFIX) {
            binary(input)
        } else {
            Err(Malformed("the peer is in proxy_protocol_from, but sent no header"))
        }
    }
}

fn agrees(input: &[u8], prefix: &[u8]) -> bool {
    input.iter().zip(prefix).all(|(byte, expected)| byte == expected)
}

fn text(input: &[u8]) -> Result<Option<Header>, Malformed> {
    // The parser takes some unfinished lines for bad ones, so it is given only a whole one.
    let Some(end) = input.iter().take(MAX_TEXT_BYTES).position(|&byte| byte == b'\n') else {
        return if input.len() < MAX_TEXT_BYTES { Ok(None) } else { Err(TOO_LARGE) };
    };
    let line = &input[..=end];
    // The protocol says to ignore the rest of such a line.
    if line.starts_with(b"PROXY UNKNOWN ") && line.ends_with(b"\r\n") {
        return Ok(Some(Header { size: line.len(), source: None }));
    }
    let header = v1::Header::try_from(line).map_err(|_| INVALID)?;
    if !line.ends_with(b"\r\n") || header.header.len() != line.len() {
        return Err(INVALID);
    }
    let source = match header.addresses {
        v1::Addresses::Tcp4(ends) => Some(ends.source_address.into()),
        v1::Addresses::Tcp6(ends) => Some(ends.source_address.to_canonical()),
        v1::Addresses::Unknown => None,
    };
    Ok(Some(Header { size: line.len(), source }))
}

fn binary(input: &[u8]) -> Result<Option<Header>, Malformed> {
    let Some(&[.., command, _, high, low]) = input.first_chunk::<FIXED_BYTES>() else {
        return Ok(None);
    };
    let size = FIXED_BYTES + usize::from(u16::from_be_bytes([high, low]));
    if size > MAX_BINARY_BYTES {
        return Err(TOO_LARGE);
    }
    // Its family and addresses are to be ignored, also if they do not fit each other.
    if command == LOCAL {
        return Ok((input.len() >= size).then_some(Header { size, source: None }));
    }
    let header = match v2::Header::try_from(input) {
        Ok(header) => header,
        Err(v2::ParseError::Partial(..)) => return Ok(None),
        Err(_) => return Err(INVALID),
    };
    let is_relayed =
        header.command == v2::Command::Proxy && header.protocol == v2::Protocol::Stream;
    let source = match header.addresses {
        v2::Addresses::IPv4(ends) if is_relayed => Some(ends.source_address.into()),
        v2::Addresses::IPv6(ends) if is_relayed => Some(ends.source_address.to_canonical()),
        _ => None,
    };
    Ok(Some(Header { size, source }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADERS: [&[u8]; 6] = [
        b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 4506\r\n",
        b"PROXY TCP6 2001:db8::7 2001:db8::1 40000 4506\r\n",
        b"PROXY UNKNOWN\r\n",
        b"PROXY UNKNOWN a b c d e f \xff\r\n",
        b"\r\n\r\n\0\r\nQUIT\n\x20\x11\0\x01x",
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10\xc0\0\x02\x07\xc0\0\x02\x01\x9c\x40\x11\x9a\x04\0\x01x",
    ];

    #[test]
    fn a_header_may_arrive_in_any_two_parts_and_what_follows_is_left() {
        for header in HEADERS {
            for cut in 0..header.len() {
                assert_eq!(Header::read(&header[..cut]).ok(), Some(None), "{header:?} at {cut}");
            }
            let followed = [header, b"\xff\r\n"].concat();
            assert_eq!(Header::read(&followed).unwrap().unwrap().size, header.len());
        }
    }

    #[test]
    fn no_changed_byte_gives_a_header_longer_than_its_input() {
        for header in HEADERS {
            for (place, byte) in (0..header.len()).flat_map(|p| (0..=255).map(move |b| (p, b))) {
                let mut input = header.to_vec();
                input[place] = byte;
                let size = Header::read(&input).ok().flatten().map_or(0, |header| header.size);
                assert!(size <= input.len(), "{input:?}");
            }
        }
    }
}
