//! The same bytes as a key file, as the DER inside one, and as an OAEP block.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::keys::check(bytes);
    checks::keys::check(checks::keys::armoured(bytes).as_bytes());
    checks::oaep::check(bytes);
});
