"""The package on a clean Debian host, with its units under a real systemd."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.debian import DebianHost, build_package
from support.on_host import (
    answers_ping,
    is_answering,
    salt_folders,
    sign_in,
    start_salt,
    start_service,
)
from support.process import PATIENCE, REPOSITORY, run

pytestmark = pytest.mark.slow

FRONT, ALONE = "saltgate.service", "saltgate-alone.service"
UNITS = (FRONT, ALONE, "saltgate.socket", "saltgate-alone.socket")
CLOSER = "saltgate-close-port.service"
REDIRECT = "saltgate-redirect.service"
SET_UP = ("saltgate", "salt-setup", "--salt-config", "/etc/salt")
SETTINGS = "/etc/saltgate/saltgate.toml"
MASTER_KEY = "/var/lib/saltgate/master.pem"

# It admits a minion only if it finds itself in the sandbox, and can still do a hook's usual work.
HOOK = """#!/usr/bin/python3
import json, os, socket, subprocess, sys, tempfile
json.load(sys.stdin)
socket.getaddrinfo("localhost", 80, flags=socket.AI_ADDRCONFIG)
tempfile.TemporaryFile().close()
status = subprocess.check_output(["cat", "/proc/self/status"], text=True)
assert "NoNewPrivs:\\t1" in status
assert all(os.statvfs(path).f_flag & os.ST_RDONLY for path in ("/usr", "/etc"))
print(json.dumps({"action": "accept"}))
"""
WITH_HOOK = "[hook]\nprogram = '/usr/local/bin/ask'\ntimeout_ms = 3000\n"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    return [build_package(folder, "--revision", revision) for revision in (1, 2)]


@pytest.fixture
def host(owned, tmp_path, packages):
    host = owned(DebianHost(tmp_path, packages[0].parent, *salt_folders())).boot()
    for number, package in enumerate(packages, 1):
        host.path(f"/srv/{number}.deb").symlink_to(package)
    host.write("/usr/local/bin/ask", HOOK, 0o755)
    return host


def install(host, revision):
    host.run("dpkg", "--install", f"/srv/{revision}.deb")


def process_status(host, unit):
    text = host.run("cat", f"/proc/{host.show(unit, 'MainPID')}/status").stdout
    return dict(re.findall(r"^(\w+):\t(\S*)", text, re.MULTILINE))


def reload(host, unit):
    before = host.journal().count("INFO reloaded")
    host.systemctl("reload", unit)
    host.wait_until("the reload", lambda: host.journal().count("INFO reloaded") > before)
    host.wait_until("readiness", lambda: host.state(unit) == "active")


def test_alone_the_state_survives_upgrade_removal_and_purge(host):
    install(host, 1)
    verified = host.run("systemd-analyze", "verify", "--man=no", *UNITS)
    assert verified.stdout + verified.stderr == ""
    host.systemctl("preset", *UNITS)
    for unit in UNITS:
        assert (host.state(unit), host.show(unit, "UnitFileState")) == ("inactive", "disabled")

    host.write(SETTINGS, WITH_HOOK)
    host.systemctl("enable", "--now", ALONE)
    assert host.show(ALONE, "StatusText") == "Serving"
    status = process_status(host, ALONE)
    assert status["Uid"] == host.run("id", "-u", "saltgate").stdout.strip()
    assert (int(status["CapBnd"], 16), status["Seccomp"]) == (0, "2")
    sign_in(host, seed=1)
    host.run("saltgate", "status")
    key = host.path(MASTER_KEY).read_text()

    # From here on only stored keys get in.
    host.write(SETTINGS, "# edited\n")
    reload(host, ALONE)
    before = host.show(ALONE, "MainPID")
    install(host, 2)
    assert host.state(ALONE) == "active"
    assert host.show(ALONE, "MainPID") != before
    assert host.state(FRONT) == "inactive"
    assert host.path(SETTINGS).read_text() == "# edited\n"
    sign_in(host, seed=1)

    host.run("dpkg", "--remove", "saltgate")
    assert host.state(ALONE) == "inactive"
    assert not host.path("/usr/bin/saltgate").exists()
    assert host.path(SETTINGS).exists()
    host.run("dpkg", "--purge", "saltgate")
    assert not host.path(SETTINGS).exists()
    assert list(host.path("/etc/systemd").rglob("saltgate*")) == []

    install(host, 1)
    install(host, 2)
    assert host.state(ALONE) == "inactive"
    host.systemctl("start", ALONE)
    sign_in(host, seed=1)
    assert host.path(MASTER_KEY).read_text() == key


def hurry_watchdog(host):
    host.write(f"/etc/systemd/system/{ALONE}.d/quick.conf", "[Service]\nWatchdogSec=3\n")
    host.systemctl("daemon-reload")


def assert_outlives_watchdog(host):
    def last_fed():
        return int(host.show(ALONE, "WatchdogTimestampMonotonic"))

    first = last_fed()
    host.wait_until("two deadlines to pass", lambda: last_fed() > first + 6_000_000)
    assert host.show(ALONE, "NRestarts") == "0"


def test_the_watchdog_replaces_a_frozen_daemon_and_the_socket_holds_its_minions(host):
    install(host, 1)
    # As root, before the first start, as someone who brings a master key does.
    key_folder = ("--gen-keys-dir", "/var/lib/saltgate")
    host.run("saltgate", "key", "--gen-keys", "master", *key_folder)
    host.write(SETTINGS, "auto_accept = true\n")
    hurry_watchdog(host)
    host.systemctl("start", "saltgate-alone.socket")
    sign_in(host, seed=1)
    assert_outlives_watchdog(host)

    host.systemctl("kill", "--signal=STOP", ALONE)
    sign_in(host, seed=2)
    assert host.show(ALONE, "NRestarts") == "1"
    assert "Failed with result 'watchdog'" in host.journal()

    host.run("dpkg", "--remove", "saltgate")
    assert [host.state(unit) for unit in UNITS] == ["inactive"] * len(UNITS)


@pytest.fixture
def database(host):
    """A PostgreSQL on the host's loopback, with the facts of it and a way to command it."""
    script = (sys.executable, REPOSITORY / "tests/bin/postgres.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen(["nsenter", f"--target={host.init}", "--net", *script], **pipes)

    def tell(command):
        print(command, file=server.stdin, flush=True)
        assert server.stdout.readline() == "ok\n"

    yield json.loads(server.stdout.readline()), tell
    server.communicate(timeout=PATIENCE)


def test_as_a_node_it_outlives_its_database(host, database):
    facts, tell = database
    place, password = f"localhost:{facts['port']}", facts["password"]
    psql = ("nsenter", f"--target={host.init}", "--net", Path(facts["programs"], "psql"))
    create = "CREATE DATABASE saltgate OWNER saltgate"
    run(*psql, "-X", "-c", create, f"postgres://postgres:{password}@{place}/postgres")

    install(host, 1)
    # The container's own settings, which nothing else runs.
    settings = (REPOSITORY / "packaging/node.toml").read_text().replace("database:5432", place)
    host.write(SETTINGS, f"auto_accept = true\n{settings}")
    host.write("/run/secrets/store_password", f"{password}\n", 0o640)
    host.run("chgrp", "saltgate", "/run/secrets/store_password")
    hurry_watchdog(host)
    host.systemctl("start", ALONE)
    sign_in(host, seed=1)
    assert host.run("saltgate", "key", "-L").stdout.count("loadgen-") == 3
    assert list(host.path("/var/lib/saltgate").rglob("loadgen-*")) == []

    def is_ready():
        return host.run("saltgate", "status", check=False).returncode == 0

    tell("stop")
    host.wait_until("it to miss the database", lambda: not is_ready())
    assert_outlives_watchdog(host)
    tell("start")
    host.wait_until("it to recover", is_ready)
    sign_in(host, seed=2)

    tell("stop")
    host.systemctl("restart", "--no-block", ALONE)
    host.wait_until("a few tries", lambda: int(host.show(ALONE, "NRestarts")) > 5)
    tell("start")
    host.wait_until("it to start", is_ready)
    sign_in(host, seed=3)


def is_closed(host):
    return "tcp dport 4516" in host.run("nft", "list ruleset").stdout


def test_the_moved_port_is_closed_before_the_master_starts_and_without_saltgate(host):
    install(host, 1)
    host.write("/etc/salt/master", "")
    master = "[Service]\nType=oneshot\nExecStart=nft list table inet saltgate_closed\n"
    host.write("/etc/systemd/system/salt-master.service", master)
    assert "Done." in host.run(*SET_UP, "--master-port", 4516, "-y").stdout
    assert "Nothing to change" in host.run(*SET_UP).stdout
    verified = host.run("systemd-analyze", "verify", "--man=no", CLOSER)
    assert verified.stdout + verified.stderr == ""

    # What a boot starts from. This master fails unless the table is there by the time it runs.
    for first in ("salt-master", "multi-user.target"):
        host.systemctl("stop", CLOSER)
        host.run("nft", "flush ruleset")
        host.systemctl("start", first)
        assert is_closed(host)
    # Debian's own firewall begins by flushing every table.
    host.systemctl("restart", "nftables")
    host.wait_until("the port to close", lambda: is_closed(host))
    assert host.state(FRONT) == "inactive"

    host.run(*SET_UP, "--undo", "-y")
    assert (is_closed(host), host.state(CLOSER)) == (False, "inactive")
    assert list(host.path("/etc/systemd").rglob("saltgate*")) == []


def test_the_commands_that_salt_setup_prints_bring_up_the_redirect(host):
    def status():
        return host.run("saltgate", "status", check=False).stdout

    start_salt(host, "master", user="root", id="master", worker_threads=1, auto_accept=True)
    host.write("/etc/systemd/system/salt-api.service", "[Service]\nExecStart=sleep 600\n")
    host.systemctl("start", "salt-api")
    api = host.show("salt-api", "MainPID")
    install(host, 1)
    verified = host.run("systemd-analyze", "verify", "--man=no", REDIRECT)
    assert verified.stdout + verified.stderr == ""
    host.write(SETTINGS, WITH_HOOK)
    said = host.run(*SET_UP, "-y").stdout.partition("Next:")[2]
    commands = re.findall(r"^ {7}(\S.*)", said, re.MULTILINE)
    shadow, answer = "\n".join(commands).split("saltgate doctor")

    host.run("sh", "-ec", shadow)
    host.wait_until("the lease", lambda: "if it lapses, minions go to the master" in status())
    assert "the mode is shadow" in status()
    assert host.state("saltgate.socket") == "inactive"
    host.wait_until("health", lambda: host.run("saltgate", "doctor", check=False).returncode == 0)
    host.run("sh", "-ec", answer)
    host.wait_until("the hook to count", lambda: "the port is held closed" in status())
    log = host.run("journalctl", "--unit", REDIRECT).stdout
    assert not re.search("cannot (end|read)|allow that port", log), log
    assert host.show("salt-api", "MainPID") == api

    host.run(*SET_UP, "--master-port", 4516, "-y")
    assert host.show("salt-api", "MainPID") != api
    host.systemctl("restart", "salt-master")
    host.wait_until("the redirect to end", lambda: host.state(REDIRECT) == "inactive")
    host.systemctl("restart", FRONT)
    assert host.state("saltgate.socket") == "active"
    assert "saltgate_4506" not in host.run("nft", "list tables").stdout


@pytest.mark.parametrize("user", ["salt", "root"])
def test_in_front_of_a_stock_master(host, user):
    host.run("adduser", "--system", "--group", "salt")
    # As Salt's own packages leave them, even if the master is then set to run as root.
    folders = ("/etc/salt/pki/master", "/var/cache/salt/master", "/var/log/salt", "/run/salt")
    host.run("install", "-d", "-o", "salt", "-g", "salt", *folders)
    start_salt(host, "master", user=user, id="master", worker_threads=2, loop_interval=1)
    # Even root needs a capability to read this.
    host.run("chown", "salt:", "/etc/salt/master")
    host.path("/etc/salt/master").chmod(0o600)
    host.wait_until("port 4506", lambda: ":119A " in host.run("cat", "/proc/net/tcp").stdout)
    install(host, 1)
    assert [host.state(unit) for unit in UNITS] == ["inactive"] * len(UNITS)

    host.run(*SET_UP, "--master-port", 4516, "-y")
    host.systemctl("restart", "salt-master")
    host.write(SETTINGS, WITH_HOOK)
    host.systemctl("enable", "--now", FRONT)
    uid = host.run("id", "-u", user).stdout.strip()
    assert process_status(host, FRONT)["Uid"] == uid
    # The daemon keeps the port closed by itself too, from within its sandbox.
    host.systemctl("stop", CLOSER)
    host.run("nft", "flush ruleset")
    host.wait_until("the port to close", lambda: is_closed(host))

    host.wait_until("saltgate to answer", lambda: is_answering(host))
    start_salt(host, "minion", id="web1", master="127.0.0.1", acceptance_wait_time=1)
    start_service(host, "salt-run", "state.event", "salt/auth")
    host.wait_until("an answer to test.ping", lambda: answers_ping(host))

    reload(host, FRONT)
    before = host.show(FRONT, "MainPID"), host.show("saltgate.socket", "InvocationID")
    install(host, 2)
    assert host.show(FRONT, "MainPID") != before[0]
    assert host.show("saltgate.socket", "InvocationID") == before[1]
    host.wait_until("saltgate to answer again", lambda: is_answering(host))
    sign_in(host, seed=1)
    host.wait_until("salt/auth", lambda: "loadgen-" in host.path("/srv/salt-run.out").read_text())
    host.wait_until("an answer after the upgrade", lambda: answers_ping(host))
    log = host.run("journalctl", "--unit", FRONT).stdout
    assert not re.search(r"os error (1|13|30)\)", log), log

    assert host.run("systemctl", "start", ALONE, check=False).returncode != 0
    assert str(host.path("/var/lib/saltgate").stat().st_uid) == uid
