//! The reference pages follow the code. `UPDATE_DOCS=1 cargo test --workspace reference` writes them.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::operator::Ran;

const SALTGATE: &str = env!("CARGO_BIN_EXE_saltgate");

fn assert_page_is(name: &str, text: &str) {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name);
    let text = format!("<!-- Made by: UPDATE_DOCS=1 cargo test --workspace reference -->\n{text}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&page, &text).unwrap();
    }
    assert!(fs::read_to_string(page).unwrap() == text, "{name} is out of date; see its first line");
}

#[test]
fn the_page_of_commands_has_every_flag() {
    let folder = tempfile::tempdir().unwrap();
    let sections = ["saltgate", "loadgen"].map(|name| {
        let mut command = Command::new(Path::new(SALTGATE).with_file_name(name));
        Ran::of(command.env("SALTGATE_INTERNAL_MANUALS", folder.path())).ok();
        fs::read_to_string(folder.path().join(format!("{name}.md"))).unwrap()
    });
    let top = "# Commands and flags\n\nEach command also has `--help` and a man page. The flags `--state-dir`, \
        `--store`, `--config` and `--salt-config`\nare listed once, under [saltgate serve](#saltgate-serve). Nearly \
        every other command takes them too.\n";
    assert_page_is("commands.md", &format!("{top}{}", sections.concat()));
}

/// Another test shows that the example has every setting, with its true default.
#[test]
fn the_page_of_settings_is_the_example() {
    let example = Ran::of(Command::new(SALTGATE).args(["config", "example"])).ok().out;
    let top = "# Settings\n\nsaltgate reads `/etc/saltgate/saltgate.toml`. `saltgate config example` prints this text.";
    assert_page_is("settings.md", &format!("{top}\n\n```toml\n{example}```\n"));
}
