//! `saltgate top`.

mod screen;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};

use super::status::ask;
use super::{Location, print_json};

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
            terminal.draw(|frame| screen::draw(frame, status.as_ref()))?;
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
