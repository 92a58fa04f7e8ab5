//! `saltgate key`: its flags, and salt-key's text and JSON.

use std::fs;
use std::io::Read;

use serde_json::{Value, json};

use crate::support::operator::{
    Ran, count_opens, fingerprint, key, pem, put_unusable_files, start, state_with,
};
use crate::support::{Key, State, saltgate};

const LISTING: &str = "Accepted Keys:\nWeb2\ndb\nweb1\nDenied Keys:\nweb1\n\
    Unaccepted Keys:\nZed\nnew1\nRejected Keys:\nbad\n";

fn fleet() -> State {
    state_with(&[
        ("accepted", "web1", 0),
        ("accepted", "Web2", 1),
        ("accepted", "db", 0),
        ("denied", "web1", 1),
        ("pending", "new1", 0),
        ("pending", "Zed", 1),
        ("rejected", "bad", 0),
    ])
}

fn json_of(state: &State, flags: &str) -> Value {
    serde_json::from_str(&key(state, flags).ok().out).unwrap()
}

#[test]
fn lists_are_salt_keys_text_and_json() {
    let state = fleet();
    for flags in ["", "-L", "--list-all", "-l all", "--list=all --no-color"] {
        assert_eq!(key(&state, flags).ok().out, LISTING, "{flags}");
    }
    for name in ["pre", "un", "unaccepted"] {
        assert_eq!(key(&state, &format!("-l {name}")).out, "Unaccepted Keys:\nZed\nnew1\n");
    }
    let all = json!({
        "minions": ["db", "web1", "Web2"],
        "minions_pre": ["new1", "Zed"],
        "minions_rejected": ["bad"],
        "minions_denied": ["web1"],
    });
    assert_eq!(json_of(&state, "-L --out=json"), all);
    let rejected = "{\n    \"minions_rejected\": [\n        \"bad\"\n    ]\n}\n";
    assert_eq!(key(&state, "-l rej --output json").out, rejected);
    let one_line = key(&state, "-l den --out=json --out-indent -1").out;
    assert_eq!(one_line, "{\"minions_denied\": [\"web1\"]}\n");
}

#[test]
fn keys_and_fingerprints_leave_out_empty_groups() {
    let state = fleet();
    let printed = format!("Accepted Keys:\nweb1:  {}\nDenied Keys:\nweb1:  {}", pem(0), pem(1));
    assert_eq!(key(&state, "-p web1").ok().out, printed);
    assert_eq!(json_of(&state, "-P --out=json")["minions_rejected"], json!({"bad": pem(0)}));
    let finger = fingerprint(pem(0));
    let text = format!("Accepted Keys:\ndb:  {finger}\nRejected Keys:\nbad:  {finger}\n");
    assert_eq!(key(&state, "-f d?,bad").ok().out, text);
    assert_eq!(key(&state, "-f nobody").ok().out, "");
    assert_eq!(json_of(&state, "-p nobody --out=json"), json!({}));
}

#[test]
fn the_masters_fingerprint_has_the_form_that_master_finger_needs() {
    let (state, public) = (fleet(), &Key::master().public_pem);
    state.write("state/master.pub", public.replace('\n', "\r\n"));
    assert_eq!(json_of(&state, "-F --out=json")["local"]["master.pub"], fingerprint(public));
    let text = format!("Local Keys:\nmaster.pub:  {}\n", fingerprint(public));
    assert_eq!(key(&state, "-f master.pub").out, text);
    assert!(!key(&state, "-P").ok().out.contains("PRIVATE"));
}

