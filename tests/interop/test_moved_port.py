"""No other host reaches the master's moved port, with real nftables between network namespaces."""

import json
import os
import pwd
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

import pytest

from support.gate import BINARY
from support.master import write_salt_config
from support.network import IS_ROOT, Host
from support.process import PATIENCE, REPOSITORY, Daemon
from support.releases import each_release, program
from support.site import edit_settings

STAND_IN = [sys.executable, "-I", REPOSITORY / "tests/interop/support/stand_in.py"]
VISITOR = [f"PYTHONPATH={REPOSITORY}/tests/interop", sys.executable, "-m", "support.visitor"]
# The server's addresses: on the link to the other host, and a second one.
IPV4, IPV6, SECOND = "10.1.0.1", "fd00:1::1", "10.1.0.9"
MOVED = 4516
WITHOUT_THE_RIGHT = ("setpriv", "--bounding-set=-net_admin")

# Passes a socket on every address to a command, as config/saltgate.socket does.
ACTIVATE = """
import os, socket, sys
listener = socket.create_server(("::", 4506), family=socket.AF_INET6, dualstack_ipv6=True)
os.dup2(listener.fileno(), 3)
os.set_inheritable(3, True)
os.environ.update(LISTEN_FDS="1", LISTEN_PID=str(os.getpid()))
os.execv(sys.argv[1], sys.argv[1:])
"""


class Site:
    """A server with a master's settings, and one other host."""

    def __init__(self, owned: Callable[[Any], Any], etc: Path) -> None:
        self.owned, self.etc, self.logs = owned, etc, 0
        write_salt_config(etc / "master", user="root", interface="::", id="testmaster")
        (etc / "saltgate.toml").touch()
        self.flags = ("--salt-config", etc, "--config", etc / "saltgate.toml")
        self.boot()

    def boot(self) -> None:
        """New namespaces, with the empty firewall that a reboot leaves."""
        self.server = self.owned(Host())
        self.other = self.owned(Host(beside=self.server))
        self.server.link(self.other, 1)
        self.server.run("ip", "address", "add", f"{SECOND}/24", "dev", "link1")

    def configure(self, **settings: object) -> None:
        edit_settings(self.etc / "master", **settings)

    def set_up(self, *flags: object, under: tuple[str, ...] = ()) -> CompletedProcess[str]:
        return self.server.run(*under, BINARY, "salt-setup", *self.flags, "-y", *flags)

    def start(self, *command: object, until: str = "") -> Daemon:
        self.logs += 1
        daemon: Daemon = self.owned(self.server.start(self.etc / f"{self.logs}.log", *command))
        daemon.wait_for_log(until)
        return daemon

    def stand_in(self, port: int = MOVED) -> Daemon:
        return self.start(*STAND_IN, "serve", port, until="listening")

    def serve(self, *flags: object, under: tuple[str, ...] = ()) -> Daemon:
        return self.start(*under, BINARY, "serve", *self.flags, *flags, until="listening")

    def reached(self, port: int, *addresses: str) -> set[str]:
        """Who answers the other host."""
        asked = (self.other.run(*STAND_IN, "ask", it, port) for it in addresses or (IPV4, IPV6))
        return {done.stdout.strip() for done in asked}

    def tables(self) -> list[str]:
        return self.server.run("nft", "list", "tables").stdout.splitlines()

    def doctor(self, check: str, under: tuple[str, ...] = ()) -> str:
        done = self.server.run(*under, BINARY, "doctor", *self.flags, "--json", check=False)
        found = [it for it in json.loads(done.stdout)["findings"] if it["check"] == check]
        return "\n".join(f"{it['level']}: {it['what']} -> {it['remedy']}" for it in found)


@pytest.fixture
def site(owned: Callable[[Any], Any]) -> Iterator[Site]:
    # Not under pytest's folder, which only its owner can enter.
    etc = Path(tempfile.mkdtemp(prefix="saltgate-"))
    etc.chmod(0o755)
    yield Site(owned, etc)
    shutil.rmtree(etc, ignore_errors=True)


