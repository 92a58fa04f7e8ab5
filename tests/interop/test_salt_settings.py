"""saltgate reads a master's files as Salt does, and Salt obeys what salt-setup writes."""

import json
import os

from support.gate import BINARY
from support.process import REPOSITORY, run
from support.releases import each_release, program

# For each folder: the engine's first line, and what else Salt makes of the files.
ASK_SALT = """
import json, runpy, sys
import salt.config
# Without an id, Salt would look the host's name up.
salt.config.get_id = lambda *_, **__: ("unnamed", False)
engine = runpy.run_path(sys.argv[1])
for etc in sys.argv[2:]:
    opts = salt.config.master_config(etc + "/master")
    more = {name: opts.get(name) for name in ("worker_threads", "engines", "engines_dirs")}
    print(json.dumps(json.loads(engine["hello"](opts)) | more, default=repr))
"""

# A case is its main file, or several files by name.
READ = {
    "defaults": "",
    "root": "root_dir: /r/./s/\nautosign_file: a\nautoreject_file: /r/s/b\npki_dir: /r/sx",
    "path equal to root": "root_dir: /r\npki_dir: /r\nautosign_grains_dir: /r/../g//h/",
    "relative paths": "pki_dir: p/../q\ncachedir: ~/cache/of/the/master\nautosign_file: ''",
    "sock_dir at the limit": "cachedir: /c\nsock_dir: /ééééééééééé",
    "sock_dir over the limit": "root_dir: /r\ncachedir: /c\nsock_dir: /123456789012",
    "leading zeros": "ret_port: 04506\npublish_session: 010\nautosign_timeout: +010\nid: 007",
    "other bases": "ret_port: 0x11_9a\npublish_session: 1:30:00\npublish_port: 0b11\nid: 0_010",
    "not numbers": "id: 089\nmaster_sign_key_name: 1e3\nuser: 0o7\ninterface: 1:60",
    "quoted port": "ret_port: '5506'\nautosign_timeout: -1",
    "booleans": "auth_events: Off\nrotate_aes_key: NO\nmaster_sign_pubkey: yes\nopen_mode: on",
    "not booleans": "open_mode: 'True'\nauto_accept: 1\nuser: y\nmaster_sign_key_name: tRue",
    "tags": "id: !!str 010\nret_port: !!int '77'\nauto_accept: !!bool 'yes'\nuser: 2020-01-01",
    "block text": "user: >-\n  a\n  b\nkey_pass: |\n  c\nsigning_key_pass: ''",
    "null id": "id:\nkey_pass: ~",
    "domain": "id: a\nappend_domain: example.test",
    "peers need workers": "worker_threads: 1\npeer: {'.*': [test.ping]}",
    "merge key": "x: &x {ret_port: 1, user: a}\ny: &y {publish_port: 2}\nuser: b\n<<: [*x, *y]",
    "unrelated": "1: 2.5\n~: [{a: !!binary aGk=}, .inf]\nx: {\n'a': [1,\n2],\n}\nret_port: 9",
    "markers": "%YAML 1.1\n---\nret_port: 9 # nine\n...\n",
    "tls": "transport: tcp\nssl: {certfile: /c, ca_certs: /a, cert_reqs: CERT_OPTIONAL}",
    "order": {
        "master": "ret_port: 1\npublish_port: 1\nuser: a\ninclude: [two, one, missing]",
        "master.d/B.conf": "ret_port: 2\npublish_port: 2",
        "master.d/a.conf": "ret_port: 3\nuser: b",
        "master.d/empty.conf": "# nothing",
        "master.d/.hidden.conf": "open_mode: True",
        "master.d/x.conf.bak": "open_mode: True",
        "one": "user: one",
        "two": "user: two",
    },
    "sorted as text": {
        "master": "default_include: 'd*/[a-c]?'",
        "d/a1": "ret_port: 1",
        "d-e/b1": "ret_port: 2\nuser: a",
        "d/z1": "user: z",
        "master.d/a.conf": "open_mode: True",
    },
    "nested": {
        "master.d/a.conf": "include: sub/one\nret_port: 1\nuser: a\ndefault_include: ../no",
        "master.d/sub/one": "include: ../../two\nret_port: 2\npublish_port: 2",
        "two": "publish_port: 3",
        "no": "open_mode: True",
    },
    "skipped files": {
        "master": "include: master.d/*\nret_port: 1",
        "master.d/twice.conf": "timeout: 1\nret_port: 2\ntimeout: 2",
        "master.d/README": "Drop-ins go here.",
        "master.d/broken.conf": "auto_accept: True\nx: [",
    },
    "aliases of aliases": "a0: &a0 x\nret_port: 9\n"
    + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 12)),
    "home": {"master": "include: ~/at-home", "../at-home": "ret_port: 8"},
    "drop-ins merge maps": {
        "master": "transport: tcp\nssl: {certfile: /lost, keyfile: /lost}",
        "master.d/a.conf": "ssl: {certfile: /a, ca_certs: /a}",
        "master.d/b.conf": "ssl: {ca_certs: /b}",
    },
}

