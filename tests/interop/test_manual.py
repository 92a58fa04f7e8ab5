"""Each block of commands in the manual is run here, is run by another test, or says that it is not.

    <!-- tested by FILE::TEST -->    on the line above a block: that test runs such commands
    # Not run by a test.             as a block's first line

The other blocks of a page run in order, as written, on a host of their own. It has the default
settings and a running daemon, with web1 and db1 accepted and web2 pending.
"""

import functools
import os
import re
import subprocess

import pytest

from support.gate import BINARY
from support.process import PATIENCE, REPOSITORY, run
from support.visitor import visit

PAGES = sorted([REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")])
BLOCK = re.compile(r"(?:<!-- tested by (\S+) -->\n *)?```(?:sh|bash|console)\n(.*?)```", re.DOTALL)
NOT_RUN = "# Not run by a test."
TUTORIAL = REPOSITORY / "docs/tutorial.md"
HOST = """
mount -t tmpfs none /var/lib
mkdir /var/lib/upper /var/lib/work /var/lib/home
mount -t overlay -o lowerdir=/etc,upperdir=/var/lib/upper,workdir=/var/lib/work none /etc
rm -rf /etc/salt /etc/saltgate
cp -a "$1" /var/lib/saltgate
ip link set lo up
cd /var/lib/home
saltgate serve 2>/var/lib/log &
for _ in $(seq 300); do saltgate status >/dev/null 2>&1 && break; sleep 0.1; done
set -x
"""


def blocks_to_run(page):
    blocks = BLOCK.findall(page.read_text())
    return [text for test, text in blocks if not test and not text.strip().startswith(NOT_RUN)]


@functools.cache
def help_of(*words):
    return run(BINARY, *words, "--help").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_tests_commands_and_flags_that_a_page_names_exist(page):
    text = page.read_text()
    for named, _ in BLOCK.findall(text):
        file, _, test = named.partition("::")
        source = (REPOSITORY / file).read_text() if named else ""
        assert not test or re.search(rf"(def|fn) {test}\(", source), named
    for line in re.findall(r"(?:^ *|`)saltgate ([a-z][^`\n|#;&]*)", text, re.MULTILINE):
        words = ()
        for word in line.split():
            commands = help_of(*words).partition("Commands:\n")[2].partition("\n\n")[0]
            if re.search(rf"^  {re.escape(word)} ", commands, re.MULTILINE):
                words += (word,)
        for flag in re.findall(r" (--[a-z][\w-]*)", line) if words else ():
            assert flag in help_of(*words), f"saltgate {line}"


@pytest.mark.parametrize(
    "page", [it for it in PAGES if it != TUTORIAL and blocks_to_run(it)], ids=lambda it: it.stem
)
def test_a_pages_commands_work(gate, page):
    gate.start()
    for name in ("web1", "web2", "db1"):
        visit(gate.host, gate.port, name, gate.pki_dir / "master.pub")
    gate.key("-a", "web1,db1", "-y")
    gate.process.terminate()
    gate.process.wait(PATIENCE)
    tools = run(REPOSITORY / "tests/bin/install-package", "--find", "iproute2").stdout.strip()
    path = os.pathsep.join([str(BINARY.parent), tools, os.environ["PATH"]])
    alone = ("unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc")
    script = HOST + "".join(blocks_to_run(page))
    done = subprocess.run(
        [*alone, "bash", "-ec", script, "bash", gate.pki_dir],
        env=os.environ | {"PATH": path},
        input="y\n" * 20,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_the_tutorial_as_written(tmp_path_factory):
    settings = {
        "PLAYGROUND_FOLDER": str(tmp_path_factory.mktemp("p") / "p"),
        "PLAYGROUND_BINARIES": str(BINARY.parent),
        "PLAYGROUND_MINIONS": "200",
    }
    script = "trap 'examples/playground.py stop' EXIT\n" + "".join(blocks_to_run(TUTORIAL))
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=REPOSITORY,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "With saltgate: 200 of 200 minions signed in" in done.stdout
    assert "Without saltgate: " in done.stdout
    assert re.search(r"web3:\s+True", done.stdout)
