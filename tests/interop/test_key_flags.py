"""`saltgate key -c ETC` takes salt-key's every flag, outputter and hash type, or names it."""

import ast
import getpass
import json
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from support.gate import BINARY, Saltgate
from support.keys import private_key, private_pem, public_pem
from support.master import SaltMaster
from support.minion import Minion
from support.process import run
from support.releases import RELEASES, each_release, program

MakeMaster = Callable[..., SaltMaster]

# Among them are ids that YAML would take for something else, and too many for one line of pprint.
ACCEPTED = [
    *("web1", "web10", "Zeta", "yes", "No", "007", "1.5", "10.0.0.1", "1:20", "2024-01-02", "0x1f"),
    *("null", "it's", 'a"b', "a: b", "a #b", "-x", "@x", "café", "mail.eu-west-1.example.com"),
]
HASH_TYPES = ["md5", "sha1", "sha224", "sha256", "sha384", "sha512"]

# With each flag of `salt-key --help` that test_key_command.py does not compare.
SAME = [
    *("--list-all", "--list=accepted", "--list unaccepted", "--print=db1", "--print-all"),
    *("--finger=web1", "-L --quiet", "-q -l rej", "-L --hard-crash", "-L --no-color"),
    *("-L --no-colour", "-L --force-color", "-p db1 --force-colour", "-L --hard", "-L stray"),
    *("-L --state-output=terse --state-verbose=False", "-L --state_output=full --state_verbose=1"),
    *("-L --log-level=quiet --log-file=/dev/null --log-file-level=error", "-L --out=highstate"),
    *(f"-L -u {getpass.getuser()}", f"-L --user={getpass.getuser()}", "-L --out=json --out=key"),
    *("--accept=nobody --yes", "--reject=nobody", "--delete=nobody --rotate-aes-key=False"),
    *("-l pre --output=json --output-indent=2", "-l pre --out=json --out-indent=-1"),
    *("-l pre --out=json --out-indent=0", "-p db1 --out=yaml --out-indent=4", "-l pre --out=text"),
    *("-l pre --out=yaml --out-indent=-1", "-p 'db*' --out=pprint --out-indent=4"),
    *("-L --out=nested --force-color", "-f db1 --out=nested --force-color"),
]
REFUSED = [
    *("--saltfile=Saltfile", "--auth=pam", "--eauth=pam", "--external-auth=pam", "-T"),
    *("--make-token", "--username=me", "--password=secret"),
]
# These have tests of their own, here or in test_key_command.py.
ELSEWHERE = """-h --help -V --version --versions-report -c --config-dir --preserve-minions -y
    --out-file --output-file --out-file-append --output-file-append -a -A --accept-all -r -R
    --reject-all -d -D --delete-all -P -F --finger-all --include-all --include-accepted
    --include-rejected --include-denied --gen-keys --gen-keys-dir --keysize --gen-signature --priv
    --pub --signature-path --auto-create"""


def stocked(master: SaltMaster) -> SaltMaster:
    (master.pki_dir / "master.pem").touch(0o600)
    (master.pki_dir / "master.pem").write_text(private_pem(private_key("master")))
    (master.pki_dir / "master.pub").write_text(public_pem(private_key("master")))
    key = public_pem(private_key("web1"))
    for name in ACCEPTED:
        master.keys.put("accepted", name, key.strip())
    master.keys.put("pending", "db1", key.strip())
    master.keys.put("pending", "db2", key)
    master.keys.put("rejected", "old1", key.strip())
    (master.pki_dir / "minions_denied").mkdir()
    return master


def ours(master: SaltMaster, flags: str, check: bool = True) -> CompletedProcess[str]:
    return run(BINARY, "key", "-c", master.root, *shlex.split(flags), check=check)


def theirs(master: SaltMaster, commands: list[str]) -> list[str]:
    lists = json.dumps([["-c", str(master.root), *shlex.split(flags)] for flags in commands])
    script = Path(__file__).with_name("salt_key_many.py")
    return list(json.loads(run(program(master.release, "python"), script, stdin=lists).stdout))


def comparable(release: str, flags: str, output: str) -> object:
    """Our JSON is ASCII. 3008 has another order of states, where an outputter does not sort."""
    output = output.replace("\\u00e9", "é") if "json" in flags else output
    if release >= "3008" and flags.endswith(("=json", "=raw")):
        return ast.literal_eval(output)
    return sorted(output.splitlines()) if release >= "3008" and flags.endswith("=txt") else output


