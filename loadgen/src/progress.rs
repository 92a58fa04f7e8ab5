//! What a person sees while waiting. All of it goes to standard error, and bars only to a terminal.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

use crate::failure::Kind;
use crate::tally::Tally;
use crate::units::count;

const REDRAW: Duration = Duration::from_millis(100);

/// Unlike `eprintln!`, this survives a closed pipe.
pub fn say(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "loadgen: {message}");
}

pub fn bar(label: &'static str, figures: &str, length: u32) -> ProgressBar {
    let template = format!("{{prefix:>11.bold}} {{bar:24.green/dim}} {figures}");
    let style = ProgressStyle::with_template(&template);
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("━╸─");
    let bar = ProgressBar::new(length.into()).with_style(style).with_prefix(label);
    bar.with_finish(ProgressFinish::AndClear)
}

/// Follows a pass until it is dropped.
pub async fn follow(
    label: &'static str,
    minions: u32,
    tally: &Mutex<Tally>,
    pillars: &Mutex<Tally>,
    id_prefix: &str,
) -> Infallible {
    let bar = bar(label, "{human_pos}/{human_len} {elapsed:.dim}{wide_msg}", minions);
    let mut told_of_pending = false;
    loop {
        tokio::time::sleep(REDRAW).await;
        let (accepted, being_verified, retries, pending) = {
            let tally = tally.lock();
            let pending = tally.failures_of(Kind::Pending);
            (tally.successes.len(), tally.being_verified, tally.retries, pending)
        };
        let served = pillars.lock().successes.len();
        let notes = [(served, "pillars"), (being_verified, "to verify"), (retries, "retries")];
        let notes = notes.iter().filter(|(number, _)| *number > 0);
        let notes = notes.map(|(number, what)| format!("  {} {what}", count(*number)));
        bar.set_position((accepted + being_verified) as u64);
        bar.set_message(notes.collect::<String>());
        if pending > 0 && !std::mem::replace(&mut told_of_pending, true) {
            bar.suspend(|| {
                say(format_args!(
                    "the server leaves keys pending. Minions keep asking until --timeout.\n\
                     To let them in, run one of\n{}",
                    key_commands("-a", id_prefix)
                ));
            });
        }
    }
}

/// The commands that apply `flag` to this run's keys.
pub fn key_commands(flag: &str, id_prefix: &str) -> String {
    let arguments = format!("-y {flag} '{id_prefix}*'");
    format!("  salt-key {arguments}\n  saltgate key --state-dir DIR {arguments}")
}
