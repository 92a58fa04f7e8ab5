//! Our msgpack reader against rmpv.

use std::collections::BTreeMap;

use rmpv::Value as Theirs;
use saltgate_proto::wire::scan::Scanner;
use saltgate_proto::wire::value::{MAX_MAP_ENTRIES, Value};

/// msgpack reserves this marker. We refuse it; rmpv reads it as nil.
const RESERVED: u8 = 0xc1;

/// Both readers find the same end and the same content. Says whether there was a value.
pub fn check(bytes: &[u8]) -> bool {
    let length = Scanner::default().scan(bytes, bytes.len()).ok().flatten();
    let mut scanner = Scanner::default();
    let trickled =
        (0..=bytes.len()).find_map(|end| scanner.scan(&bytes[..end], bytes.len()).transpose());
    assert_eq!(trickled.and_then(Result::ok), length, "splitting changed the end");
    assert_eq!(Value::parse(bytes).is_ok(), length == Some(bytes.len()));

    let mut rest = bytes;
    match (length, rmpv::decode::read_value(&mut rest)) {
        (_, Err(rmpv::decode::Error::DepthLimitExceeded)) | (None, Err(_)) => {}
        (None, Ok(_)) => assert!(bytes.contains(&RESERVED), "only rmpv finds a value"),
        (Some(_), Err(error)) => panic!("only we find a value: {error}"),
        (Some(length), Ok(theirs)) => {
            assert_eq!(length, bytes.len() - rest.len());
            compare(Value::parse(&bytes[..length]).unwrap(), &theirs);
        }
    }
    length.is_some()
}

fn compare(ours: Value<'_>, theirs: &Theirs) {
    assert_eq!(ours.is_nil(), theirs.is_nil());
    assert_eq!(ours.bytes(), theirs.as_slice());
    assert_eq!(ours.boolean(), theirs.as_bool());
    assert_eq!(ours.integer(), integer(theirs));
    assert_eq!(ours.map().is_err(), theirs.is_map() && entries(theirs).is_none());
    let ours: Option<Vec<_>> = ours.map().ok().flatten().map(|map| map.entries().collect());
    let theirs = entries(theirs);
    assert_eq!(ours.as_ref().map(Vec::len), theirs.as_ref().map(BTreeMap::len));
    for (ours, theirs) in ours.into_iter().flatten().zip(theirs.into_iter().flatten()) {
        assert_eq!(ours.0, theirs.0);
        compare(ours.1, theirs.1);
    }
}

pub(super) fn integer(value: &Theirs) -> Option<i128> {
    value.as_u64().map(i128::from).or(value.as_i64().map(i128::from))
}

/// The entries under text keys, of a map that is small enough and repeats none of them.
pub(super) fn entries(value: &Theirs) -> Option<BTreeMap<&[u8], &Theirs>> {
    let all = value.as_map().filter(|all| all.len() <= MAX_MAP_ENTRIES)?;
    let mut entries = BTreeMap::new();
    let mut named = all.iter().filter_map(|(key, value)| Some((key.as_slice()?, value)));
    named.all(|(key, value)| entries.insert(key, value).is_none()).then_some(entries)
}
