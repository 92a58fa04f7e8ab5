//! Settings that make no sense with an upstream, and reloads.

use rustix::process::Signal;

use super::rig::Rig;
use crate::front::mock::Master;
use crate::support::operator::Ran;
use crate::support::{Daemon, State, Wire, saltgate};

#[test]
fn senseless_combinations_are_refused_before_anything_is_made() {
    let reserved = Master::reserve(Wire::ZeroMq);
    let filled = |text: &str| text.replace("ADDRESS", &reserved.address.to_string());
    let cases = [
        ("upstream = 'ADDRESS'", "--salt-config etc", "exclude each other"),
        ("salt_config = 'etc'", "--upstream ADDRESS", "exclude each other"),
        ("", "--upstream ADDRESS --mode shadow", "for a stock master"),
        ("[relay]\ncertfile = 'a'\nkeyfile = 'b'", "--upstream ADDRESS", "for a stock master"),
        ("", "--upstream-transport tcp", "name its address with --upstream"),
        ("", "--upstream tcp://ADDRESS", "HOST:PORT with no scheme"),
        ("", "--upstream 4516", "HOST:PORT"),
        ("upstream = '127.0.0.1:0'", "--auto-accept", "line 1: upstream: "),
        ("", "--upstream 0.0.0.0:4516", "write 127.0.0.1:4516"),
        ("", "--upstream ADDRESS --listen ADDRESS", "saltgate itself listens"),
    ];
    let state = State::empty();
    for (settings, flags, complaint) in cases {
        state.configure(&filled(settings));
        let started = Daemon::try_start(&state, |serve| _ = serve.args(filled(flags).split(' ')));
        let log = started.err().expect(flags);
        assert!(log.contains(complaint) && !state.dir().exists(), "{flags}: {log}");
    }
    let both = filled("--upstream ADDRESS --salt-config etc");
    assert!(
        Ran::of(saltgate("serve", &state).args(both.split(' '))).err.contains("cannot be used")
    );
}

#[test]
fn the_flags_override_the_file() {
    let mut rig = Rig::new("");
    rig.stop_daemon();
    rig.master = Master::reserve(Wire::Tcp);
    rig.master.start();
    let flags = ["--upstream", &rig.master.address.to_string(), "--upstream-transport", "tcp"];
    rig.daemon = Daemon::try_start(&rig.state, |command| _ = command.args(flags)).unwrap();
    rig.assert_master_got_nothing();
}

#[test]
fn a_reload_moves_the_upstream_but_cannot_remove_it() {
    let mut rig = Rig::new("");
    rig.assert_master_got_nothing();
    let _old = std::mem::replace(&mut rig.master, Master::reserve(Wire::WebSocket));
    rig.master.start();
    let moved = Rig::settings(&rig.master, "upstream_transport = 'ws'");
    for (settings, line) in [(&*moved, "reloaded"), ("", "removing upstream takes a restart")] {
        rig.state.configure(settings);
        rig.daemon.signal(Signal::HUP);
        rig.daemon.logged(&[line]);
        rig.assert_master_got_nothing();
    }
}
