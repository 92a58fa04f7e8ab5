//! What comes from a master or a load balancer: replies, a PROXY header, or the master's settings.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match str::from_utf8(bytes).ok().filter(|text| text.starts_with('#')) {
        Some(text) => _ = checks::master_yaml::check(text),
        None => _ = (checks::framing::check_replies(bytes), checks::proxy::check(bytes)),
    }
});
