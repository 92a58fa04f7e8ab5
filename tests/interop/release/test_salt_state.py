"""The Salt state, applied by a real salt-call on a clean Debian host with a real master."""

import json

import pytest

from support.debian import DebianHost, build_package
from support.on_host import RELEASE, answers_ping, is_answering, salt_folders, start_salt
from support.process import REPOSITORY
from support.releases import program

pytestmark = pytest.mark.slow

UNITS = ("salt-master", "saltgate", "saltgate-redirect")
SETTINGS = "/etc/saltgate/saltgate.toml"


def apply(host, *arguments, **pillar):
    """The ids of the states that changed something, and of those that failed."""
    host.write("/srv/pillar/saltgate.sls", json.dumps({"saltgate": pillar}))
    command = (program(RELEASE, "salt-call"), "--local", "--out=json", "state.apply", "saltgate")
    done = host.run(*command, *arguments, check=False, timeout=300)
    results = json.loads(done.stdout)["local"]
    assert isinstance(results, dict), results
    # pytest shows this if the test fails.
    print(done.stdout, done.stderr)
    changed = {it["__id__"] for it in results.values() if it["changes"]}
    failed = {name.split("_|-")[1] for name, it in results.items() if it["result"] is False}
    return changed, failed


def processes(host):
    return {unit: host.show(unit, "MainPID") for unit in UNITS}


def test_the_state_sets_saltgate_up_and_then_changes_nothing(owned, tmp_path):
    first, second = (build_package(tmp_path / "packages", "--revision", n) for n in (1, 2))
    host = owned(DebianHost(tmp_path, first.parent, *salt_folders())).boot()
    host.write("/srv/salt/saltgate.sls", (REPOSITORY / "packaging/salt/saltgate.sls").read_text())
    host.write("/srv/pillar/top.sls", "base: {'*': [saltgate]}")
    host.write("/etc/salt/minion", "id: master\n")
    # The host has no network to get package lists from.
    host.write("/etc/apt/sources.list", "")
    host.run("cp", first, "/srv/salt/saltgate.deb")
    start_salt(host, "master", user="root", id="master", worker_threads=2, loop_interval=1)
    pillar = {"package": "salt://saltgate.deb"}

    assert apply(host, "test=True", **pillar)[1] == set()
    assert not host.path("/usr/bin/saltgate").exists()

    steps = ("package", "settings", "setup", "master", "service", "redirect")
    assert apply(host, **pillar) == ({f"saltgate-{step}" for step in steps}, set())
    before = processes(host)
    assert apply(host, **pillar) == (set(), set())
    assert processes(host) == before
    assert {host.show(unit, "UnitFileState") for unit in UNITS[1:]} == {"enabled"}

    def status():
        return host.run("saltgate", "status", check=False).stdout

    host.wait_until("the lease", lambda: "if it lapses, minions go to the master" in status())
    assert "the mode is shadow" in status()

    # A mistake reaches neither the file nor a service.
    settings = host.path(SETTINGS).read_text()
    changed, failed = apply(host, **pillar, mode="anwser")
    assert (changed, "saltgate-settings" in failed) == (set(), True)
    assert (host.path(SETTINGS).read_text(), processes(host)) == (settings, before)

    pillar |= {"mode": "answer", "settings": '# It\'s "quoted".\nauto_accept = true\n'}
    assert apply(host, **pillar) == ({"saltgate-settings", "saltgate-service"}, set())
    assert host.path(SETTINGS).read_text().endswith(pillar["settings"])
    host.wait_until("saltgate to answer", lambda: is_answering(host))

    host.run("cp", second, "/srv/salt/saltgate.deb")
    assert apply(host, **pillar) == ({"saltgate-package"}, set())
    assert apply(host, **pillar) == (set(), set())
    assert processes(host)["salt-master"] == before["salt-master"]

    # Only saltgate would accept this key. The redirect leaves the host's own connections alone.
    host.wait_until("saltgate to answer again", lambda: is_answering(host))
    start_salt(host, "minion", id="web1", master="127.0.0.1", master_port=4507)
    host.wait_until("an answer to test.ping", lambda: answers_ping(host))
