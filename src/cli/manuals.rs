//! Man pages, shell completions and the manual's reference, all made from a command's flags.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;

/// Names the folder to write to. A hidden subcommand would show in the completions.
const VARIABLE: &str = "SALTGATE_INTERNAL_MANUALS";

/// Nearly every command has these, so the reference lists them once.
const SHARED_FLAGS: [&str; 4] = ["state_dir", "store", "config", "salt_config"];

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
    let mut built = command.clone().disable_help_subcommand(true);
    built.build();
    std::fs::write(folder.join(format!("{name}.md")), reference(&built))?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, &name, folder)?;
    }
    Ok(())
}

/// A section for a command and for each one below it.
fn reference(command: &Command) -> String {
    let cell = |text: String| text.replace('\n', " ").replace('|', "\\|").replace('<', "&lt;");
    let (name, about) = (command.get_bin_name().unwrap_or(command.get_name()), command.get_about());
    let mut text =
        format!("\n## {name}\n\n{}.\n", about.map(ToString::to_string).unwrap_or_default());
    let is_shared =
        |arg: &&Arg| SHARED_FLAGS.contains(&arg.get_id().as_str()) && name != "saltgate serve";
    let is_own =
        |arg: &&Arg| !matches!(arg.get_id().as_str(), "help" | "version") && !is_shared(arg);
    let shown = command.get_arguments().filter(|arg| !arg.is_hide_set()).filter(is_own);
    for (number, arg) in shown.enumerate() {
        let mut meaning = arg.get_help().map(ToString::to_string).unwrap_or_default();
        if arg.get_action().takes_values() {
            let values = arg.get_possible_values().into_iter().filter(|it| !it.is_hide_set());
            let values = Vec::from_iter(values.map(|it| it.get_name().to_owned()));
            let default = arg.get_default_values().iter().map(|it| it.to_string_lossy().into());
            for (label, list) in [("values", values), ("default", default.collect())] {
                meaning
                    .extend((!list.is_empty()).then(|| format!(" [{label}: {}]", list.join(", "))));
            }
        }
        let short =
            arg.get_short().filter(|_| arg.get_long().is_some()).map(|it| format!("-{it}, "));
        text.extend((number == 0).then_some("\n| Flag or argument | Meaning |\n| --- | --- |\n"));
        text += &format!("| `{}{arg}` | {} |\n", short.unwrap_or_default(), cell(meaning));
    }
    text + &command
        .get_subcommands()
        .filter(|it| !it.is_hide_set())
        .map(reference)
        .collect::<String>()
}
