//! The settings file, and `saltgate config check`.

use saltgate::internal::{Config, Limits, RelayTable};

use crate::support::enrolment::command;
use crate::support::operator::{config_check, needs_root};
use crate::support::{Daemon, State, saved_forms};

const EXAMPLE: &str = include_str!("../../config/saltgate.toml");

fn load(content: impl AsRef<[u8]>) -> Config {
    let state = State::empty();
    Config::load(Some(&state.write("saltgate.toml", content))).unwrap()
}

/// The exit code, and all that was printed.
fn check(state: &State) -> (Option<i32>, String) {
    let ran = config_check(state, &[]);
    (Some(ran.code), ran.out + &ran.err)
}

#[test]
fn the_example_names_every_setting_and_shows_the_true_defaults() {
    assert_eq!(load(EXAMPLE), Config::default());
    let settings = EXAMPLE
        .lines()
        .filter_map(|line| line.strip_prefix('#'))
        .filter(|line| !line.starts_with(' '));
    let uncommented = settings.collect::<Vec<_>>().join("\n");
    let mut config = load(&uncommented);
    // A join is kept in another form than it is written in.
    assert!(!std::mem::take(&mut config.join).is_empty());
    for field in format!("{config:#?}").lines().filter_map(|line| line.trim().split_once(": ")) {
        let [setting, table] = [format!("#{} = ", field.0), format!("[{}]", field.0)];
        assert!(EXAMPLE.contains(&setting) || EXAMPLE.contains(&table), "{}", field.0);
    }
    let without_examples = Config {
        state_dir: None,
        store: None,
        store_password_file: None,
        store_ca_file: None,
        listen: Vec::new(),
        metrics_listen: None,
        autosign_file: None,
        autoreject_file: None,
        autosign_grains_dir: None,
        key_pass_file: None,
        signing_key_pass_file: None,
        master_sign_pubkey: None,
        rule: Vec::new(),
        hook: None,
        tls: None,
        salt_config: None,
        upstream: None,
        limits: Limits { message_bytes: None, buffered_bytes: None, ..config.limits },
        relay: RelayTable { certfile: None, keyfile: None, ..config.relay },
        ..config
    };
    assert_eq!(without_examples, Config::default());
}

