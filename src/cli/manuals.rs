//! Man pages and shell completions, made from a command's flags when a package is built.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

/// Names the folder to write to. A hidden subcommand would show in the completions.
const VARIABLE: &str = "SALTGATE_INTERNAL_MANUALS";

/// Writes the pages and completions of `C`, if this process was started for that.
pub fn write_manuals_if_asked<C: CommandFactory>() -> Option<ExitCode> {
    let folder = std::env::var_os(VARIABLE)?;
    Some(match write(C::command(), folder.as_ref()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            super::note(format!("cannot write manuals to {}: {error}", folder.display()));
            ExitCode::FAILURE
        }
    })
}

fn write(command: Command, folder: &Path) -> io::Result<()> {
    // The long version describes the processor of the host that builds the package.
    let mut command = command.long_version(None::<&str>);
    clap_mangen::generate_to(command.clone(), folder)?;
    let name = command.get_name().to_owned();
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, &name, folder)?;
    }
    Ok(())
}
