//! Settings that make no sense with an upstream, and reloads.

use rustix::process::Signal;

use super::rig::Rig;
use crate::front::mock::Master;
use crate::support::operator::Ran;
use crate::support::{Daemon, State, Wire, saltgate};

#[test]
fn senseless_combinations_are_refused_before_anything_is_made() {
    let cases = [
        ("", "--upstream 127.0.0.1:1 --salt-config etc", "cannot be used with"),
        ("upstream = '127.0.0.1:1'", "--salt-config etc", "exclude each other"),
        ("salt_config = 'etc'", "--upstream 127.0.0.1:1", "exclude each other"),
        ("", "--upstream 127.0.0.1:1 --mode shadow", "for a stock master"),
        ("[relay]\ncertfile = 'a'\nkeyfile = 'b'", "--upstream 127.0.0.1:1", "for a stock master"),
        ("", "--upstream-transport tcp", "name its address with --upstream"),
        ("", "--upstream 127.0.0.1:1 --upstream-transport http", "zeromq, tcp, ws"),
        ("", "--upstream tcp://127.0.0.1:1", "HOST:PORT with no scheme"),
        ("", "--upstream 4516", "HOST:PORT"),
        ("upstream = '127.0.0.1:0'", "--auto-accept", "line 1: upstream: "),
        ("", "--upstream 0.0.0.0:1", "write 127.0.0.1:1"),
        ("", "--upstream 127.0.0.1:1 --listen 127.0.0.1:1", "saltgate itself listens"),
    ];
    for (settings, flags, complaint) in cases {
        let state = State::empty();
        state.configure(settings);
        let mut command = saltgate("serve", &state);
        let ran = Ran::of(command.args(["--listen", "127.0.0.1:0"]).args(flags.split(' ')));
        assert!(ran.code != 0 && ran.err.contains(complaint), "{flags}: {}", ran.err);
        assert!(!state.dir().exists(), "{flags}");
    }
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
