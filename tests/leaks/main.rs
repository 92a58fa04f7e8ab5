//! Whatever happens to a request, the process ends up holding what it held before.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../support/mod.rs"]
mod support;

mod guest;
mod hook;
mod links;
mod operations;
mod outcomes;
mod panics;
mod usage;

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Rounds of each outcome on each transport: by default, and in the slow tests.
const SAMPLE_ROUNDS: u64 = 50;
const FULL_ROUNDS: u64 = 1000;

type Named<Case> = (&'static str, Case);

/// Functions, each with its name.
macro_rules! named {
    ($($case:path),* $(,)?) => { [$((stringify!($case), $case as _)),*] };
}

fn main() -> std::process::ExitCode {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

    let single: [Named<fn()>; _] = named![
        usage::each_kind_of_deliberate_leak_is_caught,
        guest::a_hundred_gates_built_and_dropped,
        guest::futures_that_are_dropped,
        panics::in_rsa_threads,
        panics::in_the_key_writer,
        panics::in_connection_tasks,
        operations::reloads,
        operations::scrapes_and_subscribers_that_come_and_go,
        operations::a_subscriber_that_never_reads,
        operations::events_with_no_subscriber,
    ];
    let repeated: [Named<fn(u64)>; _] = named![
        outcomes::accepted,
        outcomes::accepted_at_first_contact,
        outcomes::pending,
        outcomes::denied,
        outcomes::malformed,
        outcomes::store_error,
        outcomes::timed_out_sending,
        outcomes::timed_out_in_the_queue,
        outcomes::hung_up_sending,
        outcomes::hung_up_in_the_queue,
        hook::program,
        hook::service,
    ];
    let mut trials = Vec::from(single.map(|(name, case)| trial(name.into(), case)));
    for (name, case) in repeated {
        trials.push(trial(name.into(), move || case(SAMPLE_ROUNDS)));
        let slow = trial(format!("{name}_{FULL_ROUNDS}_times"), move || case(FULL_ROUNDS));
        trials.push(slow.with_ignored_flag(true));
    }
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trial(name: String, case: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        case();
        Ok(())
    })
}
