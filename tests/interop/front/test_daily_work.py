"""What a fleet does every day, through saltgate, on each release and transport.

The tests of one combination share a master and a minion, and each leaves them working.
"""

import filecmp
import json
import os
import time

import pytest

from support.keys import private_key, public_pem
from support.minion import TOLD_TO_WAIT
from support.releases import RELEASES, slow_unless
from support.site import Site

QUICK = {("3008.7", "zeromq")}
COMBINATIONS = [
    pytest.param(pair, id="-".join(pair), marks=slow_unless(pair in QUICK))
    for release in RELEASES
    for pair in [(release, transport) for transport in ("zeromq", "tcp", "ws")]
    if pair != ("3006.30", "ws")
]

SHORT_SESSION = 8

REACTION = """
{% if data["act"] == "pend" and data["id"] == "invited" %}
let_in:
  wheel.key.accept:
    - match: invited
{% endif %}
"""

STATE = """
{{ pillar["folder"] }}/greeting:
  file.managed:
    - source: salt://greeting.jinja
    - template: jinja
"""


@pytest.fixture(scope="module", params=COMBINATIONS)
def site(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    (root / "reaction.sls").write_text(REACTION)
    with Site(root, *request.param, reactor=[{"salt/auth": [root / "reaction.sls"]}]) as site:
        (root / "pillar/top.sls").write_text("base: {'*': [common]}")
        (root / "pillar/common.sls").write_text(f"folder: {root}\nowner: {{{{ grains.id }}}}")
        # saltgate is first, before the master has made its keys and folders.
        site.front.start()
        assert site.front.metric("answering") == 0
        site.start_master()
        site.front.wait_until_answering()
        assert "ERROR" not in site.front.log()
        yield site


@pytest.fixture(scope="module")
def minion(site):
    # Salt's presence check knows a minion on 127.0.0.1 by the machine's other addresses.
    minion = site.minion(grains={"ipv4": site.console.ask("addresses")})
    minion.start().wait_for_log(TOLD_TO_WAIT)
    assert site.front.sign_ins("accepted") == 0
    assert minion.id in site.master.key("-a", minion.id, "-y").stdout
    site.wait_for_start(minion)
    site.reach(minion)
    return minion


def test_pending_then_accepted_then_ping(site, minion):
    assert site.call(minion, "test.ping") is True
    site.assert_saltgate_answered()
    for act in ("pend", "accept"):
        event = site.bus.events("salt/auth", id=minion.id, act=act)[0]
        assert (event["result"], event["pub"].strip()) == (True, minion.public_pem().strip())


def test_pillar_and_state(site, minion):
    (site.root / "states/greet.sls").write_text(STATE)
    (site.root / "states/greeting.jinja").write_text("hello {{ pillar.owner }}")
    before = site.front.relayed("pillar")

    # 3008 masks the values, so the state has to show those.
    assert set(site.call(minion, "pillar.items")) == {"folder", "owner"}
    results = site.call(minion, "state.apply", "greet")

    assert [result["result"] for result in results.values()] == [True], results
    assert (site.root / "greeting").read_text().strip() == f"hello {minion.id}"
    assert site.front.relayed("pillar") > before


def test_mine(site, minion):
    assert site.call(minion, "mine.get", "*", "test.echo") == {}
    site.call(minion, "mine.send", "test.echo", "ore")
    # The job may return before the minion has sent its data.
    mined = minion.wait_until("the data", lambda: site.call(minion, "mine.get", "*", "test.echo"))
    assert mined == {minion.id: "ore"}


def test_a_50_mb_file(site, minion):
    source, copy = site.root / "states/large", site.root / "copy"
    source.write_bytes(os.urandom(50 << 20))
    before = site.front.relayed("ordinary")

    assert site.call(minion, "cp.get_file", "salt://large", copy) == str(copy)

    assert filecmp.cmp(source, copy, shallow=False)
    assert site.front.relayed("ordinary") >= before + 50
    for path in (source, copy, *minion.root.glob("cache/files/base/large")):
        path.unlink()


def test_presence(site, minion):
    needs = "Salt needs iproute2, and an IPv4 address besides loopback, for this"
    assert site.console.ask("addresses"), needs
    site.master.keys.put("accepted", "absent", public_pem(private_key("visitor")))
    assert site.console.ask("runner", "manage.present") == [minion.id]


@pytest.mark.usefixtures("minion")
def test_a_reactor_accepts_a_key_on_saltgates_event(site):
    assert site.sign_in("uninvited") == "pending"
    assert site.sign_in("invited") == "pending"
    site.master.wait_until("the reaction", (site.root / "pki/minions/invited").exists)
    assert [site.sign_in(name) for name in ("invited", "uninvited")] == ["accepted", "pending"]
    assert site.front.sign_ins("passed") == 0


@pytest.mark.usefixtures("minion")
def test_the_wheel(site):
    assert [site.sign_in(name) for name in ("good", "bad")] == ["pending", "pending"]
    assert {"good", "bad"} <= set(site.console.ask("wheel", "key.list_all", [])["minions_pre"])

    site.console.ask("wheel", "key.accept", ["good"])
    assert site.sign_in("good") == "accepted"
    assert site.sign_in("good", key="impostor") == "refused"

    listed = site.console.ask("wheel", "key.list_all", [])
    assert listed["minions_denied"] == ["good"]
    ours = json.loads(site.front.command("key", "-L", "--out=json").stdout)
    assert ours == {folder: listed[folder] for folder in ours}
    assert site.front.sign_ins("passed") == 0


REMOVALS = {
    "salt-key": lambda site, name: site.master.key("-d", name, "-y"),
    "saltgate-key": lambda site, name: site.front.command("key", "-d", name, "-y"),
    "rm": lambda site, name: (site.root / "pki/minions" / name).unlink(),
}


def rotations(site):
    return len(site.bus.events("key", rotate_aes_key=True))


@pytest.mark.parametrize("route", REMOVALS)
def test_a_removed_minion_cannot_read_the_next_job(site, minion, route):
    # The master publishes nothing unless some accepted key matches.
    site.master.keys.put("accepted", "bystander", public_pem(private_key("bystander")))
    marker, front = site.root / f"ran-after-{route}", site.front
    before = rotations(site)

    REMOVALS[route](site, minion.id)
    site.master.wait_until("a rotation", lambda: rotations(site) > before)
    pending, accepted = front.sign_ins("pending"), front.sign_ins("accepted")
    # On TCP a glob goes only to the minions that it matches, and this goes to all.
    site.publish("*", "file.touch", marker, kind="compound")

    # A minion signs in again when it cannot decrypt a job.
    front.wait_for_sign_ins("pending", pending + 2)
    assert not marker.exists()

    front.command("key", "-a", minion.id, "-y")
    front.wait_for_sign_ins("accepted", accepted + 1)
    site.reach(minion)
    assert front.sign_ins("passed") == 0


def test_saltgate_restarts_during_a_job(site, minion):
    begun, go = site.root / "begun", site.root / "go"
    script = f"touch {begun}; until [ -e {go} ]; do sleep 0.1; done; echo finished"
    jid = site.publish(minion.id, "cmd.shell", script, "shell=/bin/sh")
    minion.wait_until("the job begin", begun.exists)

    site.front.terminate()
    site.front.start().wait_until_answering()
    go.touch()

    returned = minion.wait_until("the return", lambda: site.returns(jid, minion))
    assert returned[0]["return"] == "finished"
    assert "owner" in site.call(minion, "pillar.items")
    assert site.front.relayed("return") >= 2
    assert site.sign_in("newcomer") == "pending"
    assert site.front.sign_ins("passed") == 0


class TestAfterTheMasterRestarts:
    """Last, because sessions stay short from here on."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def restart(cls, site, minion):
        (site.root / "autosign").write_text("trusted-*\n")
        site.configure(autosign_file=site.root / "autosign", publish_session=SHORT_SESSION)
        assert site.sign_in("trusted-early") == "pending", "the master has not read it yet"
        site.stop_master()
        site.front.wait_until_answering(False)
        site.start_master()
        site.front.wait_until_answering()
        if site.transport == "ws":
            # Salt's WebSocket subscriber never dials the publish port again.
            minion.stop()
            minion.start()
        # After a quick restart, a minion on TCP hears only jobs that go to all. So it is
        # without saltgate too.
        site.reach(minion, kind="compound")

    def test_the_changed_setting_holds(self, site):
        before = site.front.sign_ins("accepted")
        assert [site.sign_in(name) for name in ("trusted-1", "other")] == ["accepted", "pending"]
        assert site.front.sign_ins("accepted") > before

    def test_sessions_expire(self, site, minion):
        assert site.sign_in("trusted-2") == "accepted"
        files = [site.root / "cache/sessions" / name for name in (minion.id, "trusted-2")]
        old = [file.read_text() for file in files]
        accepted, passed = site.front.sign_ins("accepted"), site.front.sign_ins("passed")
        time.sleep(SHORT_SESSION + 1)

        site.reach(minion, kind="compound")
        site.front.wait_for_sign_ins("accepted", accepted + 1)
        assert site.sign_in("trusted-2") == "accepted"

        assert not {file.read_text() for file in files} & set(old)
        assert site.front.sign_ins("passed") == passed
