//! The settings file against a plain TOML reading of it.

use saltgate::internal::Config;

/// A file is refused with a line number, or opens no door that it does not name.
pub fn check(bytes: &[u8]) -> Option<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let config = match Config::load(Some(file.path())) {
        Ok(config) => config,
        Err(error) => {
            let mistake = error.root_cause().to_string();
            let (line, _) = mistake.strip_prefix("line ").unwrap().split_once(": ").unwrap();
            let lines = bytes.split(|&byte| byte == b'\n').count();
            assert!((1..=lines).contains(&line.parse().unwrap()), "{mistake}");
            return None;
        }
    };
    let (rules, gate, port) = (config.rules(), config.auth(), config.port());
    assert!(rules.minimum_version <= 3 && *rules.new_keys.bits.start() >= 1024);
    assert!(gate.rsa_threads > 0 && gate.queue.known > 0 && gate.queue.other > 0);
    assert!(port.connections > 0 && port.message_bytes <= port.buffered_bytes);

    if let Ok(table) = toml::from_slice::<toml::Table>(bytes) {
        let is_on = |name| table.get(name).and_then(toml::Value::as_bool) == Some(true);
        assert_eq!(rules.open_mode, is_on("open_mode"));
        assert_eq!(rules.autosign.auto_accept, is_on("auto_accept"));
        assert_eq!(rules.autosign.group_writable, is_on("permissive_pki_access"));
        assert_eq!(rules.new_keys.any_exponent, is_on("any_key_exponent"));
        let version = table.get("minimum_auth_version").and_then(toml::Value::as_integer);
        assert_eq!(i64::from(rules.minimum_version), version.unwrap_or(3));
    }
    Some(config)
}
