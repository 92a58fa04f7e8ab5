"""An upgrade from the Debian package of an earlier commit keeps the state and the fleet."""

import json
from pathlib import Path

import pytest

from support.debian import COMPILE_TIME, DebianHost, build_package
from support.on_host import answers_ping, is_answering, salt_folders, sign_in, start_salt
from support.process import REPOSITORY, run

pytestmark = pytest.mark.slow

EARLIER = "ae9be06"
SETTINGS = "/etc/saltgate/saltgate.toml"
SET_UP = ("saltgate", "salt-setup", "--salt-config", "/etc/salt", "-y")


@pytest.fixture(scope="module")
def old():
    script = REPOSITORY / "tests/interop/release/old-package"
    return Path(run(script, EARLIER, timeout=COMPILE_TIME).stdout.strip())


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("package"), "--revision", 2)


@pytest.fixture
def host(owned, tmp_path, old, new):
    host = owned(DebianHost(tmp_path, old.parent, new.parent, *salt_folders())).boot()
    host.run("dpkg", "--install", old)
    return host


def upgrade(host, package, unit):
    before = host.path("/usr/bin/saltgate").stat().st_size
    settings = host.path(SETTINGS).read_text()
    # The example settings have changed since, so dpkg would ask.
    host.run("dpkg", "--force-confold", "--install", package)
    assert host.path(SETTINGS).read_text() == settings
    running = host.run("stat", "-Lc%s", f"/proc/{host.show(unit, 'MainPID')}/exe").stdout
    assert int(running) == host.path("/usr/bin/saltgate").stat().st_size != before


def keys(host, *flags):
    return json.loads(host.run("saltgate", "key", "-F", "--out", "json", *flags).stdout)


def test_alone(host, new):
    host.write(SETTINGS, "auto_accept = true\n")
    host.systemctl("enable", "--now", "saltgate-alone")
    sign_in(host, seed=1)
    # From here on only stored keys get in.
    host.write(SETTINGS, "# edited\n")
    host.systemctl("restart", "saltgate-alone")
    start_salt(host, "minion", id="web1", master="127.0.0.1", acceptance_wait_time=1)
    host.wait_until("a pending key", lambda: "minions_pre" in keys(host))
    host.run("saltgate", "token", "create", "--id", "kept-*")
    before = keys(host)
    assert (len(before["minions"]), list(before["minions_pre"])) == (3, ["web1"])
    assert "master.pub" in before["local"]

    upgrade(host, new, "saltgate-alone")
    assert keys(host) == before
    assert "kept-*" in host.run("saltgate", "token", "list").stdout
    assert "loadgen-" in host.run("saltgate", "audit").stdout
    sign_in(host, seed=1)


def test_in_front_of_a_master(host, new):
    start_salt(host, "master", user="root", id="master", worker_threads=2, loop_interval=1)
    host.wait_until("port 4506", lambda: ":119A " in host.run("cat", "/proc/net/tcp").stdout)
    host.run(*SET_UP, "--master-port", 4516)
    host.systemctl("restart", "salt-master")
    host.write(SETTINGS, "auto_accept = true\n")
    host.systemctl("enable", "--now", "saltgate")
    host.wait_until("saltgate to answer", lambda: is_answering(host))
    sign_in(host, seed=1)
    start_salt(host, "minion", id="web1", master="127.0.0.1", acceptance_wait_time=1)
    host.wait_until("an answer to test.ping", lambda: answers_ping(host))
    host.write(SETTINGS, "# edited\n")
    # The earlier command finds the master's keys only with this flag.
    before, minion = keys(host, "--salt-config", "/etc/salt"), host.show("salt-minion", "MainPID")
    assert len(before["minions"]) == 4

    def assert_fleet_works():
        host.wait_until("saltgate to answer again", lambda: is_answering(host))
        sign_in(host, seed=1)
        host.wait_until("another answer to test.ping", lambda: answers_ping(host))
        assert (keys(host), host.show("salt-minion", "MainPID")) == (before, minion)

    # The master still runs the earlier engine.
    upgrade(host, new, "saltgate")
    assert_fleet_works()

    assert "Done." in host.run(*SET_UP).stdout
    host.systemctl("restart", "salt-master")
    assert_fleet_works()
    assert host.state("saltgate.socket") == "active"
