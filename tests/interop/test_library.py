"""Real minions obey examples/master.rs, which has only the public library to go on."""

import itertools
import json

import pytest

from support.example import ExampleMaster
from support.gate import BINARY
from support.process import run
from support.releases import RELEASES, slow_unless
from support.site import edit_settings

QUICK = ("3008.7", "zeromq")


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


@pytest.mark.slow
def test_the_example_swaps_pins_during_a_change_of_its_key(owned, make_minion, tmp_path):
    master = owned(ExampleMaster(tmp_path)).start()
    minions = [make_minion(release, master) for release in RELEASES]
    for number, minion in enumerate(minions):
        minion.id = f"web{number}"
        edit_settings(minion.root / "minion", id=minion.id, random_reauth_delay=1)
        minion.start()
    master.wait_until("subscribers", lambda: master.log().count(" subscribed") == len(minions))

    def rekey(*words):
        return run(BINARY, "rekey", *words, "--state-dir", master.state).stdout

    rekey("start", "--bits", 4096, "-y")
    master.wait_until("new pins", lambda: not json.loads(rekey("status", "--json"))["left"])
    rekey("finish", "-y")
    for minion in minions:
        assert minion.cached_master_key.read_text() == (master.state / "master.pub").read_text()
    assert all(master.call(minions, "match.pillar greeting:hello*").values())
