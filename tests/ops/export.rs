use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::{UNRULY, UNRULY_SHOWN, json, run};
use crate::front::mock::Site;
use crate::support::operator::{
    assert_owned_by, fingerprint, give_away, pem, put_unusable_files, snapshot, state_with,
};
use crate::support::{Key, State, Wire, saved_forms};

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn an_export_is_private_and_imports_as_the_same_keys() {
    let keys =
        [("accepted", UNRULY, 0), ("denied", UNRULY, 1), ("pending", "p", 2), ("rejected", "r", 3)];
    let state = state_with(&keys);
    let made = UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    File::create(state.path("state/minions_autosign/soon")).unwrap().set_modified(made).unwrap();
    let pki = state.path("pki");
    fs::create_dir(&pki).unwrap();
    // An export notes in this record that the master key is shared, and changes nothing else.
    state.write("state/imported", "");
    let (owner, before) = (give_away(&pki), snapshot(&state.dir()));

    let expected = json!({
        "master_finger": fingerprint(&Key::master().public_pem),
        "keys": {"accepted": 1, "denied": 1, "pending": 1, "rejected": 1},
        "master_files": ["master.pem", "master.pub"],
        "warnings": [],
    });
    assert_eq!(json(run("export", &state, &[&pki, &"--json"]).ok()), expected);
    assert_eq!(snapshot(&state.dir()), before);
    assert_owned_by(&pki, owner);
    assert!(snapshot(&pki).keys().all(|path| path.metadata().unwrap().mode() & 0o077 == 0));
    assert_eq!(read(pki.join("master.pub")), Key::master().public_pem);
    assert_eq!(pki.join("minions_autosign/soon").metadata().unwrap().modified().unwrap(), made);

    let again = State::empty();
    run("import", &again, &[&pki]).ok();
    assert_eq!(again.keys(), state.keys());
    for (folder, id, index) in keys {
        assert_eq!(again.key_text(folder, id), pem(index).trim());
    }
}

#[test]
fn salt_gets_no_key_that_saltgate_would_not_let_in_and_no_id_is_left_open() {
    let state =
        state_with(&[("accepted", ".dot", 0), ("accepted", "both", 0), ("rejected", "both", 0)]);
    let unusable = put_unusable_files(|id| state.key_path("accepted", id));
    state.put_key("accepted", UNRULY, "torn");
    state.put_key("accepted", "pkcs1", Key::nth(0).pkcs1_pem());
    for (name, text) in saved_forms(pem(0)) {
        state.put_key("accepted", name, text);
    }
    let pki = state.path("pki");
    let ran = run("export", &state, &[&pki]).ok().says(UNRULY_SHOWN);
    ran.says("pkcs1: its key is in PKCS#1").says("also rejected");
    for id in unusable {
        assert!(read(pki.join("minions").join(id)).starts_with("Reserved"), "{id}");
    }
    for (name, _) in saved_forms(pem(0)) {
        assert_eq!(read(pki.join("minions").join(name)), pem(0).trim(), "{name}");
    }
    let exists =
        ["minions/.dot", "minions/both", "minions_rejected/both"].map(|it| pki.join(it).exists());
    assert_eq!(exists, [false, false, true]);
}

#[test]
fn nothing_is_written_over_or_without_a_sound_master_key() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (pki, kept) = (state.path("pki"), state.write("taken/master.pem", "theirs"));
    run("export", &state, &[&state.path("taken")]).fails_with("is in the way");
    assert_eq!(read(kept), "theirs");
    state.write("state/unfinished-import", "");
    run("export", &state, &[&pki]).fails_with("is unfinished");
    fs::remove_file(state.path("state/unfinished-import")).unwrap();
    state.write("state/master.pem", &Key::master().private_pem[..300]);
    run("export", &state, &[&pki]).fails_with("master.pem");
    fs::remove_file(state.path("state/master.pem")).unwrap();
    run("export", &state, &[&pki]).fails_with("master.pem is missing");
    assert!(!pki.exists());
}

#[test]
fn in_front_of_a_master_it_copies_that_masters_folder() {
    let mut site = Site::new(Wire::ZeroMq, json!({}));
    fs::remove_file(site.path("pki/master.pem")).unwrap();
    symlink(site.path("pki/salt.pem"), site.path("pki/master.pem")).unwrap();
    site.state.write("pki/minions/.key_cache", "index");
    let copy = site.path("copy");
    let exported = json(run("export", &site.state, &[&copy, &"--json"]).ok());
    assert_eq!(
        exported["master_files"],
        json!(["master.pem", "master.pub", "salt.pem", "salt.pub"])
    );
    assert_eq!((&exported["keys"]["accepted"], &exported["warnings"]), (&json!(1), &json!([])));
    assert_eq!(read(copy.join("minions/web1")), pem(0).trim());
    assert!(!copy.join("master.pem").is_symlink());

    site.set(json!({"cluster_id": "one"}));
    run("export", &site.state, &[&site.path("other")]).fails_with("member of a cluster");
}

crate::support::also_on_postgres![an_export_is_private_and_imports_as_the_same_keys,];
