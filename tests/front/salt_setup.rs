//! `saltgate salt-setup`. The interop tests show that a real master obeys what it writes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use saltgate_stock_master::settings::MasterSettings;

use crate::support::operator::{Ran, STRANGER, copy_of_saltgate, give_away, needs_root};

const DROP_IN: &str = "etc/master.d/_saltgate.conf";
/// Its name in earlier releases, and where a later drop-in would override it.
const LATE_DROP_IN: &str = "etc/master.d/zz-saltgate.conf";
const PORT_NOTE: &str = "etc/saltgate/master-has-4506";
const ENGINE: &str = "etc/saltgate/engines/saltgate.py";
const STATE: &str = "root/var/lib/saltgate";
const INSTALL: &str = "--master-port 4507 -y";

/// Each path's mode, owner, inode and content.
type Tree = BTreeMap<PathBuf, (u32, u32, u64, Option<String>)>;

/// A master that has never started.
struct Host(tempfile::TempDir);

impl Host {
    fn new(settings: &str) -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        host.configure(settings);
        host
    }

    fn configure(&self, settings: &str) {
        let interface = if settings.contains("interface") { "" } else { "interface: 127.0.0.1\n" };
        let root = self.path("root");
        self.write("etc/master", &format!("root_dir: {}\n{interface}{settings}", root.display()));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().mode() & 0o7777
    }

    fn port(&self) -> u16 {
        MasterSettings::load(&self.path("etc")).unwrap().ret_port
    }

    /// All that it prints, as an error if it fails. The umask is the strictest in use.
    /// With no `nft` on its path, it cannot change this host's firewall.
    fn answer(&self, flags: &str, answer: &str) -> Result<String, String> {
        let mut command = Command::new("/bin/sh");
        command.env("PATH", self.path("no-programs"));
        command.args(["-c", r#"umask 077; exec "$0" "$@" 2>&1"#, env!("CARGO_BIN_EXE_saltgate")]);
        command.args(["salt-setup", "--salt-config", "etc"]).args(flags.split_whitespace());
        command.current_dir(&self.0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(answer.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    #[track_caller]
    fn run(&self, flags: &str) -> String {
        self.answer(flags, "").unwrap()
    }

    /// Whether another command succeeds on this master, and what it prints.
    fn command(&self, words: &str) -> (bool, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_saltgate"));
        command.env("PATH", self.path("no-programs")).current_dir(&self.0);
        let output =
            command.args(words.split(' ')).args(["--salt-config", "etc"]).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    #[track_caller]
    fn redirect(&self) -> String {
        let (succeeded, said) = self.command("redirect --config own.toml --dry-run");
        assert!(succeeded, "{said}");
        said
    }

    fn tree(&self) -> Tree {
        fn walk(folder: &Path, tree: &mut Tree) {
            for entry in folder.read_dir().unwrap() {
                let path = entry.unwrap().path();
                let it = path.symlink_metadata().unwrap();
                if it.is_dir() {
                    walk(&path, tree);
                }
                let content = fs::read_to_string(&path).ok();
                tree.insert(path, (it.mode(), it.uid(), it.ino(), content));
            }
        }
        let mut tree = Tree::new();
        walk(self.0.path(), &mut tree);
        tree
    }
}

#[test]
fn it_moves_the_port_and_says_what_comes_next() {
    let host = Host::new("interface: '::'\nmax_minions: 5");
    host.write("etc/master.d/ports.conf", "ret_port: 5506");
    let said = host.run(INSTALL);
    assert_eq!(host.port(), 4507);
    assert_eq!(host.read(ENGINE), include_str!("../../config/engine/saltgate.py"));
    let modes = [LATE_DROP_IN, ENGINE, "etc/saltgate/engines", STATE].map(|name| host.mode(name));
    assert_eq!(modes, [0o644, 0o644, 0o755, 0o700]);
    let etc = host.path("etc").canonicalize().unwrap();
    let serve = format!("saltgate serve --salt-config {} --listen '[::]:5506'", etc.display());
    for part in [
        &serve,
        "restart salt-master",
        "would remove",
        "Restart salt-api",
        "port 4507 is NOT closed",
        "install nftables",
        "master: max_minions",
    ] {
        assert!(said.contains(part), "no {part:?} in {said}");
    }
}

#[test]
fn on_loopback_both_request_ports_are_named_and_no_firewall_is_needed() {
    let host = Host::new("");
    let said = host.run(INSTALL);
    assert!(said.contains("4506  saltgate's") && said.contains("4507  The master's"), "{said}");
    assert!(!said.contains("nft") && !host.run("--undo -y").contains("nft"), "{said}");
}

#[test]
fn without_a_port_it_leads_to_shadow_mode_and_the_redirect() {
    let said = Host::new("interface: 0.0.0.0").run("-y");
    for part in ["--listen 0.0.0.0:4507 --mode shadow", "redirect --port 4506 --to 0.0.0.0:4507"] {
        assert!(said.replace('\'', "").contains(part), "no {part:?} in {said}");
    }
    assert!(!said.contains("4516") && !said.contains("nft"), "{said}");
    assert!(said.find("--mode shadow").unwrap() < said.find("--mode answer").unwrap());
}

#[test]
fn the_socket_unit_is_kept_off_port_4506_while_the_master_has_it() {
    let condition = "ConditionPathExists=!/etc/salt/saltgate/master-has-4506";
    assert!(include_str!("../../config/saltgate.socket").lines().any(|line| line == condition));
    let host = Host::new("");
    for (flags, is_kept_off) in [
        ("", true),
        ("--master-port 4507", false),
        ("", false),
        ("--master-port 4506", true),
        ("--undo", false),
    ] {
        host.run(&format!("{flags} -y"));
        assert_eq!(host.path(PORT_NOTE).exists(), is_kept_off, "{flags}");
    }
}

#[test]
fn a_lapse_closes_the_port_only_if_saltgate_could_stop_what_the_master_would_accept() {
    const REJECT: &str = "[[rule]]\naction = 'reject'\nid = 'test-*'\n";
    const ACCEPT: &str = "[[rule]]\naction = 'accept'\n";
    let shadowed = format!("{ACCEPT}{REJECT}");
    let unshadowed = format!("{ACCEPT}id = 'web*'\n{REJECT}");
    for (masters, ours, closes) in [
        ("auto_accept: True", REJECT, true),
        ("open_mode: True", "[[rule]]\naction = 'hold'", true),
        ("autosign_file: /autosign", "[hook]\nprogram = '/bin/true'", true),
        ("autosign_grains_dir: /grains", "max_accepted_keys = 5", true),
        ("pki_dir: /stubs", REJECT, true),
        ("auto_accept: True", &unshadowed, true),
        ("auto_accept: True", &shadowed, false),
        ("auto_accept: True", "", false),
        ("autoreject_file: /autoreject", REJECT, false),
        ("auto_accept: False", &format!("auto_accept = true\n{REJECT}"), false),
    ] {
        let host = Host::new(&format!("interface: 0.0.0.0\n{masters}"));
        host.write("root/stubs/minions_autosign/web1", "");
        host.write("own.toml", ours);
        let said = host.run("--config own.toml -y");
        assert_eq!(said.contains("holds port 4506 closed"), closes, "{masters}, {ours}: {said}");
        assert_eq!(said.contains("move those accepts into saltgate"), closes);
        assert_eq!(host.redirect().contains("reject with tcp reset"), closes, "{masters}, {ours}");
        host.write("own.toml", &format!("mode = 'shadow'\n{ours}"));
        assert!(!host.redirect().contains("reject"), "the master decides in shadow mode");
    }
}

#[test]
fn the_redirect_takes_its_defaults_from_the_master_and_is_no_wider() {
    for (settings, ours, part, absent) in [
        ("interface: 0.0.0.0", "", "dport 4506 fib daddr type local", "ip6"),
        ("interface: '::'", "", "{ ::/0 timeout 5s }", "dnat ip"),
        ("interface: 192.0.2.1", "", "dport 4506 ip daddr 192.0.2.1", "fib"),
        ("interface: 0.0.0.0\npublish_port: 4507", "", "redirect to :4508", "4507"),
        ("interface: 0.0.0.0\nret_port: 5506", "", "redirect to :4506", "4507"),
        ("interface: 0.0.0.0", "listen = '[::]:4600'", "redirect to :4600", "4507"),
        ("interface: 0.0.0.0", "[unreadable", "reject with tcp reset", "ip6"),
        ("interface: 127.0.0.1", "", "Nothing to redirect", "table"),
    ] {
        let host = Host::new(settings);
        host.write("own.toml", ours);
        let said = host.redirect();
        assert!(said.contains(part) && !said.contains(absent), "{settings}, {ours}: {said}");
    }
    let host = Host::new("interface: 0.0.0.0");
    host.write("own.toml", "");
    host.run(INSTALL);
    assert!(host.redirect().contains("Nothing to redirect"));
}

#[test]
fn the_drop_in_of_an_earlier_release_gets_its_new_name_and_keeps_the_port_moved() {
    let host = Host::new("engines: [mine]");
    host.run(INSTALL);
    let text = host.read(DROP_IN);
    // The second round is a run that was killed between the two names.
    for record in [include_str!("../fixtures/setup-1.json"), &host.read("etc/saltgate/setup.json")]
    {
        fs::rename(host.path(DROP_IN), host.path(LATE_DROP_IN)).unwrap();
        host.write("etc/saltgate/setup.json", record);
        host.run("-y");
        assert_eq!((host.port(), host.read(DROP_IN)), (4507, text.clone()));
        assert!(!host.path(LATE_DROP_IN).exists());
    }
}

#[test]
fn doctor_sends_a_master_that_is_not_set_up_to_salt_setup() {
    let (_, said) = Host::new("").command("doctor");
    assert!(said.contains("is not set up for saltgate"), "{said}");
    assert!(!said.contains("fix that") && !said.contains("serve` once"), "{said}");
}

#[test]
fn the_choice_of_an_own_firewall_lasts_while_the_port_does() {
    let host = Host::new("interface: 0.0.0.0");
    assert!(host.answer("--firewall own -y", "").unwrap_err().contains("give --master-port too"));
    let tries_to_close = |flags: &str| host.run(flags).contains("is NOT closed");
    assert!(!tries_to_close(&format!("{INSTALL} --firewall own")));
    assert!(!tries_to_close("-y"));
    assert!(tries_to_close("--master-port 4508 -y"));
    assert!(!tries_to_close("--firewall own -y"));
    assert!(tries_to_close("--firewall saltgate -y"));
}

#[test]
fn a_record_of_version_2_keeps_its_choice_of_firewall_and_one_of_version_1_has_none() {
    let host = Host::new("interface: 0.0.0.0");
    host.run(INSTALL);
    host.write("etc/saltgate/setup.json", include_str!("../fixtures/setup-2.json"));
    assert!(host.run("-y").contains("Your own firewall must close it"));
    host.write("etc/saltgate/setup.json", include_str!("../fixtures/setup-1.json"));
    assert!(host.run("-y").contains("close  port 4507"));
}

#[test]
fn the_port_of_another_program_is_never_taken_to_be_closed() {
    let other = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (host, port) = (Host::new("interface: 0.0.0.0"), other.local_addr().unwrap().port());
    let said = host.answer(&format!("--master-port {port} -y"), "").unwrap_err();
    assert!(said.contains(&format!("another program listens on port {port}")), "{said}");
}

#[test]
fn what_a_killed_run_left_is_swept_by_the_next() {
    const STAGED: &str = ".saltgate-0123456789abcdef";
    let host = Host::new("");
    host.write("etc/master.d/.saltgate-notes", "the user's");
    let before = host.tree();
    // Killed before it had recorded anything.
    host.write(&format!("etc/saltgate/{STAGED}"), "");
    host.run("--undo -y");
    assert_eq!(host.tree(), before);

    host.run(INSTALL);
    for (flags, clean) in [(INSTALL, host.tree()), ("--undo -y", before)] {
        for folder in ["etc/master.d", "etc/saltgate", "etc/saltgate/engines", STATE] {
            host.write(&format!("{folder}/{STAGED}"), "token: hunter2");
        }
        for folder in ["etc", "root/var"] {
            fs::create_dir(host.path(folder).join(STAGED)).unwrap();
        }
        host.run(flags);
        assert_eq!(host.tree(), clean);
    }
}

#[test]
fn a_second_run_changes_only_what_is_asked() {
    let host = Host::new("");
    for flags in ["-y", "--master-port 4506 -y"] {
        assert!(host.run(flags).contains("keeps port 4506"));
        assert!(!host.read(DROP_IN).contains("ret_port") && host.path(ENGINE).exists());
    }
    host.run(INSTALL);
    let installed = host.tree();
    for flags in [INSTALL, ""] {
        assert!(host.run(flags).contains("Nothing to change"));
        assert_eq!(host.tree(), installed);
    }
    for port in [4508, 4506] {
        host.run(&format!("--master-port {port} -y"));
        assert_eq!(host.port(), port);
    }
}

#[test]
fn a_port_that_was_moved_by_hand_is_refused_since_it_would_stay_open() {
    let host = Host::new("interface: 0.0.0.0\nret_port: 4507");
    let before = host.tree();
    let said = host.answer(INSTALL, "").unwrap_err();
    assert!(said.contains("set ret_port to the port that minions use"), "{said}");
    assert_eq!(host.tree(), before);
    // It may still take back an earlier move.
    for port in [4508, 4507] {
        host.run(&format!("--master-port {port} -y"));
        assert_eq!(host.port(), port);
    }
}

#[test]
fn nothing_is_written_without_consent() {
    let host = Host::new("");
    for (flags, shown) in [("--master-port 4507", "ret_port: 4507"), ("--undo", "remove")] {
        let before = host.tree();
        assert!(host.run(&format!("{flags} --dry-run -y")).contains(shown));
        for answer in ["", "\n", "n\n", "yesterday\n"] {
            assert!(host.answer(flags, answer).unwrap_err().contains("nothing changed"));
        }
        assert_eq!(host.tree(), before);
        host.answer(flags, "Y\r\n").unwrap();
        assert_ne!(host.tree(), before);
    }
}

#[test]
fn undo_leaves_the_tree_as_it_was() {
    for folders in [&[][..], &["etc/master.d", "etc/saltgate", STATE]] {
        let host = Host::new("engines: [mine]");
        folders.iter().for_each(|name| fs::create_dir_all(host.path(name)).unwrap());
        let before = host.tree();
        host.run(INSTALL);
        host.run("--master-port 4508 -y");
        host.write("etc/saltgate/engines/__pycache__/saltgate.cpython-311.pyc", "");
        host.run("--undo -y");
        assert_eq!(host.tree(), before);
        assert!(host.run("--undo -y").contains("Nothing to undo"));
    }
}

#[test]
fn a_record_of_version_1_can_be_undone() {
    let host = Host::new("");
    let before = host.tree();
    host.run(INSTALL);
    fs::rename(host.path(DROP_IN), host.path(LATE_DROP_IN)).unwrap();
    host.write("etc/saltgate/setup.json", include_str!("../fixtures/setup-1.json"));
    host.run("--undo -y");
    fs::remove_dir_all(host.path("root")).unwrap();
    assert_eq!(host.tree(), before);
}

#[test]
fn undo_keeps_the_users_files_and_needs_no_valid_settings() {
    let host = Host::new("");
    host.run(INSTALL);
    let theirs = ["etc/master.d/a.conf", "etc/saltgate/engines/mine.py", "root/var/lib/saltgate/x"];
    theirs.iter().for_each(|name| host.write(name, "[broken"));
    let said = host.run("--undo -y");
    assert_eq!(said.matches("Kept ").count(), 3);
    assert!(!said.contains("empty folder"), "only what will go is listed: {said}");
    assert!(said.find("disable --now saltgate").unwrap() < said.find("restart salt-m").unwrap());
    assert_eq!(theirs.map(|name| host.read(name)), ["[broken"; 3]);
    assert!(!host.path(DROP_IN).exists() && !host.path(ENGINE).exists());
}

#[test]
fn a_refusal_names_the_remedy_and_changes_nothing() {
    for (settings, file, text, remedy) in [
        ("", "etc/master.d/zzz.conf", "ret_port: 1", "zzz.conf, line 1 sets ret_port"),
        ("include: late", "etc/late", "engines: [mine]", "move the setting to the main file"),
        ("default_include: ''", "etc/x", "", "add master.d/*.conf"),
        ("engines_dirs: /srv", "etc/x", "", "neither a list nor a map"),
        ("publish_port: 4507", "etc/x", "", "choose another"),
        (
            "transport_opts: {tcp: {ret_port: 4606}}",
            "etc/x",
            "",
            "transport_opts opens request port 4606",
        ),
        ("user: no-such-user", "etc/x", "", "does not exist"),
        ("", DROP_IN, "timeout: 5", "is not saltgate's"),
        ("", ENGINE, "# mine", "is not saltgate's"),
        ("", STATE, "", "is not a folder"),
    ] {
        let host = Host::new(settings);
        host.write(file, text);
        let before = host.tree();
        let said = host.answer(INSTALL, "").unwrap_err();
        assert!(said.contains(remedy), "no {remedy:?} in {said}");
        assert_eq!(host.tree(), before);
    }
}

#[test]
fn the_drop_in_follows_the_masters_includes() {
    let host = Host::new("");
    host.run(INSTALL);
    host.configure("default_include: conf/*.yml");
    host.run(INSTALL);
    assert_eq!(host.port(), 4507);
    assert!(host.path("etc/conf/_saltgate.yml").exists() && !host.path(DROP_IN).exists());
}

#[test]
fn copied_engine_options_stay_private_and_are_refreshed() {
    let host = Host::new("engines: [{chat: {token: hunter2}}]");
    fs::set_permissions(host.path("etc/master"), Permissions::from_mode(0o600)).unwrap();
    assert!(!host.run(INSTALL).contains("hunter2"));
    assert!(host.read(DROP_IN).contains("hunter2"));
    assert_eq!(host.mode(DROP_IN), 0o600);

    host.configure("");
    host.write("etc/master.d/chat.conf", "engines: [{chat: {token: hunter2}}]");
    host.run(INSTALL);
    assert!(!host.read(DROP_IN).contains("hunter2"), "drop-ins merge, so nothing is copied");
}

#[test]
fn a_third_user_can_neither_set_up_nor_serve() {
    let host = Host::new("user: daemon");
    give_away(host.0.path());
    let program = copy_of_saltgate(host.0.path());
    for words in ["salt-setup -y", "serve --listen 127.0.0.1:0"] {
        let mut command = Command::new(&program);
        command.args(words.split(' ')).args(["--salt-config", "etc"]).current_dir(&host.0);
        command.env("PATH", host.path("no-programs")).uid(STRANGER).gid(STRANGER);
        Ran::of(&mut command).fails_with("as daemon or as root");
    }
}

#[test]
fn only_root_sets_up_for_another_user() {
    needs_root();
    let host = Host::new("user: daemon\nengines: [mine]");
    fs::set_permissions(host.path("etc/master"), Permissions::from_mode(0o600)).unwrap();
    fs::set_permissions(host.path("etc"), Permissions::from_mode(0o700)).unwrap();
    assert!(host.run(INSTALL).contains("daemon must be able to enter"));
    let daemon = uzers::get_user_by_name("daemon").unwrap();
    let owners = ["root", STATE, ENGINE, DROP_IN].map(|it| host.path(it).metadata().unwrap().uid());
    assert_eq!(owners, [daemon.uid(), daemon.uid(), 0, 0]);
    let group = host.path(DROP_IN).metadata().unwrap().gid();
    assert_eq!((host.mode(DROP_IN), group), (0o640, daemon.primary_group_id()));

    host.configure("");
    assert!(host.answer(INSTALL, "").unwrap_err().contains("chown -R root"));
}

#[test]
fn serve_becomes_the_masters_user_for_good() {
    let master = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = master.local_addr().unwrap().port();
    let host = Host::new(&format!("user: daemon\ninterface: 127.0.0.1\nret_port: {port}"));
    fs::set_permissions(&host.0, Permissions::from_mode(0o755)).unwrap();
    let mut serve = Command::new(env!("CARGO_BIN_EXE_saltgate"));
    serve.args(["serve", "--listen", "127.0.0.1:0", "--salt-config"]).arg(host.path("etc"));
    needs_root();
    host.run("-y");
    let mut child = serve.stderr(Stdio::piped()).spawn().unwrap();
    // It logs nothing before it has changed user.
    let logged = child.stderr.as_mut().unwrap().read(&mut [0]);
    let status = fs::read_to_string(format!("/proc/{}/status", child.id()));
    child.kill().and_then(|()| child.wait()).and(logged).unwrap();
    let daemon = uzers::get_user_by_name("daemon").unwrap();
    let (uid, gid, status) = (daemon.uid(), daemon.primary_group_id(), status.unwrap());
    let four = |id| format!("\t{id}").repeat(4);
    for line in [format!("Uid:{}", four(uid)), format!("Gid:{}", four(gid))] {
        assert!(status.lines().any(|found| found == line), "no {line:?} in {status}");
    }
    assert!(status.contains(&format!("Groups:\t{gid} ")), "{status}");
}
