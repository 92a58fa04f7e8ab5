//! What operators write: the settings file, and a rule file whose first line is the id to try.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::config::check(bytes);
    if let Some((id, file)) = String::from_utf8_lossy(bytes).split_once('\n') {
        checks::rules::check_glob(file, id);
        checks::rules::check_file(file, id);
    }
});
