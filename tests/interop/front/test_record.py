"""The audit log and the history, with a real minion, a real master and its own salt-key."""

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from support.gate import BINARY
from support.minion import TOLD_TO_WAIT
from support.network import Host
from support.releases import RELEASES, each_release, slow_unless
from support.site import Site, edit_settings

# Each holds its connections for two minutes at most.
LISTEN = """import socket, time
server = socket.create_server(("", 4516))
print("ready", flush=True)
time.sleep(120)"""
CONNECT = """import socket, time
client = socket.create_connection(("10.1.0.1", 4516))
print("ready", flush=True)
time.sleep(120)"""


@pytest.mark.parametrize(
    "release", [pytest.param(each, marks=slow_unless(each == RELEASES[0])) for each in RELEASES]
)
def test_a_minions_life_is_on_record(make_site, release):
    site = make_site(release).start()
    front, minion = site.front, site.minion()

    def why():
        return json.loads(front.command("why", minion.id, "--json").stdout)

    def await_change(source, target, by):
        def logged():
            lines = map(json.loads, front.command("audit", "--json", minion.id).stdout.splitlines())
            return (source, target, by, finger) in [
                (line["from"], line["to"], line["by"], line["fingerprint"]) for line in lines
            ]

        front.wait_until(f"a line from {source} to {target}", logged)

    minion.start().wait_for_log(TOLD_TO_WAIT)
    finger = why()["fingerprint"]
    assert [finding["diagnosis"] for finding in why()["findings"]] == ["pending"]
    await_change(None, "pending", "minion")

    site.master.key("-a", minion.id, "-y")
    await_change("pending", "accepted", "outside")
    site.wait_for_start(minion)
    assert [finding["diagnosis"] for finding in why()["findings"]] == ["signed_in"]
    assert {"accepted", "request"} <= {row["outcome"] for row in why()["sign_ins"]}
    [listed] = json.loads(front.command("minions", "--json").stdout)
    assert (listed["address"], listed["transport"], listed["version"]) == ("127.0.0.1", "zeromq", 3)

    minion.stop()
    site.master.key("-d", minion.id, "-y")
    await_change("accepted", None, "outside")
    front.wait_until("the rotation", lambda: "cause=master" in front.command("audit").stdout)


@each_release("3006.30", "3008.7")
def test_a_reused_id_gets_a_new_session_key_where_workers_notice(
    make_site: Callable[..., Site], release: str
) -> None:
    site = make_site(release).start()
    minion = site.admit(site.minion())
    session = site.root / "cache/sessions" / minion.id
    # Each worker gets the first holder's session key into its memory.
    assert all(site.call(minion, "test.ping") for _ in range(4))
    first = session.read_text()

    minion.stop()
    site.master.key("-d", minion.id, "-y")
    site.front.wait_until(
        "the rotation", lambda: "cause=master" in site.front.command("audit").stdout
    )
    successor = site.minion("successor")
    successor.id = minion.id
    edit_settings(site.root / "successor/minion", id=minion.id)
    successor.start().wait_for_log(TOLD_TO_WAIT)
    site.master.key("-a", minion.id, "-y")
    site.reach(successor)
    sign_ins = site.front.sign_ins("accepted")
    assert all(site.call(successor, "test.ping") for _ in range(4))
    assert site.front.sign_ins("accepted") == sign_ins, "a worker refused the session key"
    assert (session.read_text() == first) == release.startswith("3006")
    site.assert_saltgate_answered()


@each_release("3008.7")
def test_a_return_outlives_the_master_and_a_kill_of_saltgate(
    make_site: Callable[..., Site], release: str
) -> None:
    site = make_site(release).start()
    minion, go = site.admit(site.minion()), site.root / "go"
    job = f"touch {go}.begun; timeout 120 sh -c 'until [ -e {go} ]; do sleep 0.1; done'; echo late"
    jid = site.publish(minion.id, "cmd.run", job)
    minion.wait_until("the job", go.with_suffix(".begun").exists)
    # Some minions send no return while the publish port is closed, so the master hangs first.
    os.killpg(site.master.process.pid, signal.SIGSTOP)
    go.touch()
    site.front.wait_until("the spool", (site.root / "var/lib/saltgate/returns.spool").exists)
    minion.stop()
    site.front.process.kill()
    site.front.stop()
    site.master.stop()
    site.bus.close()

    site.start_master()
    site.front.start()
    [event] = site.front.wait_until("the return", lambda: site.returns(jid, minion))
    assert event["return"] == "late"


@pytest.mark.slow
def test_time_in_which_another_host_reaches_the_master_directly_is_not_watched(
    owned: Callable[..., Any], tmp_path: Path
) -> None:
    server = owned(Host())
    outside = owned(Host(beside=server))
    server.link(outside, 1)
    settings = {"root_dir": str(tmp_path), "user": "root", "ret_port": 4516, "transport": "tcp"}
    (tmp_path / "master").write_text(json.dumps(settings))
    for folder in ("etc/salt/pki/master", "var/cache/salt/master"):
        (tmp_path / folder).mkdir(parents=True)
    place = ("--salt-config", tmp_path)

    def start(host: Host, name: str, until: str, *command: object) -> Any:
        daemon = owned(host.start(tmp_path / f"{name}.log", *command))
        daemon.wait_for_log(until)
        return daemon

    def is_watching() -> bool:
        export = json.loads(server.run(BINARY, "prune", "--export", *place).stdout)
        return any(end > start for start, end in export["watched"][-1:])

    start(server, "master", "ready", sys.executable, "-c", LISTEN)
    stranger = start(outside, "stranger", "ready", sys.executable, "-c", CONNECT)
    gate = start(server, "gate", "reach the master directly", BINARY, "serve", *place)
    assert not any(is_watching() for _ in range(10))
    stranger.stop()
    gate.wait_until("a watch", is_watching)
