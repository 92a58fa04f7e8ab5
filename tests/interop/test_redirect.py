"""`saltgate redirect` with real nftables, between network namespaces."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest

from support.gate import BINARY
from support.master import write_salt_config
from support.network import Host
from support.process import PATIENCE, REPOSITORY, Daemon
from support.releases import program
from support.site import edit_settings

STAND_IN = [sys.executable, "-I", REPOSITORY / "tests/interop/support/stand_in.py"]
# The server's addresses, as the hosts inside and outside the redirected subnets see them.
INSIDE, OUTSIDE = ("10.1.0.1", "fd00:1::1"), ("10.2.0.1", "fd00:2::1")
SUBNETS = ("10.1.0.0/24", "fd00:1::/64")


class Site:
    """A server, one host in the redirected subnets, and one outside them."""

    def __init__(self, owned, folder):
        self.owned, self.folder, self.logs = owned, folder, 0
        self.server = owned(Host())
        self.inside, self.outside = (owned(Host(beside=self.server)) for _ in range(2))
        self.server.link(self.inside, 1)
        self.server.link(self.outside, 2)

    def start(self, host, *command, until=""):
        self.logs += 1
        daemon = self.owned(host.start(self.folder / f"{self.logs}.log", *command))
        daemon.wait_for_log(until)
        return daemon

    def stand_in(self, host, port=4506):
        return self.start(host, *STAND_IN, "serve", port, until="listening")

    def gate(self, listen, *flags):
        (config := self.folder / "saltgate.toml").touch()
        flags = ["--config", config, "--state-dir", self.folder / "state", *flags]
        serve = [BINARY, "serve", "--listen", listen, "--log-level", "debug", *flags]
        return self.start(self.server, *serve, until="listening")

    def redirect(self, to, subnets=SUBNETS, until="installed"):
        flags = ["--port", 4506, "--to", to, "--subnet", *subnets]
        return self.start(self.server, BINARY, "redirect", *flags, until=until)

    def tables(self):
        return self.server.run("nft", "list", "tables").stdout.splitlines()


def reached(host, *addresses):
    return {host.run(*STAND_IN, "ask", address, 4506).stdout.strip() for address in addresses}


def wait_to_reach(witness, whom, host, *addresses):
    witness.wait_until(f"{whom} answer", lambda: reached(host, *addresses) == {whom})


@pytest.fixture
def site(owned, tmp_path):
    return Site(owned, tmp_path)


def test_the_subnets_reach_saltgate_only_while_both_processes_live(site):
    master = site.stand_in(site.server)
    # Overlapping and adjacent subnets, which nftables is particular about.
    subnets = [*SUBNETS, "10.1.0.2", "10.1.1.0/25"]
    redirect = site.redirect("[::]:4507", subnets, until="no lease")
    assert reached(site.inside, *INSIDE) == {"master"}

    gate = site.gate("[::]:4507")
    wait_to_reach(redirect, "saltgate", site.inside, *INSIDE)
    assert reached(site.outside, *OUTSIDE, *INSIDE) == {"master"}
    assert reached(site.server, *INSIDE) == {"master"}
    for source in ("10.1.0.2", "fd00:1::2"):
        gate.wait_for_log(f"address={source}")

    # A daemon that hangs still has its port open.
    client = site.start(site.inside, *STAND_IN, "hold", INSIDE[0], 4506, "quick", until="connected")
    gate.process.send_signal(signal.SIGSTOP)
    redirect.wait_for_log("does not answer")
    master.wait_until("the lease end", lambda: "expires" not in ruleset(site))
    assert reached(site.inside, *INSIDE) == {"master"}
    client.wait_for_log("ended")
    gate.process.send_signal(signal.SIGCONT)
    wait_to_reach(redirect, "saltgate", site.inside, *INSIDE)

    redirect.stop()
    wait_to_reach(master, "master", site.inside, *INSIDE)
    assert site.tables() == ["table inet saltgate_4506"]
    redirect = site.redirect("[::]:4507")
    wait_to_reach(redirect, "saltgate", site.inside, *INSIDE)

    gate.stop()
    wait_to_reach(redirect, "master", site.inside, *INSIDE)


def test_doctor_reports_the_lease_and_never_advises_closing_the_minions_port(site, tmp_path):
    def findings():
        flags = ["--salt-config", etc, "--state-dir", tmp_path / "state", "--json"]
        done = site.server.run(BINARY, "doctor", *flags, check=False)
        return {it["check"]: it for it in json.loads(done.stdout)["findings"]}

    (etc := tmp_path / "etc").mkdir()
    write_salt_config(etc / "master", user="root")
    site.server.run(BINARY, "salt-setup", "--salt-config", etc, "-y")
    site.stand_in(site.server)
    gate = site.gate("0.0.0.0:4507", "--salt-config", etc)
    assert site.tables() == []
    assert "is not running for port 4506" in findings()["front_port"]["what"]

    redirect = site.redirect("0.0.0.0:4507", SUBNETS[:1], until="redirecting")
    found = findings()
    assert "has its lease" in found["front_port"]["what"]
    assert (found["back_port"]["level"], found["back_port"]["remedy"]) == ("ok", None)
    gate.stop()
    redirect.wait_until("no lease", lambda: "no lease" in findings()["front_port"]["what"])


def ruleset(site):
    return site.server.run("nft", "list", "ruleset").stdout


@pytest.mark.parametrize(
    ("to", "subnet", "address"),
    [("10.2.0.1:4507", "0.0.0.0/0", INSIDE[0]), ("[fd00:2::1]:4507", "::/0", INSIDE[1])],
)
def test_it_outlasts_a_flush_and_leaves_nothing_behind(site, to, subnet, address):
    site.stand_in(site.server)
    gate = site.gate(to)
    before = gate.log()
    redirect = site.redirect(to, [subnet], until="redirecting")
    site.server.run("nft", "flush ruleset; add table inet theirs")
    redirect.wait_for_log("installed again")
    assert gate.log() == before, "probes are not logged"
    wait_to_reach(redirect, "saltgate", site.inside, address)

    second = site.server.run(BINARY, "redirect", "--to", to, "--subnet", subnet, check=False)
    assert second.returncode == 1
    assert "stop the other" in second.stderr

    redirect.process.terminate()
    assert redirect.process.wait(PATIENCE) == 0
    assert site.tables() == ["table inet theirs"]
    assert reached(site.inside, address) == {"master"}


def test_idle_connections_are_brought_over_and_all_others_are_left_alone(site):
    def connect(host, address, request):
        return site.start(host, *STAND_IN, "hold", address, 4506, request, until="connected")

    site.stand_in(site.server)
    site.stand_in(site.outside)
    site.server.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    site.gate("[::]:4507")
    kept = [
        connect(site.inside, INSIDE[0], "slow"),
        connect(site.inside, "10.2.0.2", "quick"),
        connect(site.outside, OUTSIDE[0], "quick"),
        connect(site.server, INSIDE[0], "quick"),
    ]
    idle = [connect(site.inside, address, "quick") for address in INSIDE]
    site.redirect("[::]:4507")
    for client in idle:
        client.wait_for_log("ended")
    assert ["ended" in client.log() for client in kept] == [False] * len(kept)
    assert reached(site.inside, "10.2.0.2") == {"master"}
    assert reached(site.inside, *INSIDE) == {"saltgate"}


def test_the_hosts_firewall_judges_a_redirected_minion_as_it_did_before(site):
    site.stand_in(site.server)
    site.gate("[::]:4507")
    rules = (
        "iif lo accept; meta l4proto ipv6-icmp accept; iifname link1 tcp dport 4506 accept; "
        "iifname link2 tcp dport 4507 accept; reject with tcp reset"
    )
    chain = f"chain input {{ type filter hook input priority 0; {rules}; }}"
    site.server.run("nft", f"table inet theirs {{ {chain}; }}")
    redirect = site.redirect("[::]:4507", ["0.0.0.0/0", "::/0"])
    wait_to_reach(redirect, "saltgate", site.inside, *INSIDE)
    assert reached(site.outside, *OUTSIDE) == {"nobody"}


class Guarded:
    """A master that accepts every key, behind a saltgate that rejects some."""

    def __init__(self, site: Site) -> None:
        self.site, self.etc, self.config = site, site.folder / "etc", site.folder / "saltgate.toml"
        self.etc.mkdir()
        write_salt_config(self.etc / "master", user="root", auto_accept=True)
        self.config.write_text("[[rule]]\nid = 'test-*'\naction = 'reject'\n")
        self.flags = ("--salt-config", self.etc, "--config", self.config)
        self.run("salt-setup", "-y")
        self.master = site.stand_in(site.server)

    def run(self, *words: object) -> subprocess.CompletedProcess[str]:
        return self.site.server.run(BINARY, *words, *self.flags, check=False)

    def start(self, *words: object, until: str) -> Daemon:
        return self.site.start(self.site.server, BINARY, *words, *self.flags, until=until)

    def reached(self) -> set[str]:
        return reached(self.site.inside, INSIDE[0])

    def wait_for(self, whom: str) -> None:
        wait_to_reach(self.master, whom, self.site.inside, INSIDE[0])


def test_a_lapse_holds_the_port_closed_while_the_master_would_go_round_a_rule(site):
    host = Guarded(site)
    # As at boot, before saltgate has ever answered.
    redirect = host.start("redirect", until="held closed")
    assert host.reached() == {"nobody"}
    assert reached(site.server, INSIDE[0]) == {"master"}
    said = host.run("doctor").stdout
    assert re.search("PROBLEM +front_port .* held closed", said), said
    assert "its auto_accept" in said
    assert "move those accepts into saltgate" in said

    gate = host.start("serve", until="listening")
    host.wait_for("saltgate")
    shown = "active on port 4506; if it lapses, the port is held closed"
    gate.wait_until("the lease", lambda: shown in host.run("status").stdout)
    gate.stop()
    redirect.wait_until("the lapse", lambda: "expires" not in ruleset(site))
    assert host.reached() == {"nobody"}
    site.server.run("nft", "flush ruleset")
    host.wait_for("nobody")

    edit_settings(host.etc / "master", auto_accept=False)
    host.wait_for("master")


def test_a_closed_port_outlasts_the_redirect_until_it_is_opened_on_purpose(site):
    host = Guarded(site)
    gate = host.start("serve", "--metrics-listen", "127.0.0.1:9506", until="listening")
    # Without the files, only the daemon can have said that the port must close.
    redirect = site.redirect("0.0.0.0:4507", SUBNETS[:1], until="lapse_closes_port=true")
    redirect.process.terminate()
    assert redirect.process.wait(PATIENCE) == 0
    assert (host.reached(), reached(site.outside, OUTSIDE[0])) == ({"nobody"}, {"master"})
    assert "`saltgate redirect` is not running" in host.run("status").stdout
    scrape = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:9506/metrics').read())"
    assert "saltgate_lease_lost 1" in site.server.run(sys.executable, "-c", scrape).stdout
    assert "so the port is held closed" in host.run("doctor").stdout
    gate.stop()
    site.redirect("0.0.0.0:4507", SUBNETS[:1], until="held closed").stop()

    for words in (["redirect", "--remove"], ["salt-setup", "--undo", "-y"]):
        host.start("redirect", until="held closed").stop()
        assert host.reached() == {"nobody"}
        host.run(*words)
        assert (host.reached(), site.tables()) == ({"master"}, [])


def let_the_files_be_read() -> None:
    """For a change that must have no effect yet, so that there is nothing to wait for."""
    time.sleep(2.5)


@pytest.mark.slow
def test_the_redirect_ends_only_once_the_master_has_left_the_port(site):
    host = Guarded(site)
    redirect = host.start("redirect", until="held closed")
    host.run("salt-setup", "--master-port", 4516, "-y")
    let_the_files_be_read()
    assert host.reached() == {"nobody"}
    host.master.stop()
    assert redirect.process.wait(PATIENCE) == 0
    assert "table inet saltgate_4506" not in site.tables()
    # As at boot, when saltgate's socket has the port and the master has yet to start.
    site.stand_in(site.server)
    assert "Nothing to redirect" in host.run("redirect").stdout


def test_a_reactor_that_hears_of_sign_ins_counts_as_an_accept(site):
    host = Guarded(site)
    for name, tag in [("auth", "salt/auth"), ("job", "salt/job/*")]:
        (site.folder / name).write_text(f"---\r\n# Ours\r\n- '{tag}':\r\n  - /a.sls\r\n")
    for reactor, engines, closes in [
        ([{"salt/job/*": ["/a.sls"]}, {"salt/a*": ["/a.sls"]}], [], True),
        ([{"salt/job/*": ["/a.sls"]}], [{"reactor": {}}], False),
        ([], [{"reactor": {}}], True),
        ([], [], False),
        (site.folder / "auth", [], True),
        (site.folder / "job", [], False),
        (site.folder / "missing", [], True),
    ]:
        edit_settings(host.etc / "master", auto_accept=False, reactor=reactor, engines=engines)
        # salt-setup's drop-in repeats the list of engines.
        advice = host.run("salt-setup", "-y").stdout
        said = host.run("redirect", "--dry-run").stdout
        assert ("reject with" in said, "add table" in said) == (closes, True), (reactor, advice)
    assert "out of the tags of the master's reactor" in host.run("doctor").stdout


def test_the_redirect_follows_the_addresses_of_the_master_and_of_saltgate(site):
    host = Guarded(site)
    edit_settings(host.etc / "master", interface=OUTSIDE[0])
    redirect = host.start("redirect", until="held closed")
    edit_settings(host.etc / "master", interface=INSIDE[0])
    host.config.write_text("listen = ['0.0.0.0:4600']\n" + host.config.read_text())
    redirect.wait_for_log("127.0.0.1:4600")
    assert host.reached() == {"nobody"}
    host.start("serve", until="listening")
    host.wait_for("saltgate")


@pytest.mark.parametrize("fault", [{"transport": "none"}, {"interface": OUTSIDE[1]}])
def test_a_redirect_that_cannot_start_closes_the_port_only_for_a_conflict(site, fault):
    host = Guarded(site)
    edit_settings(host.etc / "master", **fault)
    rule, listen = host.config.read_text(), f"listen = ['{INSIDE[0]}:4507']\n"
    host.config.write_text(listen)
    assert (host.run("redirect").returncode, site.tables()) == (1, [])
    host.config.write_text(listen + rule)
    assert (host.run("redirect", "--dry-run").returncode, site.tables()) == (1, [])
    assert "is held closed" in host.run("redirect").stderr
    assert reached(site.inside, *INSIDE) == {"nobody"}
    host.run("redirect", "--remove")
    assert host.reached() == {"master"}


@pytest.mark.parametrize(
    "whom", ["nobody", pytest.param("master", marks=pytest.mark.slow)], ids=["rule", "pass"]
)
def test_a_change_made_while_saltgate_answers_counts_once_it_stops(site, whom):
    host = Guarded(site)
    rule = host.config.read_text()
    before, after = ("", rule) if whom == "nobody" else (rule, "mode = 'pass'\n" + rule)
    host.config.write_text(before)
    gate = host.start("serve", until="listening")
    redirect = host.start("redirect", until="redirecting")
    host.config.write_text(after)
    let_the_files_be_read()
    gate.stop()
    redirect.wait_for_log("no lease")
    assert host.reached() == {whom}


def test_the_mode_of_the_running_daemon_outranks_its_file(site):
    host = Guarded(site)
    gate = host.start("serve", "--mode", "shadow", until="listening")
    host.start("redirect", until="lapse_closes_port=false")
    gate.stop()
    host.wait_for("master")


def test_there_is_no_lease_unless_minions_would_reach_saltgate(site):
    site.stand_in(site.server)
    site.gate("127.0.0.1:4507")
    redirect = site.redirect("127.0.0.1:4507", until="listens on loopback")
    assert reached(site.inside, *INSIDE) == {"master"}
    redirect.stop()

    site.stand_in(site.server, 4508)
    site.redirect("0.0.0.0:4508", until="does not answer")
    assert "expires" not in ruleset(site)


def test_without_nft_or_the_right_to_use_it_the_remedy_is_named(site, tmp_path):
    redirect = [BINARY, "redirect", "--to", "0.0.0.0:4507", "--subnet", SUBNETS[0]]
    for wrapper, remedy in [
        (["env", f"PATH={tmp_path}"], "install nftables"),
        (["setpriv", "--bounding-set=-net_admin"], "run this as root"),
    ]:
        done = site.server.run(*wrapper, *redirect, check=False)
        assert done.returncode == 1
        assert remedy in done.stderr
    assert site.tables() == []


@pytest.mark.slow
@pytest.mark.parametrize(("release", "transport"), [("3007.17", "zeromq"), ("3008.7", "tcp")])
def test_real_minions_carry_on_with_the_master_when_saltgate_dies_and_then_come_back(
    site, tmp_path_factory, release, transport
):
    def configure(kind, **settings):
        folder = tmp_path_factory.mktemp(kind)
        write_salt_config(folder / kind, user="root", transport=transport, **settings)
        return folder

    def pinged():
        salt = [program(release, "salt"), "-c", etc, "-t", 10, "--out=json", "--static"]
        said = site.server.run(*salt, "*", "test.ping", check=False).stdout
        answers = json.loads(said) if said.startswith("{") else {}
        return {minion for minion, answer in answers.items() if answer is True}

    def minions_connected_to(port):
        sockets = site.server.run("cat", "/proc/net/tcp").stdout.splitlines()[1:]
        ends = (line.split()[1:4] for line in sockets)
        peers = {peer[:8] for ours, peer, state in ends if (ours[9:], state) == (f"{port:X}", "01")}
        names = {"inside": bytes([10, 1, 0, 2]), "outside": bytes([10, 2, 0, 2])}
        return {n for n, ip in names.items() if f"{int.from_bytes(ip, sys.byteorder):08X}" in peers}

    etc = configure("master", id="testmaster", worker_threads=2, auto_accept=True)
    site.server.run(BINARY, "salt-setup", "--salt-config", etc, "-y")
    master = site.start(site.server, program(release, "salt-master"), "-c", etc)
    gate = site.gate("0.0.0.0:4507", "--salt-config", etc)
    gate.wait_for_log("answering sign-ins")
    site.redirect("0.0.0.0:4507", SUBNETS[:1], until="redirecting")
    for name, host, address in [
        ("inside", site.inside, INSIDE[0]),
        ("outside", site.outside, OUTSIDE[0]),
    ]:
        folder = configure("minion", id=name, master=address, acceptance_wait_time=1)
        site.start(host, program(release, "salt-minion"), "-c", folder)

    master.wait_until("both minions answer", lambda: pinged() == {"inside", "outside"})
    sign_ins = [line for line in gate.log().splitlines() if "outcome=" in line]
    assert sign_ins
    assert all("address=10.1.0.2" in line for line in sign_ins)
    assert minions_connected_to(4507) == {"inside"}

    gate.stop()
    # One job, which `salt` waits 10 s for.
    assert pinged() == {"inside", "outside"}
    assert minions_connected_to(4506) == {"inside", "outside"}

    site.gate("0.0.0.0:4507", "--salt-config", etc).wait_for_log("answering sign-ins")
    master.wait_until("its return", lambda: minions_connected_to(4506) == {"outside"})
    assert pinged() == {"inside", "outside"}
    assert minions_connected_to(4507) == {"inside"}