@each_release("3007.17")
def test_a_minion_that_saltgate_rejects_cannot_go_round_it(site: Site, release: str) -> None:
    def sign_in(port: int, minion_id: str) -> str:
        master_pub = site.etc / "pki/master.pub"
        return str(site.other.run(*VISITOR, IPV4, port, minion_id, master_pub).stdout.strip())

    def doctor() -> CompletedProcess[str]:
        return site.server.run(BINARY, "doctor", *site.flags, check=False)

    site.configure(interface="0.0.0.0", auto_accept=True, worker_threads=1)
    (site.etc / "saltgate.toml").write_text("[[rule]]\nid = 'test-*'\naction = 'reject'\n")
    site.set_up("--master-port", MOVED)
    master = site.start(program(release, "salt-master"), "-c", site.etc)
    gate = site.serve()
    gate.wait_for_log("answering sign-ins")
    listening = f":{MOVED:X} 00000000:0000 0A"
    master.wait_until(
        "its port", lambda: listening in site.server.run("cat", "/proc/net/tcp").stdout
    )
    assert [sign_in(4506, it) for it in ("web1", "test-1")] == ["accepted", "refused"]
    assert sign_in(MOVED, "test-2") == "nobody"
    assert (healthy := doctor()).returncode == 0, healthy.stdout
    assert "port 4506" in healthy.stdout
    assert f"port {MOVED}" in healthy.stdout

    gate.stop()
    assert sign_in(MOVED, "test-2") == "nobody"
    assert (dead := doctor()).returncode == 1
    assert "saltgate is not running, so no minion can sign in" in dead.stdout

    # It was the table that kept that minion out.
    site.set_up("--undo")
    assert site.tables() == []
    assert sign_in(MOVED, "test-2") == "accepted"
    # The master is still on that port, which is no reason to refuse it.
    site.set_up("--master-port", MOVED)
    assert sign_in(MOVED, "test-3") == "nobody"


@pytest.mark.slow
def test_salt_commands_and_old_clients_work_throughout_and_a_cleaned_folder_harms_nothing(
    site: Site,
) -> None:
    def salt(name: str, etc: Path, *words: object) -> str:
        return str(site.server.run(program(release, name), "-c", etc, *words, check=False).stdout)

    def publishes(etc: Path) -> bool:
        return "job ID" in salt("salt", etc, "--async", "web4506", "test.ping")

    def start_master(port: int) -> Daemon:
        master = site.start(program(release, "salt-master"), "-c", site.etc)
        sign_in = (*VISITOR, "127.0.0.1", port, f"web{port}", site.etc / "pki/master.pub")
        master.wait_until("a sign-in", lambda: "accepted" in site.server.run(*sign_in).stdout)
        return master

    release = "3007.17"
    site.configure(interface="0.0.0.0", auto_accept=True, worker_threads=1)
    # The settings that a running salt-api has read.
    (old := site.etc / "old").mkdir()
    shutil.copy(site.etc / "master", old)
    master = start_master(4506)
    assert "passes `salt` commands" in site.set_up("--master-port", MOVED).stdout
    assert publishes(site.etc)
    assert site.reached(MOVED, IPV4) == {"nobody"}

    # What salt-formula does to the folder before it restarts the master.
    (files := site.etc / "files/master.d").mkdir(parents=True)
    (files / "f_defaults.conf").write_text("timeout: 10\n")
    (stray := site.etc / "master.d/stray.conf").touch()
    (minion := site.etc / "minion").mkdir()
    write_salt_config(minion / "minion", id="local", file_roots={"base": [str(files.parent)]})
    state = [f"name={stray.parent}", "source=salt://master.d", "clean=True", "exclude_pat=_*"]
    said = salt("salt-call", minion, "--local", "state.single", "file.recurse", *state)
    assert not stray.exists(), said
    master.process.terminate()
    master.process.wait(PATIENCE)
    master.stop()
    start_master(MOVED)
    site.serve().wait_for_log("answering sign-ins")
    assert publishes(site.etc)
    assert publishes(old)

    # A client without the master's key gets no further than before.
    edit_settings(old / "master", cachedir=old)
    (old / ".root_key").write_text("guessed")
    assert "bad load" in salt("salt", old, "web4506", "test.ping")


