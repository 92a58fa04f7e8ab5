//! A proof of any kind, from its bytes to the join that takes it.

#![no_main]

use std::sync::LazyLock;

use checks::proofs::FrozenJoins;

static JOINS: LazyLock<FrozenJoins> = LazyLock::new(FrozenJoins::start);

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&JOINS), |bytes: &[u8]| {
    JOINS.check(bytes);
});
