//! The two charts, drawn with block characters to fit 80 columns.

use std::fmt::{self, Formatter};

use console::style;

use super::series::{Bin, MAX_TIMELINE_STEPS, Timeline};
use crate::units::{count, mark, rate};

const ROWS: usize = 6;
const BAR_COLUMNS: usize = 44;
const RISING: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const WIDENING: [char; 9] = [' ', '▏', '▎', '▍', '▌', '▋', '▊', '▉', '█'];

pub fn timeline(f: &mut Formatter<'_>, timeline: &Timeline) -> fmt::Result {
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

pub fn histogram(f: &mut Formatter<'_>, bins: &[Bin]) -> fmt::Result {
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
