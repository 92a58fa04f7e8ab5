//! What operators write: globs, rule files and the settings file.

use rand::RngExt;
use saltgate_proto::policy::lines::MAX_LINE_BYTES;
use saltgate_proto::policy::patterns::Patterns;

use super::checks::{config, rules};
use super::generate::{assert_mixed, damaged, for_seeds, pick, text};
use crate::support::saved_forms;

const EXAMPLE: &str = include_str!("../../config/saltgate.toml");

#[test]
fn a_glob_matches_what_a_naive_matcher_does() {
    let pieces = ["a", "c", "é", "*", "*", "*", "?", "[", "[!", "]", "-", "[a-c]", "\\"];
    assert_mixed(&for_seeds(20_000, |rng| {
        let name = text(rng, &["a", "a", "b", "c", "é", "-", "]", "[", "\n"], 4);
        rules::check_glob(&text(rng, &pieces, 6), &name)
    }));
}

#[test]
fn a_rule_file_admits_what_its_lines_do() {
    let plain = ["a", "a", "b", "é", ".", ".", "\n", "\n", "\r\n", " ", "#"];
    let special = ["*", "*", "|", "|", "?", "(", ")", "[a", "]", "\\", "{1,", "}", "$", "\0"];
    let mixed = [&plain[..], &plain, &special].concat();
    assert_mixed(&for_seeds(2000, |rng| {
        let pieces = if rng.random() { &plain[..] } else { &mixed };
        rules::check_file(&text(rng, pieces, 10), &text(rng, &["a", "a", "b", ".", "é", "\n"], 3))
    }));
}

#[test]
fn a_rule_at_the_length_limit_is_read_and_one_past_it_is_named() {
    let file = |length| format!("a\n{}", "b".repeat(length));
    assert!(rules::check_file(&file(MAX_LINE_BYTES), "a"));
    assert_eq!(Patterns::parse(&file(MAX_LINE_BYTES + 1)).unwrap_err().line, 2);
}

/// The settings and table headings that the example file shows, commented out or not.
fn example_lines() -> Vec<&'static str> {
    let lines = EXAMPLE.lines().map(|line| line.trim_start_matches(['#', ' ']));
    lines.filter(|line| line.parse::<toml::Table>().is_ok_and(|table| !table.is_empty())).collect()
}

#[test]
fn any_value_for_any_setting_is_refused_by_line_or_means_what_it_says() {
    let values = ["true", "True", "'true'", "0", "2", "-1", "4294967296", "[]", "{}"];
    let (mut table, mut taken) = ("", Vec::new());
    for line in example_lines() {
        let Some((name, _)) = line.split_once('=') else {
            table = line;
            continue;
        };
        let files = values.map(|value| format!("{table}\n{name}= {value}\n"));
        taken.extend(files.map(|file| config::check(file.as_bytes()).is_some()));
    }
    assert_mixed(&taken);
}

#[test]
fn a_damaged_settings_file_is_refused_by_line_or_means_what_it_says() {
    let lines = example_lines();
    assert_mixed(&for_seeds(500, |rng| {
        let file = format!("{}\n{}\n", pick(rng, &lines), pick(rng, &lines));
        config::check(&damaged(rng, file.as_bytes())).is_some()
    }));
}

#[test]
fn settings_mean_the_same_in_every_saved_form() {
    let lines = example_lines();
    assert_mixed(&for_seeds(60, |rng| {
        let file = format!("{}\n{}\n", pick(rng, &lines), pick(rng, &lines));
        let config = config::check(file.as_bytes());
        for (form, saved) in saved_forms(&file) {
            assert_eq!(config::check(&saved), config, "{form}");
        }
        config.is_some()
    }));
}
