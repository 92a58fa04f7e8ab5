//! A stock master's settings file. tests/interop compares the reader with Salt's own.

use saltgate_stock_master::settings::MasterSettings;

/// A file means the same with CRLF and with a comment on top, and opens no door that it does not
/// name. Says whether it can be used.
pub fn check(text: &str) -> bool {
    // An include, however it is spelt, would read this machine's files.
    if text.contains("include") || text.contains(['\\', '\r', '\u{feff}']) {
        return false;
    }
    let etc = tempfile::tempdir().unwrap();
    let read = |text: &str| {
        std::fs::write(etc.path().join("master"), text).unwrap();
        // Obstacles name their lines, which a comment moves.
        let settings = MasterSettings::load(etc.path()).ok()?;
        Some((settings.obstacles.len(), MasterSettings { obstacles: Vec::new(), ..settings }))
    };
    let clean = read(text);
    assert_eq!(read(&text.replace('\n', "\r\n")), clean, "CRLF");
    assert_eq!(read(&format!("# ours\n{text}")), clean, "a comment");
    clean.is_some_and(|(_, settings)| {
        assert!(!settings.open_mode || text.contains("open_mode"));
        assert!(!settings.autosign.auto_accept || text.contains("auto_accept"));
        assert!(settings.minimum_auth_version == 3 || text.contains("minimum_auth_version"));
        true
    })
}
