//! An envelope, from its bytes to the gate's verdict.

#![no_main]

use std::sync::LazyLock;

use checks::decision::FrozenGate;

static GATE: LazyLock<FrozenGate> = LazyLock::new(FrozenGate::start);

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&GATE), |bytes: &[u8]| {
    checks::msgpack::check(bytes);
    checks::request::check(bytes);
    GATE.check(bytes);
});
