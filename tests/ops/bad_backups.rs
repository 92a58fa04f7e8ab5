//! Files that `restore` must refuse. They are written here from the manual's description.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::backup::{backup, signer};
use super::run;
use crate::support::operator::{Ran, fingerprint, pem, snapshot, start, state_with};
use crate::support::{Key, State, saltgate};

type Member = (String, EntryType, Vec<u8>);

fn file(name: &str, content: impl AsRef<[u8]>) -> Member {
    (name.into(), EntryType::Regular, content.as_ref().into())
}

fn sound_members() -> Vec<Member> {
    let manifest = json!({
        "format": 1, "release": "0", "taken": "2025-01-01T00:00:00Z", "stock_master": false,
        "master_finger": fingerprint(&Key::master().public_pem),
    });
    vec![
        file("saltgate-backup.json", manifest.to_string()),
        file("state/format", "saltgate state 1\n"),
        file("state/master.pem", &Key::master().private_pem),
        file("state/keys/65/accepted/web1", pem(0)),
    ]
}

fn sealed(mut members: Vec<Member>) -> Vec<Member> {
    let mut hash = Sha256::new();
    for (name, _, content) in &members {
        let size = (content.len() as u64).to_be_bytes();
        [name.as_bytes(), &[0], &size, &[0; 8], content].iter().for_each(|it| hash.update(it));
    }
    members.push(file("sha256", hex::encode(hash.finalize()) + "\n"));
    members
}

fn packed(members: &[Member]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, kind, content) in members {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(content.len() as u64);
        header.set_mtime(0);
        header.set_cksum();
        tar.append(&header, &content[..]).unwrap();
    }
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(&tar.into_inner().unwrap()).unwrap();
    gzip.finish().unwrap()
}

/// Every path, and the version of each file. A folder's time moves when something is staged.
fn contents(state: &State) -> BTreeMap<PathBuf, Option<(u32, u64, i64, i64)>> {
    let all = snapshot(&state.path("")).into_iter();
    all.map(|(path, facts)| (path.clone(), path.is_file().then_some(facts))).collect()
}

#[track_caller]
fn assert_refused(state: &State, bytes: &[u8], reason: &str) {
    let (file, before) = (state.write("bad.tar.gz", bytes), contents(state));
    run("restore", state, &[&file, &"-y"]).fails_with(reason);
    assert_eq!(contents(state), before, "{reason}");
}

