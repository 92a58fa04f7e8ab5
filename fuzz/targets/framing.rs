//! All that a peer sends on one connection, over any transport.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::framing::check(bytes);
});