OPTIONS = r"""{a: 1.0e+3, b: 010, c: '010', d: "é\n\"😀", 5: [~, no], e: !!binary aGk=}"""
SET_UP = {
    "none": "",
    "list": f"engines: [plain, {{mine: {OPTIONS}}}]\nengines_dirs: [/srv/engines]",
    "map": f"engines: {{mine: {OPTIONS}, plain: }}",
    "listed already": "engines: [{saltgate: {}}, mine]",
    "list in drop-ins": {
        "master": "engines: [overridden]",
        "master.d/a.conf": "engines: [a]\nengines_dirs: [/a]",
        "master.d/zzz.conf": "engines: [z]",
    },
    "map in a drop-in": {"master.d/a.conf": "engines: {a: {b: 1}}"},
    "late include": {"master": "include: late/*", "late/a": "engines: [a]\nret_port: 1"},
}


def write_cases(root, cases):
    for number, files in enumerate(cases.values()):
        for name, text in ({"master": files} if isinstance(files, str) else files).items():
            path = root / str(number) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    return {name: root / str(number) for number, name in enumerate(cases)}


def home_beside(etc):
    return os.environ | {"HOME": str(etc.parent)}


def ask_salt(release, folders):
    engine = REPOSITORY / "config/engine/saltgate.py"
    command = [program(release, "python"), "-c", ASK_SALT, engine, *folders.values()]
    done = run(*command, env=home_beside(next(iter(folders.values()))))
    return dict(zip(folders, map(json.loads, done.stdout.splitlines()), strict=True))


def salt_setup(etc, *flags):
    # With no `nft` on its path, it cannot change this host's firewall.
    environment = home_beside(etc) | {"PATH": str(etc)}
    return run(BINARY, "salt-setup", "--salt-config", etc, *flags, env=environment).stdout


@each_release("3008.7")
def test_settings_are_read_as_salt_reads_them(release, tmp_path):
    folders = write_cases(tmp_path, READ)
    ours, theirs = {}, {}
    for name, salt in ask_salt(release, folders).items():
        ours[name] = json.loads(salt_setup(folders[name], "--compare", json.dumps(salt)))
        ours[name]["id"] = ours[name]["id"] or "unnamed_master"
        theirs[name] = {"differences": [], "obstacles": []}
        theirs[name] |= {key: salt[key] for key in ("id", "worker_threads")}
    assert ours == theirs


@each_release("3008.7")
def test_salt_setup_only_adds_to_what_salt_reads(release, tmp_path):
    def items(value):
        return [{k: v} for k, v in value.items()] if isinstance(value, dict) else value or []

    folders = write_cases(tmp_path, SET_UP)
    for etc in folders.values():
        with (etc / "master").open("a") as main:
            main.write(f"\nroot_dir: {etc}\n")
    before = ask_salt(release, folders)
    for etc in folders.values():
        salt_setup(etc, "--master-port", "4507", "-y")
    for name, after in ask_salt(release, folders).items():
        assert after["settings"] == before[name]["settings"] | {"ret_port": 4507}, name
        engines = items(after["engines"])
        (ours,) = [engine for engine in engines if "saltgate" in engine]
        theirs = [engine for engine in items(before[name]["engines"]) if engine != ours]
        assert [engine for engine in engines if engine != ours] == theirs, name
        after["engines_dirs"].remove(str(folders[name] / "saltgate/engines"))
        assert after["engines_dirs"] == items(before[name]["engines_dirs"]), name


@each_release("3008.7")
def test_the_engine_tells_whether_a_reactor_may_hear_of_sign_ins(release, tmp_path):
    told = {
        "reactor: [{'salt/a*': [/a.sls]}]": True,
        "reactor: [{'salt/job/*': [/a.sls]}]\nengines: [{reactor: {}}]": False,
        "reactor: /srv/reactors.yml": "/srv/reactors.yml",
        "engines: [{reactor: {}}]": True,
        "engines: [other]": False,
    }
    folders = write_cases(tmp_path, {text: {"master": text} for text in told})
    answers = ask_salt(release, folders)
    assert {text: it["settings"]["reactor"] for text, it in answers.items()} == told