#[test]
fn odd_paths_links_sizes_and_formats_are_refused_even_under_a_good_checksum() {
    let state = state_with(&[("accepted", "kept", 1)]);
    let (outside, unknown) = (state.path("outside"), "is no file of a backup");
    let special = |kind| ("state/master.pub".into(), kind, Vec::new());
    let additions = [
        (file("state/../../../../outside", ""), unknown),
        (file("state/minions_autosign/../../../../../outside", ""), unknown),
        (file(outside.to_str().unwrap(), ""), unknown),
        (file("state//format", ""), unknown),
        (file("state/\x1b[2J\n", ""), unknown),
        (file("state/keys/00/accepted/web1", pem(1)), unknown),
        (file("pki/minions/web1", pem(1)), "its manifest does not name"),
        (special(EntryType::Symlink), "not a regular file"),
        (special(EntryType::Link), "not a regular file"),
        (special(EntryType::Fifo), "not a regular file"),
        (special(EntryType::XHeader), "not a regular file"),
        (("././@LongLink".into(), EntryType::GNULongName, vec![b'a'; 5000]), "over 4096 bytes"),
        (file("state/keys/65/denied/web1", [b' '; 16_385]), "the limit is 16384"),
        (file("state/keys/65/accepted/web1", pem(1)), "exists"),
        (file("state/keys/65/pending/web1", pem(1)), "also accepted"),
        (file("state/keys/65/denied/web1", "torn"), "it holds damage"),
        (file("state/master.pub", pem(1)), "not the public half"),
        (file("state/history/history.db", [1; 4096]), "as the history"),
    ];
    for (member, reason) in additions {
        assert_refused(&state, &packed(&sealed([sound_members(), vec![member]].concat())), reason);
    }
    let replacements = [
        (0, Some(r#"{"format": 3}"#), "its format is 3, not 2; use a newer saltgate"),
        (0, Some(r#"{"format": 1}"#), "its manifest is damaged"),
        (0, None, "it is no saltgate backup"),
        (1, Some("saltgate state 2"), "use a newer saltgate"),
        (1, None, "it holds no state folder"),
        (2, Some("torn"), "master.pem"),
        (2, None, "it lacks the master key"),
    ];
    for (place, content, reason) in replacements {
        let mut members = sound_members();
        let (name, ..) = members.remove(place);
        members.splice(place..place, content.map(|content| file(&name, content)));
        assert_refused(&state, &packed(&sealed(members)), reason);
    }
    let sound = sealed(sound_members());
    assert_refused(&state, &packed(&[&sound[..3], &sound[4..]].concat()), "do not match");
    assert_refused(&state, &packed(&sound[..4]), "cut short");
    assert_refused(&state, &packed(&[&sound[..], &sound[3..4]].concat()), "follows its end");

    run("restore", &state, &[&state.write("good.tar.gz", packed(&sound)), &"-y"]).ok();
    assert_eq!(state.keys(), ["accepted/kept", "accepted/web1"]);
}

#[test]
fn a_backup_that_is_cut_short_or_has_a_wrong_byte_replaces_nothing() {
    let state = state_with(&[("accepted", "web1", 0)]);
    let (whole, nowhere) = (fs::read(backup(&state)).unwrap(), State::empty());
    // gzip's first ten bytes hold a time and a system, which nothing depends on.
    let places = (10..whole.len() - 16).step_by(whole.len() / 12);
    for at in places.chain([0, whole.len() - 8, whole.len() - 1]) {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x55;
        assert_refused(&state, &flipped, "is not restored");
        assert_refused(&nowhere, &whole[..at], "is not restored");
    }
    assert_refused(&state, &[&whole[..], b"and more than that"].concat(), "is not restored");
}

/// The members of a backup before its seal, and its signature.
fn opened(backup: &PathBuf) -> (Vec<Member>, Member) {
    let mut tar = tar::Archive::new(flate2::read::GzDecoder::new(fs::File::open(backup).unwrap()));
    let mut members =
        Vec::from_iter(tar.entries().unwrap().map(Result::unwrap).map(|mut entry| {
            let mut content = Vec::new();
            entry.read_to_end(&mut content).unwrap();
            file(entry.path().unwrap().to_str().unwrap(), content)
        }));
    let (signature, seal) = (members.pop().unwrap(), members.pop().unwrap());
    assert_eq!([&*seal.0, &*signature.0], ["sha256", "signature"]);
    (members, signature)
}

#[test]
fn a_backup_that_was_changed_is_refused_whatever_is_done_to_its_signature() {
    let (state, new) = (state_with(&[]), State::empty());
    let ((mut members, signature), finger) = (opened(&backup(&state)), signer(&state));
    members.push(file("state/keys/65/accepted/web1", pem(1)));
    let on_new_host = |bytes: &[u8], reason| {
        let file = new.write("bad.tar.gz", bytes);
        run("restore", &new, &[&file, &"-y", &"--signed-by", &finger]).fails_with(reason);
        assert!(!new.dir().exists());
    };
    // Whoever has read the backup has the master key, and can sign with a key of their own.
    let theirs = state_with(&[("accepted", "web1", 1)]);
    let (resigned, resealed) = (backup(&theirs), sealed(members.clone()));
    let cases = [
        (packed(&[&resealed[..], &[signature]].concat()), "its signature is wrong"),
        (packed(&[&resealed[..], &[opened(&resigned).1]].concat()), "its signature is wrong"),
        (packed(&[&resealed[..], &[file("signature", "")]].concat()), "its signature is wrong"),
        (packed(&resealed), "its signature is missing"),
        (fs::read(&resigned).unwrap(), "it is not signed by"),
    ];
    for (bytes, reason) in cases {
        assert_refused(&state, &bytes, reason);
        on_new_host(&bytes, reason);
    }
    assert_refused(&new, &fs::read(backup(&state)).unwrap(), "give --signed-by");

    let mut manifest: serde_json::Value = serde_json::from_slice(&members[0].2).unwrap();
    manifest["format"] = 1.into();
    members[0].2 = manifest.to_string().into();
    assert_refused(&state, &packed(&sealed(members.clone())), "its manifest is damaged");
    manifest.as_object_mut().unwrap().remove("signed_by");
    members[0].2 = manifest.to_string().into();
    let unsigned = packed(&sealed(members));
    assert_refused(&state, &unsigned, "someone may have taken the signature off");
    on_new_host(&unsigned, "it is unsigned");

    let file = state.write("unsigned.tar.gz", unsigned);
    run("restore", &state, &[&file, &"--dry-run"]).ok().says("is unsigned");
    Ran::answered(start(saltgate("restore", &state).arg(&file)), "y\n").ok().says("is unsigned");
    run("restore", &state, &[&file, &"-y", &"--unsigned"]).ok().says("is unsigned");
}
