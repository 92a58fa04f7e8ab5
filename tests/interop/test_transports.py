"""Real minions go from pending to accepted over every transport they have."""

import json

import pytest

from support.certificates import Authority
from support.minion import TOLD_TO_WAIT
from support.releases import OLD_RELEASES, RELEASES, each_release, slow_unless

# Every release, transport and kind of TLS appears here at least once.
QUICK = {
    ("3006.30", "zeromq", "plain"),
    ("3006.30", "tcp", "mutual"),
    ("3007.17", "tcp", "plain"),
    ("3007.17", "ws", "tls"),
    ("3007.17", "zeromq", "plain"),
    ("3008.7", "zeromq", "plain"),
    ("3008.7", "tcp", "tls"),
    ("3008.7", "ws", "plain"),
    ("3008.7", "ws", "mutual"),
}

# These fail inside Salt before they send a byte; a test below keeps that claim honest.
BROKEN_IN_SALT = [("3007.17", "tcp", "tls"), ("3007.17", "tcp", "mutual")]


def matrix():
    for release in RELEASES:
        ways = [("zeromq", "plain")]
        for transport in ("tcp", "ws") if release >= "3007" else ("tcp",):
            ways += [(transport, security) for security in ("plain", "tls", "mutual")]
        for way in ways:
            if (release, *way) not in BROKEN_IN_SALT:
                yield pytest.param(release, *way, marks=slow_unless((release, *way) in QUICK))


def tls_settings(folder, security):
    """Return what saltgate and the minion each need."""
    if security == "plain":
        return {}, {}
    authority = Authority(folder, "authority")
    # With plain text off, a minion that ignored its `ssl` setting would fail the test.
    server = authority.issue("server") | {"allow_plain": False}
    client = {"ca_certs": authority.path, "cert_reqs": "CERT_REQUIRED"}
    if security == "mutual":
        server |= {"ca_certs": authority.path, "client_certificates": "required"}
        client |= authority.issue("client")
    return {"tls": server}, {"ssl": client}


def assert_waits_then_signs_in(gate, minion):
    minion.start().wait_for_log(TOLD_TO_WAIT)
    assert not gate.publish_port_dialled()
    assert json.loads(gate.key("-L", "--out=json").stdout)["minions_pre"] == [minion.id]

    gate.key("-a", minion.id, "-y")

    minion.assert_signs_in(gate)
    listing = {entry: text.strip() for entry, text in gate.keys.listing().items()}
    assert listing == {("accepted", minion.id): minion.public_pem().strip()}


@pytest.mark.parametrize(("release", "transport", "security"), list(matrix()))
def test_pending_then_accepted(gate, make_minion, tmp_path, release, transport, security):
    server, client = tls_settings(tmp_path, security)
    gate.start(**server)
    assert_waits_then_signs_in(gate, make_minion(release, gate, transport=transport, **client))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "transport", "security"), BROKEN_IN_SALT)
def test_salt_cannot_set_up_tls(gate, make_minion, tmp_path, release, transport, security):
    server, client = tls_settings(tmp_path, security)
    gate.start(**server)
    minion = make_minion(release, gate, transport=transport, **client).start()
    minion.wait_until("an AttributeError", lambda: "AttributeError" in minion.log())
    assert "'protocol'" in minion.log()
    assert gate.keys.listing() == {}


@each_release("3008.7")
def test_ipv6(gate, make_minion, release):
    gate.start(host="::1")
    assert_waits_then_signs_in(gate, make_minion(release, gate))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["zeromq", "tcp"])
@pytest.mark.parametrize("release", OLD_RELEASES)
def test_older_protocol_versions(gate, make_minion, release, transport):
    gate.start(minimum_auth_version=OLD_RELEASES[release])
    minion = make_minion(release, gate, transport=transport)
    assert_waits_then_signs_in(gate, minion)

    # The second time it holds the master's key, so it sends a token and compares keys.
    minion.restart(gate)
    minion.assert_signs_in(gate)


@pytest.mark.slow
@pytest.mark.parametrize("release", OLD_RELEASES)
def test_older_protocol_versions_are_locked_out_by_default(gate, make_minion, release):
    gate.start(auto_accept=True)
    make_minion(release, gate).start().wait_for_log("Sign-in attempt failed: bad load")
    assert gate.keys.listing() == {}
    assert not gate.publish_port_dialled()