#[test]
fn the_file_means_the_same_however_it_is_saved_or_typed() {
    let clean =
        "auto_accept = true\nrotate_aes_key = false\nlisten = 'True:1'\n[log]\nformat = \"json\"\n";
    let expected = load(clean);
    assert!(expected.auto_accept && !expected.rotate_aes_key);
    for text in [clean, &clean.replace("true", "True").replace("false", "FALSE # as in Salt")] {
        for (name, form) in saved_forms(text) {
            assert_eq!(load(form), expected, "{name}");
        }
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_remedy() {
    let cases = [
        ("auto_acept = true", "line 3", "did you mean `auto_accept`?"),
        ("max_minions = 5", "line 3", "use max_accepted_keys"),
        ("key_pass = 'hunter2'", "line 3", "key_pass_file"),
        ("auto_accept: True", "line 3", "name = value"),
        ("auto_accept = yes", "line 3", "name = value"),
        ("auto_accept = 'true'", "line 3", "true or false"),
        ("open_mode = true\nopen_mode = false", "line 4", "each name once"),
        ("publish_port = 70000", "line 3", "port number"),
        ("keysize = 1024", "line 3", "2048 to 8192"),
        ("minimum_auth_version = 4", "line 3", "use 0, 2 or 3"),
        ("listen = '4506'", "line 3", "HOST:PORT"),
        ("listen = 4506", "line 3", "HOST:PORT"),
        ("proxy_protocol_from = '10.0.0.0/8'", "line 3", "a list, in [brackets]"),
        ("proxy_protocol_from = ['lb1']", "line 3", "`lb1` is not a subnet"),
        ("proxy_protocol_from = ['10.0.0.5/8']", "line 3", "10.0.0.0/8 for the subnet"),
        ("[log]\nlevel = 'loud'", "line 4", "`debug`"),
        ("[log]\nauto_accept = true", "line 4", "belongs to the [table] above it"),
        ("[limits]\n\nqueue = 0", "line 5", "limits.queue: use 1 to"),
        ("[tls]\ncertfile = 'a'", "line 3", "keyfile"),
        ("[tls]\ncertfile = 'a'\nkeyfile = 'b'\nca_certs = 'c'", "line 6", "client_certificates"),
    ];
    let state = State::empty();
    for (text, line, remedy) in cases {
        state.configure(&format!("# top\r\n\r\n{text}\n"));
        let (code, said) = check(&state);
        assert_eq!(code, Some(1), "{text}");
        assert!(
            said.contains(&format!("saltgate.toml: {line}: ")) && said.contains(remedy),
            "{said}"
        );
        assert!(!said.contains("hunter2"));
    }
    assert!(Daemon::refusal(&state).contains("line 6"));
}

#[test]
fn the_check_covers_the_files_that_the_settings_name() {
    let state = State::new("autosign_file = 'sign'");
    state.write("sign", "web*\n(?i)db\n");
    let (code, said) = check(&state);
    assert!(code == Some(1) && said.contains("sign: line 2: "), "{said}");
    state.write("sign", "web*\n");
    let (code, said) = check(&state);
    assert!(code == Some(0) && said.ends_with(": ok\n"), "{said}");
}

#[test]
fn a_file_that_is_not_text_is_refused_by_its_line() {
    let state = State::new("");
    state.write("saltgate.toml", b"[[rule]]\naction = 'reject'\nid = 'g\xe4st-*'\n");
    let (code, said) = check(&state);
    assert!(code == Some(1) && said.contains("saltgate.toml: line 3: this is not UTF-8"), "{said}");
    assert!(Daemon::refusal(&state).contains("save the file as UTF-8"));

    let hook = "[hook]\nurl = 'http://127.0.0.1:1/'\nbearer_file = 'bearer'";
    for (settings, file) in [
        ("autoreject_file = 'reject'", "reject"),
        ("autosign_grains_dir = 'grains'", "grains/uuid"),
        ("salt_config = 'etc'", "etc/master"),
        (hook, "bearer"),
    ] {
        state.configure(settings);
        state.write(file, b"\n# g\xe4st\n");
        let (code, said) = check(&state);
        assert!(code == Some(1) && said.contains("line 2: this is not UTF-8"), "{file}: {said}");
    }
}

#[test]
fn settings_that_anyone_can_write_are_refused_with_the_remedy() {
    let state = State::new("auto_accept = true");
    state.chmod("saltgate.toml", 0o666);
    let remedy = format!("chmod go-w {}", state.config_file().display());
    assert!(Daemon::refusal(&state).contains(&remedy));
    assert!(matches!(check(&state), (Some(1), said) if said.contains(&remedy)));
    command(&state, "key -L").fails_with(&remedy);
    state.chmod("saltgate.toml", 0o644);
    assert_eq!(check(&state).0, Some(0));
}

#[test]
fn settings_that_a_stranger_owns_or_a_shared_group_can_write_are_refused() {
    needs_root();
    let state = State::new("state_dir = 'state'");
    let give = |name, user, group| {
        std::os::unix::fs::chown(state.path(name), Some(user), Some(group)).unwrap();
    };
    let is_refused = |remedy| matches!(check(&state), (Some(1), said) if said.contains(remedy));
    state.chmod("saltgate.toml", 0o664);
    assert_eq!(check(&state).0, Some(0), "root's group is root's alone");
    give("saltgate.toml", 0, 4242);
    assert!(is_refused("chmod go-w"));
    state.chmod("saltgate.toml", 0o644);
    give("saltgate.toml", 4242, 0);
    assert!(is_refused("chown root"));
    give("state", 4242, 0);
    assert!(is_refused("chown root"), "the file cannot vouch for itself");
    command(&state, "policy test web1 --from 127.0.0.1").ok();
    give("", 4242, 0);
    assert_eq!(check(&state).0, Some(0));
}

#[test]
fn settings_for_a_front_are_checked_with_the_master_that_a_flag_names() {
    let state = State::in_memory("mode = 'shadow'");
    config_check(&state, &[]).fails_with("--salt-config");
    let master = state.write("master", "worker_threads: 3");
    let etc = master.parent().unwrap().as_os_str();
    config_check(&state, &["--salt-config".as_ref(), etc]).ok();
}