#[test]
fn changes_print_salt_keys_text() {
    let state = fleet();
    assert_eq!(
        key(&state, "-A -y").ok().out,
        "The following keys are going to be accepted:\nUnaccepted Keys:\nZed\nnew1\n\
         Key for minion new1 accepted.\nKey for minion Zed accepted.\n"
    );
    assert_eq!(
        key(&state, "--delete=web* --yes").ok().out,
        "The following keys are going to be deleted:\nAccepted Keys:\nweb1\nDenied Keys:\nweb1\n\
         Key for minion web1 deleted.\nKey for minion web1 deleted.\n"
    );
    let before = state.keys();
    for (flags, states) in [
        ("-a db", "unaccepted"),
        ("-r db", "unaccepted"),
        ("-a db --include-all", "unaccepted or rejected"),
        ("-a db --include-rejected --include-denied", "unaccepted, rejected or denied"),
    ] {
        let text = format!("The key glob 'db' does not match any {states} keys.\n");
        assert_eq!(key(&state, &format!("{flags} -y")).ok().out, text);
    }
    assert_eq!(state.keys(), before);
    assert_eq!(key(&state, "-q -y -r db,Zed --include-accepted").ok().out, "");
    key(&state, "-y -a bad --include-rejected").ok();
    let after = ["accepted/Web2", "accepted/bad", "accepted/new1", "rejected/Zed", "rejected/db"];
    assert_eq!(state.keys(), after);
    state.put_key("pending", "z", pem(0));
    key(&state, "-a z,db --include-all -y").says("z accepted.\nKey for minion db accepted.\n");
    key(&state, "-D -y").ok();
    assert_eq!(state.keys(), [""; 0]);
}

#[test]
fn prompts_have_salt_keys_defaults_and_no_answer_is_no() {
    for (flag, answer, prompt, after) in [
        ("-A", "\n", "[n/Y]", &["accepted/new1"][..]),
        ("-A", "n\n", "[n/Y]", &["pending/new1"]),
        ("-A", "", "[n/Y]", &["pending/new1"]),
        ("-R", "\r\n", "[n/Y]", &["rejected/new1"]),
        ("-D", "\n", "[N/y]", &["pending/new1"]),
        ("-D", "Yes\n", "[N/y]", &[]),
    ] {
        let state = state_with(&[("pending", "new1", 0)]);
        let child = start(saltgate("key", &state).arg(flag));
        Ran::answered(child, answer).ok().says(&format!("new1\nProceed? {prompt} "));
        assert_eq!(state.keys(), after, "{flag} {answer:?}");
    }
}

#[test]
fn usage_errors_change_nothing() {
    let state = fleet();
    for (flags, hint) in [
        ("-D web1 -y", "did you mean `-d web1`"),
        ("-y -A new1", "did you mean `-a new1`"),
        ("-d web1 db -y", "join ids with commas"),
        ("-d web1 -A -y", "cannot be used with"),
        ("-d web1 -y --with-finger 12:34", "32 pairs"),
        ("-d web1 -y --rotate-aes-key=maybe", "--rotate-aes-key"),
        ("-l nonsense", "acc, pre"),
        ("-d web1 -y --out=pony", "'pony' for '--out"),
        ("-d web1 -y --eauth=pam", "--eauth, --external-auth) is not supported"),
        ("-d web1 -y --saltfile=Saltfile", "--saltfile is not supported"),
    ] {
        assert_eq!(key(&state, flags).says(hint).code, 2, "{flags}");
    }
    assert_eq!(key(&state, "-L").out, LISTING);
    key(&State::empty(), "-L").fails_with("--state-dir");
}

#[test]
fn a_literal_id_removes_just_that_key() {
    let ids = ["a", "b", "a,b", "a*", "k=v"];
    for id in &ids[2..] {
        let state = state_with(&ids.map(|id| ("accepted", id, 0)));
        let mut expected = state.keys();
        expected.retain(|key| *key != format!("accepted/{id}"));
        key(&state, &format!("--literal -y -d {id}")).ok();
        assert_eq!(state.keys(), expected);
    }
}

#[test]
fn odd_ids_are_escaped_and_can_be_deleted() {
    let ids = ["a\nb", "\x1b[2J\u{9b}", ".hidden"];
    let state = state_with(&ids.map(|id| ("pending", id, 0)));
    let listing = "Unaccepted Keys:\n\\u{1b}[2J\\u{9b}\na\\nb\n";
    assert_eq!(key(&state, "-l pre").out, listing);
    assert_eq!(json_of(&state, "--out=json")["minions_pre"], json!([ids[1], ids[0]]));
    for flags in ["-F", "-P", "-L --out=json", "-A -y", "-d \x1bx"] {
        let ran = key(&state, flags).ok();
        assert!(!ran.out.contains(['\x1b', '\u{9b}']) && !ran.out.contains("a\nb"), "{ran:?}");
    }
    for spelling in ["a\nb", r"\u{1b}[2J\u{9b}"] {
        key(&state, &format!("--literal -y -d {spelling}")).ok().says("deleted.");
    }
    key(&state, "--literal -y -d .hidden").ok().says("does not match");
    assert_eq!(state.keys(), ["pending/.hidden"], "a dot file is no key");
}

