//! `saltgate top`.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::Layout;
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, Row, Sparkline, Table, Widget, Wrap};
use ratatui::{DefaultTerminal, Frame};
use saltgate_core::state::Folder;
use saltgate_proto::text::Escaped;

use super::print::roughly;
use super::status::{ask, source_name, summary};
use super::{Location, print_json};
use crate::daemon::admin::status::Status;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Print a line of JSON each second, and draw nothing
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let state_dir = arguments.location.resolve()?.state_dir();
    if arguments.json {
        loop {
            print_json(&ask(&state_dir)?)?;
            std::thread::sleep(INTERVAL);
        }
    }
    ensure!(io::stdout().is_terminal(), "top needs a terminal; use --json, or `saltgate status`");
    ask(&state_dir)?;
    let result = ratatui::try_init().and_then(|mut terminal| watch(&mut terminal, &state_dir));
    ratatui::restore();
    Ok(result?)
}

/// It outlasts a restart of the daemon, which is when there is most to see.
fn watch(terminal: &mut DefaultTerminal, state_dir: &Path) -> io::Result<()> {
    loop {
        let (status, next) = (ask(state_dir), Instant::now() + INTERVAL);
        loop {
            terminal.draw(|frame| draw(frame, status.as_ref()))?;
            if !event::poll(next.saturating_duration_since(Instant::now()))? {
                break;
            }
            if matches!(event::read()?, Event::Key(key) if quits(key)) {
                return Ok(());
            }
        }
    }
}

fn quits(key: KeyEvent) -> bool {
    matches!(
        (key.code, key.modifiers),
        (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
    )
}

fn draw(frame: &mut Frame<'_>, status: Result<&Status, &anyhow::Error>) {
    let outline = Block::new().title_bottom(Line::from("q quits").right_aligned().dim());
    let area = outline.inner(frame.area());
    frame.render_widget(outline, frame.area());
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            let text = format!("{}. Trying again.", Escaped(format!("{error:#}").as_bytes()));
            return frame.render_widget(Paragraph::new(text).red().wrap(Wrap::default()), area);
        }
    };
    let facts = summary(status);
    let height = facts.len().try_into().unwrap_or(u16::MAX);
    let [top, middle, bottom] = Layout::vertical([Length(height), Length(6), Fill(1)]).areas(area);
    let [left, right] = Layout::horizontal([Fill(2), Fill(3)]).areas(bottom);
    let facts = facts.into_iter().map(|(name, text)| Row::new([name.bold(), text.into()]));
    frame.render_widget(Table::new(facts, [Length(10), Fill(1)]), top);
    frame.render_widget(chart(&status.last_minute, middle.width.saturating_sub(2).into()), middle);
    frame.render_widget(sources(status), left);
    frame.render_widget(pending(status), right);
}

/// Stretched to the width. Where seconds must share a column, it shows the busiest.
fn chart(seconds: &[u32], width: usize) -> impl Widget {
    let column = |at: usize| {
        let [first, next] = [at, at + 1].map(|at| at * seconds.len() / width);
        let shared = seconds.iter().take(next.max(first + 1)).skip(first);
        shared.max().map_or(0, |&count| u64::from(count))
    };
    let peak = seconds.iter().max().unwrap_or(&0);
    let title = format!(" The last minute: up to {peak} sign-ins a second ");
    Sparkline::default().data((0..width).map(column)).cyan().block(panel(title))
}

fn sources(status: &Status) -> impl Widget {
    let rows = (status.sources.iter())
        .map(|it| Row::new([source_name(it), it.sign_ins.to_string(), it.unaccepted.to_string()]));
    Table::new(rows, [Fill(1), Length(7), Length(6)])
        .header(Row::new(["Address", "Tries", "Not in"]).bold())
        .block(panel(" Noisiest sources ".into()))
}

fn pending(status: &Status) -> impl Widget {
    let rows = status.pending.iter().map(|key| {
        let address = key.address.map(|address| address.to_string());
        Row::new([
            key.id.to_string(),
            address.unwrap_or_default(),
            roughly(Duration::from_secs(key.age_seconds)),
        ])
    });
    let count = status.keys.as_ref().and_then(|keys| keys.get(Folder::Pending.name()));
    Table::new(rows, [Fill(3), Fill(2), Length(10)])
        .header(Row::new(["Id", "From", "Waiting"]).bold())
        .block(panel(format!(" Pending keys: {} ", count.unwrap_or(&0))))
}

fn panel(title: String) -> Block<'static> {
    Block::bordered().title(title)
}
