//! `saltgate key` finds the master where `salt-key` would.

use std::process::Command;

use serde_json::json;

use super::mock::Site;
use crate::support::Wire;
use crate::support::operator::{Ran, pem};

#[test]
fn salt_config_dir_chooses_the_master_unless_a_flag_does() {
    let [usual, other] = [(); 2].map(|()| Site::new(Wire::ZeroMq, json!({})));
    other.state.write("pki/minions/db1", pem(1));
    let (state, etc) = (usual.state.dir(), usual.path("etc"));
    let config =
        usual.state.write("own.toml", format!("state_dir = {state:?}\nsalt_config = {etc:?}"));
    let lists_other = |variable: &std::path::Path, flags: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_saltgate"));
        command.args(["key", "-L", "--config"]).arg(&config).args(flags);
        Ran::of(command.env("SALT_CONFIG_DIR", variable)).ok().out.contains("db1")
    };
    assert!(lists_other(&other.path("etc"), &[]));
    assert!(!lists_other("".as_ref(), &[]));
    for (flag, value) in [("-c", &etc), ("--salt-config", &etc), ("--state-dir", &state)] {
        assert!(!lists_other(&other.path("etc"), &[flag, value.to_str().unwrap()]), "{flag}");
    }
}
