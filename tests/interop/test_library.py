"""Real minions obey examples/master.rs, which has only the public library to go on."""

import itertools
import json
import re
import subprocess

import pytest

from support.gate import BINARY
from support.process import Daemon, run
from support.releases import RELEASES, slow_unless
from support.site import edit_settings

EXAMPLE = BINARY.parent / "examples/master"
QUICK = ("3008.6", "zeromq")


class ExampleMaster(Daemon):
    def __init__(self, root):
        if not EXAMPLE.exists():
            pytest.fail(f"{EXAMPLE} is missing: run tests/run", pytrace=False)
        super().__init__(root / "log")
        self.state, self.output, self.host = root / "state", root / "returns", "127.0.0.1"
        flags = ["--listen", f"{self.host}:0", "--publish-listen", f"{self.host}:0"]
        with self.log_path.open("wb") as log, self.output.open("wb") as output:
            self.process = subprocess.Popen(
                [EXAMPLE, "--state-dir", self.state, *flags],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=log,
                start_new_session=True,
            )

    def start(self):
        listening = re.compile(r"listening on \S+:(\d+),")
        self.port = int(self.wait_until("it listen", lambda: listening.search(self.log()))[1])
        return self

    def publish(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def returns(self, function):
        lines = map(json.loads, self.output.read_text().split("\n")[:-1])
        return {line["id"]: line["return"] for line in lines if line["fun"] == function}

    def call(self, minions, line):
        """Publish once, and give each minion's return."""
        self.publish(line)
        function = line.split()[0]
        for minion in minions:
            minion.wait_until(line, lambda name=minion.id: name in self.returns(function))
        return self.returns(function)

    def key(self, *flags):
        return run(BINARY, "key", "--state-dir", self.state, *flags).stdout


def cases():
    for case in itertools.product(RELEASES, ("zeromq", "tcp", "ws")):
        if case != ("3006.30", "ws"):
            yield pytest.param(*case, marks=slow_unless(case == QUICK))


@pytest.mark.parametrize(("release", "transport"), list(cases()))
def test_minions_obey_until_their_key_is_deleted(owned, make_minion, tmp_path, release, transport):
    master = owned(ExampleMaster(tmp_path)).start()
    minions = stays, leaves = [
        make_minion(release, master, transport=transport, sign_pub_messages=True) for _ in range(2)
    ]
    stays.id, leaves.id = "stays", "leaves"
    sha224 = {"encryption_algorithm": "OAEP-SHA224", "signing_algorithm": "PKCS1v15-SHA224"}
    edit_settings(stays.root / "minion", id=stays.id, **sha224)
    edit_settings(leaves.root / "minion", id=leaves.id)
    for minion in minions:
        minion.start()
    for minion in minions:
        minion.wait_for_log("Minion is ready to receive requests")
    master.wait_until("two subscribers", lambda: master.log().count(" subscribed") == 2)
    if transport == "tcp":
        assert {"stays subscribed", "leaves subscribed"} <= set(master.log().splitlines())

    assert master.call(minions, "test.ping") == {"stays": True, "leaves": True}
    # 3008 hides pillar values in returns, so the minions compare them.
    assert master.call(minions, "match.pillar greeting:hello,?stays") == {
        "stays": True,
        "leaves": False,
    }
    assert "refused" not in master.log()

    master.key("-d", leaves.id, "-y")
    assert master.call([stays], "test.echo secret") == {"stays": "secret"}
    leaves.wait_for_log("The Salt Master has rejected this minion's public key")
    assert "leaves is revoked" in master.log()
    assert json.loads(master.key("-L", "--out=json"))["minions"] == ["stays"]
    assert master.call([stays], "test.true") == {"stays": True}
    assert master.returns("test.echo") == {"stays": "secret"}
    assert "test.echo" in stays.log()
    assert "test.echo" not in leaves.log()
