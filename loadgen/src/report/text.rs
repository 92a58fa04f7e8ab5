//! The report for a person. Its two charts are drawn with block characters, to fit 80 columns.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;
use console::style;

use super::series::{Bin, Latency, MAX_TIMELINE_STEPS, Timeline};
use super::{Ending, Report, Summary};
use crate::failure::Failure;
use crate::machine::Usage;
use crate::units::{count, mark, rate, time};

/// A fifth of the time that a minion waits for a reply.
const NOTABLE_LAG_MS: f64 = 1000.0;
const ROWS: usize = 6;
const BAR_COLUMNS: usize = 44;
const RISING: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const WIDENING: [char; 9] = [' ', '▏', '▎', '▍', '▌', '▋', '▊', '▉', '█'];

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.headline(f)?;
        if let Some(latency) = &self.latency_ms {
            writeln!(f, "\n{}", style("Sign-ins over time").bold())?;
            draw_timeline(f, &self.timeline)?;
            writeln!(f, "\n{}", style("Latency from each minion's planned start").bold())?;
            draw_histogram(f, &self.histogram)?;
            latency_row(f, "Latency", latency)?;
        }
        let (requests, retries) = (count(self.requests), count(self.retries));
        row(f, "Requests", format_args!("{requests}, of which {retries} were retries"))?;
        match self.examples.as_slice() {
            [] => row(f, "Failures", "none")?,
            examples => failure_rows(f, "Failures", examples)?,
        }
        row(f, "Verified", self.verification())?;
        if let Some(pillar) = &self.pillar {
            pillar_rows(f, pillar)?;
        }
        for (name, usage) in [("Server", self.server), ("loadgen", self.loadgen)] {
            if let Some(Usage { cpu_seconds, peak_memory_bytes }) = usage {
                let megabytes = peak_memory_bytes as f64 / 1e6;
                row(f, name, format_args!("{cpu_seconds:.2} s of CPU, {megabytes:.0} MB at peak"))?;
            }
        }
        if self.lag_ms > NOTABLE_LAG_MS {
            let lag = style(time(self.lag_ms)).yellow();
            row(f, "Caution", format_args!("loadgen itself ran up to {lag} late, short of CPU"))?;
        }
        row(f, "Seed", format_args!("{} (ids {}*)", self.seed, self.id_prefix))
    }
}

impl Report {
    fn headline(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (signed_in, minions) = (count(self.signed_in), count(self.minions as usize));
        let time = pace(self.signed_in, self.seconds, self.per_second);
        let result = style(format!("{signed_in} of {minions} minions signed in{time}")).bold();
        let result = if self.ended == Ending::Complete { result.green() } else { result.red() };
        writeln!(f, "{result}")?;

        if let Some(Summary { served, seconds, per_second, .. }) = self.pillar {
            let time = pace(served, seconds, per_second);
            writeln!(f, "{}", style(format!("{} got their pillar{time}", count(served))).bold())?;
        }

        let server = if self.is_throwaway { "a throwaway saltgate" } else { &self.target };
        let (scenario, retry) = (flag_value(&self.scenario), flag_value(&self.retry));
        let tls = if self.tls { " with TLS" } else { "" };
        let mut setting = format!("{scenario}, {}{tls} to {server}, retry {retry}", self.transport);
        if self.waves > 1 {
            setting += &format!(", {} waves of {}", count(self.waves), count(self.in_flight));
        } else if self.in_flight < self.minions as usize {
            setting += &format!(", {} in flight", count(self.in_flight));
        }
        writeln!(f, "{}", style(setting).dim())
    }

    fn verification(&self) -> String {
        let verified = count(self.verified);
        if self.verify_share < 1.0 {
            let percent = (self.verify_share * 1e6).round() / 1e4;
            format!("{verified} in full (a {percent}% sample); the rest by signature and nonce")
        } else {
            format!("{verified} in full, as a real minion does")
        }
    }
}

/// How long `successes` took. It is empty if there were none.
fn pace(successes: usize, seconds: f64, per_second: f64) -> String {
    match successes {
        0 => String::new(),
        _ => format!(" in {} ({})", time(seconds * 1e3), rate(per_second)),
    }
}

fn latency_row(f: &mut Formatter<'_>, label: &str, latency: &Latency) -> fmt::Result {
    let [p50, p99, max] = [latency.p50, latency.p99, latency.max].map(time);
    row(f, label, format_args!("p50 {p50}, p99 {p99}, max {max}"))
}

fn failure_rows(f: &mut Formatter<'_>, label: &str, examples: &[(usize, Failure)]) -> fmt::Result {
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    labels.zip(examples).try_for_each(|(label, (number, first))| {
        let name: &str = first.kind.into();
        row(f, label, format_args!("{} {} ({first})", count(*number), style(name).red()))
    })
}

fn pillar_rows(f: &mut Formatter<'_>, pillar: &Summary) -> fmt::Result {
    let [requests, retries, verified] =
        [pillar.requests, pillar.retries, pillar.verified].map(count);
    row(f, "Pillar", format_args!("{requests} requests, {retries} retries, {verified} verified"))?;
    pillar.latency_ms.iter().try_for_each(|latency| latency_row(f, "", latency))?;
    failure_rows(f, "", &pillar.examples)
}

/// Starts its own line, so that the report ends without a newline, as the JSON does.
fn row(f: &mut Formatter<'_>, label: &str, value: impl Display) -> fmt::Result {
    write!(f, "\n{:>12}  {value}", style(label).bold())
}

fn flag_value(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn draw_timeline(f: &mut Formatter<'_>, timeline: &Timeline) -> fmt::Result {
    let steps = &timeline.signed_in;
    let most = steps.iter().copied().max().unwrap_or(0);
    let step_columns = (MAX_TIMELINE_STEPS as usize / steps.len().max(1)).max(1);
    for row in (0..ROWS).rev() {
        let cells = steps.iter().map(|&number| RISING[eighths(number, most, ROWS, row)]);
        let cells: String = cells.flat_map(|cell| [cell].repeat(step_columns)).collect();
        let (label, axis) = match ROWS - row {
            1 => (rate(most as f64 / timeline.step_seconds), '┤'),
            _ => (String::new(), '│'),
        };
        writeln!(f, "{label:>12} {}{}", style(axis).dim(), style(cells.trim_end()).green())?;
    }
    let columns = steps.len() * step_columns;
    writeln!(f, "{:>12} {}", 0, style(format!("└{}", "─".repeat(columns))).dim())?;
    let end = mark(timeline.step_seconds * 1e3 * steps.len() as f64);
    writeln!(f, "{:>14}{end:>columns$}", 0)
}

fn draw_histogram(f: &mut Formatter<'_>, bins: &[Bin]) -> fmt::Result {
    let most = bins.iter().map(|bin| bin.signed_in).max().unwrap_or(0);
    for bin in bins {
        let cell = |column| WIDENING[eighths(bin.signed_in, most, BAR_COLUMNS, column)];
        let bar: String = (0..BAR_COLUMNS).map(cell).collect();
        let label = format!("≤ {}", mark(bin.up_to_ms));
        let (axis, bar) = (style('│').dim(), style(bar.trim_end()).cyan());
        writeln!(f, "{label:>12} {axis}{bar} {}", count(bin.signed_in))?;
    }
    Ok(())
}

/// How full one cell of a bar is. Rounding up keeps a single straggler visible.
fn eighths(number: usize, most: usize, cells: usize, cell: usize) -> usize {
    (number * cells * 8).div_ceil(most.max(1)).saturating_sub(cell * 8).min(8)
}
