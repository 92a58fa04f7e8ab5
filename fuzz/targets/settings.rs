//! What operators write: a rule file if the first line is `#` and an id to try, or else settings.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match String::from_utf8_lossy(bytes).strip_prefix('#').and_then(|rest| rest.split_once('\n')) {
        Some((id, file)) => {
            checks::rules::check_glob(file, id);
            checks::rules::check_file(file, id);
        }
        None => drop(checks::config::check(bytes)),
    }
});
