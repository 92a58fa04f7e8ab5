//! The PROXY header against the specification's layout.

use std::net::IpAddr;

use saltgate_proto::wire::proxy::Header;

/// A header is the same with any bytes after it, unfinished without its last ones, and names the
/// address that stands in the source's place. Says whether there is one.
pub fn check(input: &[u8]) -> bool {
    let Ok(Some(header)) = Header::read(input) else {
        return false;
    };
    let own = &input[..header.size];
    assert!(Header::may_start(own));
    for cut in 0..own.len() {
        assert_eq!(Header::read(&own[..cut]), Ok(None), "cut at {cut}");
    }
    assert_eq!(header.source, source(own).map(|address| address.to_canonical()));
    assert_eq!(Header::read(own), Ok(Some(header)));
    true
}

fn source(header: &[u8]) -> Option<IpAddr> {
    if let Some(line) = header.strip_prefix(b"PROXY TCP") {
        let word = line.split(|&byte| byte == b' ').nth(1).unwrap();
        return Some(str::from_utf8(word).unwrap().parse().unwrap());
    }
    let addresses = header.get(16..)?;
    match header[12..14] {
        _ if header.starts_with(b"PROXY") => None,
        [0x21, 0x11] => Some((*addresses.first_chunk::<4>().unwrap()).into()),
        [0x21, 0x21] => Some((*addresses.first_chunk::<16>().unwrap()).into()),
        _ => None,
    }
}