def test_it_is_closed_on_both_ip_versions_after_a_reboot_and_after_a_flush(site: Site) -> None:
    site.set_up("--master-port", MOVED)
    site.stand_in()
    site.stand_in(4505)
    assert site.reached(MOVED) == {"nobody"}
    assert site.reached(4505) == {"master"}
    assert site.server.run(*STAND_IN, "ask", IPV4, MOVED).stdout == "master\n"
    assert "Nothing to change" in site.set_up().stdout

    site.boot()
    site.stand_in()
    assert site.reached(MOVED) == {"master"}
    assert "problem: the master's port 4516 is on :: and is open" in site.doctor("back_port")
    gate = site.serve()
    assert (site.reached(MOVED), site.reached(4506)) == ({"nobody"}, {"saltgate"})
    os.killpg(gate.process.pid, signal.SIGHUP)
    (table,) = site.tables()
    for change in ("flush ruleset", f"flush {table}", f"add {table} {{ flags dormant; }}"):
        site.server.run("nft", change)
        gate.wait_until("the port close", lambda: site.reached(MOVED) == {"nobody"})
    assert site.doctor("back_port").startswith("ok: ")

    # Even a daemon that still runs does not close it again after this.
    site.set_up("--undo")
    gate.wait_until("the table go", lambda: site.tables() == [])
    assert site.reached(MOVED) == {"master"}


