//! Simulated Salt minions, for loading saltgate or a salt-master.

mod backoff;
mod client;
mod failure;
mod fleet;
mod machine;
mod minion;
mod options;
mod plan;
mod progress;
mod report;
mod run;
mod seed;
mod tally;
mod throwaway;
mod units;
mod verifier;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use saltgate::internal::write_manuals_if_asked;

use crate::options::Options;
use crate::progress::say;
use crate::report::Ending;

const NOT_ALL_IN: u8 = 1;
/// The same as clap's status for a mistake in the flags.
const COULD_NOT_RUN: u8 = 2;
const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    throwaway::serve_if_asked().or_else(write_manuals_if_asked::<Options>).unwrap_or_else(|| {
        generate_load(&Options::parse()).unwrap_or_else(|error| {
            say(format_args!("{error:#}"));
            COULD_NOT_RUN.into()
        })
    })
}

fn generate_load(options: &Options) -> Result<ExitCode> {
    // Sockets are the light part, and the server may need the other cores.
    let threads = (machine::cores() / 4).max(1);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let report = runtime.block_on(run::run(options));
    // An interrupted search for primes is not worth waiting for.
    runtime.shutdown_background();
    let Some(report) = report? else {
        return Ok(INTERRUPTED.into());
    };

    let text =
        if options.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        written => written.context("cannot print the report")?,
    }
    report.advice().into_iter().for_each(say);
    Ok(match report.ended {
        Ending::Complete => ExitCode::SUCCESS,
        Ending::Interrupted => INTERRUPTED.into(),
        _ => NOT_ALL_IN.into(),
    })
}