#[test]
fn no_id_reaches_outside_the_store() {
    let state = fleet();
    let up = format!("{}master.pem", "../".repeat(3));
    for id in [&*up, "..", "/", state.path("state/master.pem").to_str().unwrap()] {
        key(&state, &format!("--literal -y -d {id}")).ok().says("does not match");
        assert_eq!(key(&state, &format!("-p {id}")).ok().out, "");
    }
    assert!(state.path("state/master.pem").exists());
}

#[test]
fn what_is_no_key_is_never_accepted_stops_nothing_and_can_be_deleted() {
    let state = state_with(&[("pending", "good", 0)]);
    let ids = put_unusable_files(|id| state.key_path("pending", id));
    let ids = Vec::from_iter(ids.into_iter().filter(|&id| id != "folder"));
    key(&state, "-F").ok().says(&fingerprint(pem(0))).says("fifo: not a regular file");
    assert!(!key(&state, "-P").ok().out.contains('\x1b'));
    let ran = key(&state, "-A -y").ok().says("exponent is 1");
    for id in &ids {
        assert!(ran.err.contains(&format!("Unable to accept invalid key for {id}.\n")), "{id}");
    }
    assert_eq!(key(&state, "-l acc").out, "Accepted Keys:\ngood\n");
    key(&state, "-R -y").ok();
    assert_eq!(json_of(&state, "--out=json")["minions_rejected"], json!(ids));
    key(&state, "-D -y").ok();
    assert_eq!(state.keys(), ["pending/folder"], "a folder is never removed");
}

#[test]
fn a_closed_output_does_not_stop_a_confirmed_change() {
    let state = fleet();
    let run = |flags: &[&str]| {
        let closed = || std::io::pipe().unwrap().1;
        saltgate("key", &state).args(flags).stdout(closed()).stderr(closed()).status().unwrap()
    };
    assert!(run(&["-P"]).success());
    assert!(run(&["-D", "-y"]).success());
    assert_eq!(state.keys(), [""; 0]);
}

#[test]
fn listing_100_000_keys_opens_none() {
    let state = state_with(&[]);
    let folders = (0..256).map(|shard| state.path(format!("state/keys/{shard:02x}/accepted")));
    folders.clone().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let files = [0, 1, 2, 3].map(|index| state.write(format!("key{index}"), pem(0)));
    for number in 0..100_000 {
        fs::hard_link(&files[number % 4], state.key_path("accepted", &format!("m{number}")))
            .unwrap();
    }
    let folders_and_files_opened = count_opens(folders);
    assert_eq!(key(&state, "-l acc").ok().out.lines().count(), 100_001);
    assert_eq!(folders_and_files_opened(), [256, 0]);
    key(&state, "-f m1,m2").ok();
    assert_eq!(folders_and_files_opened(), [0, 2], "named ids need no scan");
}

#[test]
fn a_key_that_is_listed_and_then_gone_is_left_out() {
    let state = state_with(&[("accepted", "yes", 0), ("accepted", "zapped", 1)]);
    // Their warnings come first and overfill the pipe, which holds the command after its listing.
    for number in 0..1000 {
        let path = state.key_path("accepted", &format!("{number:0250}"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("nowhere", path).unwrap();
    }
    let mut command = start(saltgate("key", &state).arg("-F"));
    command.stderr.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    fs::remove_file(state.key_path("accepted", "zapped")).unwrap();
    let ran = Ran::answered(command, "");
    assert_eq!((ran.code, ran.out.contains(&fingerprint(pem(0)))), (0, true));
    assert!(!ran.out.contains("zapped") && !ran.err.contains("zapped"));
}

crate::support::also_on_postgres![
    lists_are_salt_keys_text_and_json,
    keys_and_fingerprints_leave_out_empty_groups,
    changes_print_salt_keys_text,
    a_literal_id_removes_just_that_key,
    odd_ids_are_escaped_and_can_be_deleted,
];
