//! What a sign-in sees between an edit and the watcher's next look.

use std::fs;
use std::io::Write;

use saltgate_proto::policy::{Facts, RuleAction, evaluate};
use tempfile::{NamedTempFile, TempDir};

use super::*;

/// Rules as a running node has them, but only the test catches up with the files.
struct Rig(Autosign, TempDir);

impl Rig {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| Some(folder.path().join(name));
        fs::create_dir(folder.path().join("grains")).unwrap();
        let settings = AutosignSettings {
            auto_accept: false,
            autosign_file: path("sign"),
            autoreject_file: path("reject"),
            grains_dir: path("grains"),
            stub_lifetime: None,
            group_writable: false,
            are_salts_files: false,
        };
        let autosign = Autosign::new(&settings, 0, folder.path());
        Self(Autosign { effort: Effort::Slight, ..autosign }, folder)
    }

    fn write(&self, name: &str, text: &str) {
        let mut draft = NamedTempFile::new_in(self.1.path()).unwrap();
        draft.write_all(text.as_bytes()).unwrap();
        draft.persist(self.1.path().join(name)).unwrap();
        // On a coarse clock, two quick changes could leave the folder's version the same.
        std::thread::sleep(Duration::from_millis(20));
    }

    fn rule(&self, id: &str) -> RuleAction {
        let id = MinionId::offered(id.as_bytes()).unwrap();
        evaluate(&Facts { files: Some(&self.0), ..Facts::new(&id, [0; 4].into(), &[]) }).action
    }

    fn known_digests(&self) -> Vec<bool> {
        self.0.digests().into_iter().map(|(_, digest)| digest.is_some()).collect()
    }
}

fn many(prefix: &str) -> String {
    (0..2000).map(|n| format!("{prefix}{n}-\\w{{2}}\n")).collect()
}

#[test]
fn a_sign_in_neither_compiles_a_large_file_nor_goes_by_the_old_one() {
    let rig = Rig::new();
    rig.write("sign", "old");
    assert_eq!(rig.rule("old"), RuleAction::Accept);
    rig.write("sign", &many("web"));
    assert_eq!([rig.rule("old"), rig.rule("web7-ab")], [RuleAction::Hold; 2]);
    assert_eq!((rig.0.faults(), rig.known_digests()), (vec![], vec![false, true, true]));
    rig.0.files.catch_up();
    assert_eq!([rig.rule("old"), rig.rule("web7-ab")], [RuleAction::Hold, RuleAction::Accept]);

    rig.write("reject", &many("db"));
    rig.write("grains/uuid", &many("id"));
    assert_eq!([rig.rule("db7-ab"), rig.rule("web7-ab")], [RuleAction::Hold; 2]);
    assert_eq!((rig.0.faults(), rig.known_digests()), (vec![], vec![true, false, false]));
    rig.0.files.catch_up();
    assert_eq!([rig.rule("db7-ab"), rig.rule("web7-ab")], [RuleAction::Reject, RuleAction::Accept]);
    assert_eq!(rig.known_digests(), [true; 3]);
}

#[test]
fn digests_follow_the_rules_and_faults_name_each_file() {
    let [one, other] = [Rig::new(), Rig::new()];
    for name in ["sign", "reject", "grains/uuid"] {
        one.write(name, "a\nb\n");
        assert_ne!(one.0.digests(), other.0.digests(), "{name}");
        other.write(name, "\u{feff}# note\r\n b\r\n\r\na");
        other.write("grains/uuid~", "c");
        other.0.files.catch_up();
        assert_eq!(one.0.digests(), other.0.digests(), "{name}");
    }
    ["sign", "reject", "grains/uuid"].iter().for_each(|name| one.write(name, "a\n\0"));
    assert_eq!(one.known_digests(), [false; 3]);
    assert_eq!(one.0.faults().iter().filter(|fault| fault.contains(": line 2: ")).count(), 3);
}

#[test]
fn an_autoreject_file_that_is_being_saved_in_place_admits_nobody() {
    let rig = Rig::new();
    rig.write("sign", "*");
    rig.write("reject", "bad");
    assert_eq!(rig.rule("bad"), RuleAction::Reject);
    let cut = std::time::Instant::now();
    fs::write(rig.1.path().join("reject"), "").unwrap();
    while rig.rule("bad") == RuleAction::Hold {
        assert!(cut.elapsed().as_secs() < 30, "an empty file is never believed");
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(cut.elapsed().as_millis() > 900);
}

#[test]
fn the_grain_files_have_a_total_limit() {
    let rig = Rig::new();
    for name in ["grains/a", "grains/b", "grains/c"] {
        fs::File::create(rig.1.path().join(name)).unwrap().set_len(11 << 20).unwrap();
    }
    assert!(matches!(&rig.0.faults()[..], [fault] if fault.contains("32 MiB")));
}
