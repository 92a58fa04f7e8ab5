"""Two members of a master cluster with a shared folder, each with saltgate, behind HAProxy."""

import hashlib
import time

import pytest

from support.client import Connection, SignIn
from support.gate import BINARY
from support.keys import private_key
from support.packages import package_folder
from support.process import Daemon, free_port, run
from support.site import DEFAULT

MEMBERS = ("127.0.0.1", "127.0.0.2")
BALANCER = "127.0.0.3"
# Longer than saltgate waits for a peer, so that a second rotation would show.
SECONDS_OF_QUIET = 12
# Longer than saltgate waits after a removal, and for a peer.
SECONDS_UNTIL_ASKED = 9

SERVICE = """
listen port{port}
    mode tcp
    balance roundrobin
    retries 3
    option redispatch
    timeout connect 5s
    timeout client 600s
    timeout server 600s
    bind {balancer}:{port}
    server one {members[0]}:{port}
    server two {members[1]}:{port}
"""


def make_members(make_site, shared, release, **settings):
    ports = {name: free_port() for name in ("ret_port", "publish_port", "cluster_pool_port")}
    for folder in ("pki/peers", "cache"):
        (shared / folder).mkdir(mode=0o700, parents=True)
    common = {
        "cluster_id": "ring",
        "cluster_pki_dir": shared / "pki",
        "loop_interval": DEFAULT,
        **ports,
        **settings,
    }
    sites = []
    for address in MEMBERS:
        peers = [other for other in MEMBERS if other != address]
        site = make_site(release, id=address, interface=address, cluster_peers=peers, **common)
        # Salt puts root_dir in front of cachedir, so each member's is a link to the shared one.
        (site.root / "cache").rmdir()
        (site.root / "cache").symlink_to(shared / "cache")
        sites.append(site)
    return sites, ports


def start_balancer(site, ports):
    haproxy, settings = site.own(Daemon(site.root / "haproxy.log")), site.root / "haproxy.cfg"
    services = (
        SERVICE.format(port=ports[name], balancer=BALANCER, members=MEMBERS)
        for name in ("ret_port", "publish_port")
    )
    settings.write_text("global\n    maxconn 100\n" + "".join(services))
    haproxy.spawn(package_folder("haproxy") / "haproxy", "-db", "-f", settings)


def sign_in(site, shared):
    request = SignIn((shared / "pki/cluster.pub").read_text(), "db1", private_key("visitor"))
    with Connection(site.front.port, site.front.host) as connection:
        return request.send(connection)


def read_key(path):
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


@pytest.mark.parametrize("release", ["3007.17", pytest.param("3008.7", marks=pytest.mark.slow)])
def test_saltgate_answers_for_each_member_and_a_revocation_brings_one_rotation(
    make_site, tmp_path, release
):
    sites, ports = make_members(make_site, tmp_path, release)
    one, two = sites
    for site in sites:
        site.start()
    start_balancer(one, ports)
    minion = one.admit(one.minion(master=BALANCER))
    two.reach(minion)
    assert minion.cached_master_key.read_text().strip() == (
        (tmp_path / "pki/cluster.pub").read_text().strip()
    )

    assert sign_in(one, tmp_path) == "pending"
    (tmp_path / "pki/minions_pre/db1").rename(tmp_path / "pki/minions/db1")
    assert [sign_in(site, tmp_path) for site in sites] == ["accepted"] * 2

    key_file = tmp_path / "pki/.aes"
    keys = {key_file.read_text()}
    (tmp_path / "pki/minions/db1").unlink()
    one.front.wait_until("a rotation", lambda: read_key(key_file) not in {"", *keys})
    quiet = time.monotonic() + SECONDS_OF_QUIET
    while time.monotonic() < quiet:
        keys.add(read_key(key_file))
        time.sleep(0.02)
    assert len(keys - {""}) == 2
    assert sign_in(two, tmp_path) == "pending"

    for site in sites:
        site.reach(minion)
        assert site.front.sign_ins("passed") == 0
    one.front.stop()
    assert two.call(minion, "test.echo", "still here") == "still here"


def test_a_revocation_while_the_master_is_down_brings_a_rotation_when_it_is_back(
    make_site, tmp_path
):
    """A member removes any request as it starts, and keeps the cluster's old publish key."""
    (site, _), _ = make_members(make_site, tmp_path, "3007.17", auto_accept=True)
    assert sign_in(site.start(), tmp_path) == "accepted"
    site.stop_master()
    key_file, peers_request = tmp_path / "pki/.aes", tmp_path / "cache/.dfn"
    known = key_file.read_text()
    peers_request.write_text(MEMBERS[1])
    (tmp_path / "pki/minions/db1").unlink()
    time.sleep(SECONDS_UNTIL_ASKED)
    assert peers_request.read_text() == MEMBERS[1]
    site.start_master()
    site.front.wait_until("a rotation", lambda: read_key(key_file) not in {"", known})


def test_commands_use_the_clusters_folder(make_site, tmp_path):
    (site, _), _ = make_members(make_site, tmp_path, "3007.17", auto_accept=True)
    assert sign_in(site.start(), tmp_path) == "accepted"
    site.front.terminate()
    shared = tmp_path / "pki"

    def said(*words):
        done = run(BINARY, *words, "--salt-config", site.root, check=False)
        return done.stdout + done.stderr

    lines = (shared / "cluster.pub").read_text().strip().splitlines(keepends=True)[1:-1]
    finger = hashlib.sha256("".join(lines).encode()).digest().hex(":")
    assert finger in said("token", "create", "--cloud-init")

    (shared / "minions/db1").rename(shared / "minions_rejected/db1")
    assert "rejected" in said("policy", "test", "db1", "--from", "127.0.0.1")

    for name in ("cluster.pem", ".aes"):
        (shared / name).chmod(0o644)
        assert f"anyone can read {shared / name}" in said("doctor")


@pytest.mark.slow
def test_the_clusters_key_may_have_a_passphrase(make_site, tmp_path):
    """No minion takes part: with such a key, 3007 signs no pillar and 3008 lets no peer join."""
    settings = {"cluster_key_pass": "open sesame", "auto_accept": True}
    (site, _), _ = make_members(make_site, tmp_path, "3007.17", **settings)
    assert sign_in(site.start(), tmp_path) == "accepted"
    assert "ENCRYPTED" in (tmp_path / "pki/cluster.pem").read_text()
    assert site.front.sign_ins("passed") == 0