def assert_same(master: SaltMaster, commands: list[str]) -> None:
    for flags, expected in zip(commands, theirs(master, commands), strict=True):
        found = comparable(master.release, flags, ours(master, flags).stdout)
        assert found == comparable(master.release, flags, expected), flags


@each_release(RELEASES[0])
def test_each_outputter_prints_the_same(make_master: MakeMaster, release: str) -> None:
    outputters = ["key", "json", "yaml", "nested", "pprint", "raw", "txt"]
    outputters += ["quiet", "newline_values_only"] if release == RELEASES[0] else []
    actions = ["-L", "-p 'db*'"] if release == RELEASES[0] else ["-L", "-p db1"]
    commands = [f"{action} --out={name}" for name in outputters for action in actions]
    assert_same(stocked(make_master(release)), commands)


@each_release()
def test_each_flag_does_the_same(make_master: MakeMaster, release: str) -> None:
    rare = [
        f"{action} --out={name}"
        for name in ("yaml", "nested", "pprint", "raw", "txt")
        for action in ("-f '[!m]*'", "-f nobody")
    ]
    assert_same(stocked(make_master(release)), SAME + rare)


@each_release()
def test_no_flag_of_the_help_is_unknown(make_master: MakeMaster, release: str) -> None:
    master = stocked(make_master(release))
    flag = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*")
    lines = re.findall(r"^ {2,4}(-\S+(?: \S+)*)", master.key("--help").stdout, re.MULTILINE)
    offered = set(flag.findall(" ".join(lines)))
    assert len(offered) > 70
    assert offered - set(flag.findall(" ".join([*SAME, *REFUSED, ELSEWHERE]))) == set()
    for name in ELSEWHERE.split():
        assert "unexpected argument" not in ours(master, f"{name} --help", check=False).stderr
    for flags in REFUSED:
        refusal = ours(master, f"-yD {flags}", check=False)
        assert (refusal.returncode, flags.split("=")[0] in refusal.stderr) == (2, True)
        assert "secret" not in refusal.stderr
    assert ours(master, "--version").stdout.startswith("saltgate ")
    assert ("accepted", "web1") in master.keys.listing()


@pytest.mark.parametrize("hash_type", HASH_TYPES)
@each_release()
def test_each_hash_type_gives_the_same_fingerprints(
    make_master: MakeMaster, release: str, hash_type: str
) -> None:
    master = stocked(make_master(release, hash_type=hash_type))
    local = ["-f master.pub", "-F master"] if release < "3008" else []
    assert_same(master, ["-f db1,db2", *local])
    finger = ours(master, "-f db1").stdout.split()[-1]
    assert "db1 accepted" in ours(master, f"-ya db1 --with-finger {finger}").stdout


@each_release()
def test_a_change_leaves_the_same_files(
    make_master: MakeMaster, release: str, tmp_path: Path
) -> None:
    def after(tool: Callable[[SaltMaster, str], object]) -> object:
        master, file = stocked(make_master(release)), tmp_path / "out"
        file.write_text("an older run\n")
        shutil.copytree(master.pki_dir / "minions_pre", master.root / "cache/minions/web1")
        said = [
            tool(master, flags)
            for flags in (
                f"-ya db1 --out=yaml --out-file={file}",
                f"-yd web1 --preserve-minions=True --output-file={file} --out-file-append",
            )
        ]
        is_cached = (master.root / "cache/minions/web1").exists()
        return said, file.read_text(), set(master.keys.listing()), is_cached

    expected = after(lambda master, flags: master.key(*flags.split()).stdout)
    assert after(lambda master, flags: ours(master, flags).stdout) == expected


@pytest.mark.slow
def test_a_minion_with_the_masters_hash_type_takes_the_printed_fingerprint(
    make_master: MakeMaster, gate: Saltgate, make_minion: Callable[..., Minion]
) -> None:
    master = stocked(make_master(RELEASES[0], hash_type="sha512"))
    gate.import_from(master.pki_dir)
    gate.start(auto_accept=True).key("-yD")
    finger = ours(master, "-f master.pub").stdout.split()[-1]
    minion = make_minion(RELEASES[0], gate, hash_type="sha512", master_finger=finger)
    minion.start().assert_signs_in(gate)
