//! SIGHUP: new settings take hold on open connections, and bad ones change nothing.

use rustix::process::Signal;

use crate::support::{
    Client, Daemon, Minion, Monitor, Reply, SelfSigned, State, Wire, wait_for, wait_until,
};

struct Rig {
    daemon: Daemon,
    /// Open since before any reload.
    client: Client,
    state: State,
}

impl Rig {
    fn start(state: State, settings: &str) -> Self {
        state.configure(&format!("{}\n{settings}", Monitor::SETTING));
        let daemon = Daemon::start(&state);
        Self { client: Client::connect(daemon.address, Wire::ZeroMq), daemon, state }
    }

    /// Writes the settings, sends SIGHUP, and says whether they were applied.
    fn reload(&self, settings: &str) -> bool {
        self.state.configure(&format!("{}\n{settings}", Monitor::SETTING));
        self.hang_up()
    }

    fn hang_up(&self) -> bool {
        let counts = || {
            let samples = self.daemon.monitor().scrape();
            ["applied", "refused"]
                .map(|r| samples[&format!("saltgate_reloads_total{{result={r}}}")])
        };
        let before = counts();
        self.daemon.signal(Signal::HUP);
        wait_for("the reload", || Some(counts()).filter(|&now| now != before))[0] > before[0]
    }

    fn sign_in(&mut self, id: &str) -> Reply {
        Minion::new(id).request().send_on(&mut self.client)
    }
}

#[test]
fn new_rules_hold_on_a_connection_that_was_open_before() {
    let mut rig = Rig::start(State::new(""), "");
    assert_eq!(rig.sign_in("web1"), Reply::Pending);
    assert!(rig.reload("auto_accept = true"));
    let first = rig.sign_in("web1").grant();

    assert!(rig.reload("publish_port = 7505"));
    let second = rig.sign_in("web1").grant();
    assert_eq!((first.publish_port, second.publish_port), (4505, 7505));
    assert_eq!((first.aes, first.session), (second.aes, second.session), "a reload is no rotation");
    assert_eq!(rig.sign_in("web2"), Reply::Pending);
}

#[test]
fn rule_files_can_be_named_swapped_and_dropped() {
    let mut rig = Rig::start(State::new(""), "");
    rig.state.write("web.conf", "web*\n");
    rig.state.write("db.conf", "db*\n");
    assert!(rig.reload("autosign_file = 'web.conf'"));
    assert!(rig.sign_in("web1").is_accepted());
    assert_eq!(rig.sign_in("db1"), Reply::Pending);

    assert!(rig.reload("autosign_file = 'db.conf'\nautoreject_file = 'web.conf'"));
    assert!(rig.sign_in("db1").is_accepted());
    assert_eq!(rig.sign_in("web2"), Reply::Refused);

    assert!(rig.reload(""));
    assert_eq!([rig.sign_in("db2"), rig.sign_in("web3")], [Reply::Pending, Reply::Pending]);
}

#[test]
fn a_renewed_certificate_serves_new_connections_and_spares_open_ones() {
    let state = State::new("");
    let old = SelfSigned::install(&state);
    let rig = Rig::start(state, SelfSigned::TABLE);
    let address = rig.daemon.address;
    let mut open = Client::over(old.connect(address).unwrap(), Wire::WebSocket).unwrap();
    let new = SelfSigned::install(&rig.state);
    assert!(new.connect(address).is_err());

    assert!(rig.hang_up());
    assert!(old.connect(address).is_err());
    let mut fresh = Client::over(new.connect(address).unwrap(), Wire::Tcp).unwrap();
    for client in [&mut open, &mut fresh] {
        assert_eq!(Minion::new("web1").request().send_on(client), Reply::Pending);
    }
}

#[test]
fn the_log_level_goes_up_and_down() {
    let mut rig = Rig::start(State::new(""), "auto_accept = true");
    for (round, (level, logged)) in (1..).zip([("debug", true), ("info", false), ("debug", true)]) {
        assert!(rig.reload(&format!("auto_accept = true\n[log]\nlevel = '{level}'")));
        wait_until("the log", || rig.daemon.log().matches("reloaded").count() == round);
        let id = format!("web{round}");
        assert!(rig.sign_in(&id).is_accepted());
        let log = rig.daemon.log();
        assert_eq!(log.lines().any(|line| line.contains("DEBUG") && line.contains(&id)), logged);
    }
}