def test_a_daemon_that_gives_up_root_keeps_it_closed_and_leaves_no_process(site: Site) -> None:
    def is_running(pid: str) -> bool:
        status = Path(f"/proc/{pid}/status")
        return status.exists() and "zombie" not in status.read_text()

    # A user namespace has no user but root.
    user = pwd.getpwnam("daemon" if IS_ROOT else "root")
    site.configure(user=user.pw_name)
    site.set_up("--master-port", MOVED)
    site.server.run("chown", "-R", f"{user.pw_name}:", site.etc / "pki", site.etc / "cache")
    site.stand_in()
    gate = site.serve()
    site.server.run("nft", "flush ruleset")
    gate.wait_until("the port close", lambda: site.reached(MOVED) == {"nobody"})
    # Who cannot read the rules takes the word of the process that keeps them.
    gate.wait_until("ok", lambda: site.doctor("back_port", WITHOUT_THE_RIGHT).startswith("ok: "))

    pid = gate.process.pid
    assert f"Uid:\t{user.pw_uid}\t" in site.server.run("cat", f"/proc/{pid}/status").stdout
    (keeper,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    witness = site.stand_in(4505)
    gate.process.kill()
    witness.wait_until("the keeper end", lambda: not is_running(keeper))
    assert site.reached(MOVED) == {"nobody"}


def test_a_master_that_has_not_restarted_keeps_its_last_port_closed(site: Site) -> None:
    site.set_up("--master-port", MOVED)
    master = site.stand_in()
    site.set_up("--master-port", 4517)
    site.stand_in(4517)
    assert site.reached(MOVED) | site.reached(4517) == {"nobody"}

    master.stop()
    site.server.run(BINARY, "close-port", "--salt-config", site.etc)
    site.stand_in()
    assert (site.reached(MOVED), site.reached(4517)) == ({"master"}, {"nobody"})
    site.set_up("--master-port", 4506)
    assert site.tables() == []


def test_settings_that_saltgate_cannot_read_leave_it_closed(site: Site) -> None:
    site.set_up("--master-port", MOVED)
    (site.etc / "master.d/broken.conf").write_text("[")
    site.boot()
    site.stand_in()
    site.server.run(BINARY, "close-port", "--salt-config", site.etc)
    assert site.reached(MOVED) == {"nobody"}
    site.set_up("--undo")
    assert site.tables() == []


def test_a_port_that_minions_use_is_never_closed(site: Site) -> None:
    site.set_up("--master-port", MOVED)
    refused = site.server.run(
        BINARY, "serve", *site.flags, "--listen", f"{SECOND}:{MOVED}", check=False
    )
    assert f"cannot listen on port {MOVED}" in refused.stderr
    site.configure(transport_opts={"tcp": {"ret_port": 4606, "publish_port": MOVED}})
    site.server.run(BINARY, "close-port", "--salt-config", site.etc)
    assert site.tables() == []

    named = "transport_opts opens request port 4606 on ::"
    site.serve().wait_for_log(named)
    assert f"problem: {named}" in site.doctor("back_port")


def test_a_master_on_loopback_needs_no_table(site: Site) -> None:
    site.configure(interface="127.0.0.1")
    site.set_up("--master-port", MOVED)
    site.serve()
    assert site.tables() == []
    assert site.reached(4506) == {"nobody"}
    assert site.doctor("back_port").startswith(f"ok: the master's port {MOVED} is on loopback")
    assert site.doctor("front_port").startswith("ok: minions use port 4506")


def test_without_the_right_doctor_fails_until_the_port_is_closed(site: Site) -> None:
    assert "is NOT closed" in site.set_up("--master-port", MOVED, under=WITHOUT_THE_RIGHT).stderr
    site.stand_in()
    site.serve(under=WITHOUT_THE_RIGHT).wait_for_log("cannot close the master's port")
    assert site.doctor("back_port", WITHOUT_THE_RIGHT).startswith("problem: ")

    drop = f'iifname != "lo" tcp dport {MOVED} drop'
    usual = "iif lo accept; ct state established,related accept; meta l4proto ipv6-icmp accept"
    for family, rules, is_closed in [
        ("inet", drop, True),
        ("inet", f"policy drop; {usual}; tcp dport {{ 22, 4505-4506 }} accept", True),
        ("inet", f"policy drop; {usual}; tcp dport 4500-4600 accept", False),
        ("inet", f"ip saddr 10.1.0.0/24 accept; {drop}", False),
        ("inet", f"ip saddr 192.0.2.0/24 {drop}", False),
        ("inet", f"tcp dport != {MOVED} drop", False),
        ("inet", f"limit rate over 100/second {drop}", False),
        ("ip", drop, False),
    ]:
        chain = f"chain input {{ type filter hook input priority 0; {rules}; }}"
        site.server.run("nft", f"flush ruleset; table {family} theirs {{ {chain}; }}")
        assert site.doctor("back_port").startswith("ok: " if is_closed else "problem: "), rules


def test_an_own_firewall_is_trusted_until_another_host_connects(site: Site) -> None:
    site.set_up("--master-port", MOVED)
    site.set_up("--firewall", "own")
    master = site.stand_in()
    site.serve()
    assert site.tables() == []
    assert site.doctor("back_port").startswith("ok: ")

    connect = f"s = socket.create_connection(('{IPV4}', {MOVED}))"
    hold = f"import socket, time; {connect}; time.sleep({PATIENCE})"
    site.owned(site.other.start(site.etc / "hold.log", sys.executable, "-c", hold))
    master.wait_until("a problem", lambda: "one from 10.1.0.2" in site.doctor("back_port"))
    assert site.doctor("back_port").startswith("problem: ")


def test_doctor_fails_if_saltgate_is_not_on_the_minions_port(site: Site) -> None:
    site.configure(ret_port=5506)
    site.set_up("--master-port", MOVED)
    gate = site.serve(under=(sys.executable, "-c", ACTIVATE))
    assert site.doctor("front_port").startswith("problem: minions use port 5506")
    gate.stop()
    site.serve()
    assert site.reached(5506) == {"saltgate"}


@pytest.mark.parametrize(
    "under", [(), (sys.executable, "-c", ACTIVATE)], ids=["bound", "inherited"]
)
def test_saltgate_serves_only_the_addresses_that_the_master_did(
    site: Site, under: tuple[str, ...]
) -> None:
    site.set_up("--master-port", MOVED)
    for interface, flags, served in [
        (IPV4, (), {IPV4}),
        (IPV6, (), {IPV6}),
        ("0.0.0.0", (), {IPV4, SECOND}),
        ("127.0.0.1", (), set()),
        ("127.0.0.1", ("--listen", "[::]:4506"), {IPV4, SECOND, IPV6}),
    ]:
        site.configure(interface=interface)
        gate = site.serve(*flags, under=under)
        found = {it for it in (IPV4, SECOND, IPV6) if site.reached(4506, it) == {"saltgate"}}
        assert found == served, interface
        gate.stop()