#[test]
fn one_bad_file_leaves_all_the_old_settings_in_force() {
    let state = State::new("");
    let certificate = SelfSigned::install(&state);
    let old_key = std::fs::read(state.path("server.key")).unwrap();
    let mut rig = Rig::start(state, &format!("auto_accept = true\n{}", SelfSigned::TABLE));
    // A good new certificate, which must not slip in beside a bad rule file.
    SelfSigned::install(&rig.state);
    rig.state.write("old.key", old_key);
    rig.state.write("junk", "junk");
    rig.state.write("open.conf", "*\n");
    rig.state.chmod("open.conf", 0o666);
    std::fs::create_dir(rig.state.path("folder.conf")).unwrap();

    let tls = |cert, key| format!("[tls]\ncertfile = '{cert}'\nkeyfile = '{key}'");
    let rules = |line| format!("{line}\n{}", SelfSigned::TABLE);
    let cases = [
        ("auto_accept = ".into(), "saltgate.toml"),
        ("auto_acept = true".into(), "auto_acept"),
        ("min_key_bits = 4096\nmax_key_bits = 2048".into(), "key_bits"),
        (tls("junk", "server.key"), "tls.certfile"),
        (tls("server.crt", "missing.key"), "missing.key"),
        (tls("server.crt", "old.key"), "usable pair"),
        (rules("autosign_file = 'open.conf'"), "open.conf"),
        (rules("autoreject_file = 'folder.conf'"), "folder.conf"),
    ];
    for (round, (settings, named)) in cases.into_iter().enumerate() {
        assert!(!rig.reload(&format!("publish_port = 7505\n{settings}")), "{settings}");
        rig.daemon.logged(&["the old settings stand", named]);
        assert_eq!(rig.sign_in(&format!("web{round}")).grant().publish_port, 4505, "{settings}");
        certificate.connect(rig.daemon.address).unwrap();
    }
    std::fs::remove_file(rig.state.config_file()).unwrap();
    assert!(!rig.hang_up());
    assert!(rig.sign_in("db1").is_accepted());

    assert!(rig.reload("publish_port = 7505"));
    assert_eq!(rig.sign_in("db1").grant().publish_port, 7505);
}

#[test]
fn a_setting_that_needs_a_restart_is_pointed_out_and_the_rest_is_applied() {
    let mut rig = Rig::start(State::new(""), "");
    assert!(rig.reload("publish_port = 7505"));
    assert!(!rig.daemon.log().contains("restart"));
    assert!(rig.reload("auto_accept = true\nrsa_threads = 77"));
    rig.daemon.logged(&["wait for a restart"]);
    assert!(rig.sign_in("web1").is_accepted());
}

#[test]
fn twenty_signals_cost_the_process_no_descriptor_and_no_thread() {
    let state = State::new("");
    SelfSigned::install(&state);
    let mut rig = Rig::start(state, &format!("auto_accept = true\n{}", SelfSigned::TABLE));
    assert!(rig.sign_in("web1").is_accepted());
    let before = rig.daemon.usage();
    for _ in 0..20 {
        assert!(rig.hang_up());
        assert!(rig.sign_in("web1").is_accepted());
    }
    wait_until("the counts to return", || rig.daemon.usage() == before);
}

#[test]
fn settings_that_others_can_write_or_that_are_not_text_leave_the_old_ones() {
    let mut rig = Rig::start(State::new(""), "");
    rig.state.configure("auto_accept = true");
    rig.state.chmod("saltgate.toml", 0o666);
    assert!(!rig.hang_up());
    rig.daemon.logged(&["old settings stand", "chmod go-w"]);
    rig.state.write("saltgate.toml", b"auto_accept = true # g\xe4st");
    assert!(!rig.hang_up());
    assert_eq!(rig.sign_in("web1"), Reply::Pending);
}

#[test]
fn a_reload_ends_the_wait_for_an_autoreject_file_only_if_its_setting_is_gone() {
    let (state, settings) = (State::new(""), "auto_accept = true\nautoreject_file = 'reject'");
    let file = state.write("reject", "bad*");
    let mut rig = Rig::start(state, settings);
    std::fs::remove_file(file).unwrap();
    assert!(!rig.reload(settings));
    assert_eq!(rig.sign_in("bad1"), Reply::Pending);
    assert!(rig.reload("auto_accept = true"));
    assert!(rig.sign_in("bad1").is_accepted());
    assert!(!rig.state.dir().join("rule-files").exists());
}
