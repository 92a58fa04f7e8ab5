"""Storms of first contacts on three nodes behind HAProxy, while something fails."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from harness.balancer import haproxy
from harness.daemon import Daemon
from harness.figures import Figure
from harness.fleet import Fleet
from harness.process import LOOPBACK
from scenarios.rig import FLEET, all_in
from shared.rig import OPEN, NodeRig, accepted_keys

NODES = 3
# The fault comes when this share of the keys is stored, and each node has let a minion in.
SHARE_BEFORE = 0.2
# Long enough for HAProxy to give up on all nodes, and in a trial for them to lose trust.
OUTAGE_SECONDS, SHORTEST_OUTAGE_SECONDS = 8, 1.2


def storm_with(rig: NodeRig, fault: Callable[[list[Daemon]], None]) -> Iterator[Figure]:
    minions, database = rig.scaled(FLEET), rig.server.database()
    # A server that would lose the latest commits in a crash, unless saltgate insists.
    database.sql(f"ALTER DATABASE {database.name} SET synchronous_commit = off")
    settings = {**OPEN, "proxy_protocol_from": [LOOPBACK]}
    with contextlib.ExitStack() as stack:
        # First, so that after an error it is the last to be waited for.
        pool = stack.enter_context(ThreadPoolExecutor())
        nodes = [stack.enter_context(rig.daemon(database, settings)) for _ in range(NODES)]
        fleet = Fleet(
            rig.binaries, stack.enter_context(haproxy(nodes, rig.stores.empty())), minions
        )
        # A trial skips a real minion's pauses. Its few keys would be stored in one go, too.
        trial = ("--retry", "backoff", "--in-flight", minions // 10 + NODES)
        storm = pool.submit(fleet.run, *(("--retry", "salt") if rig.scale == 1 else trial))
        stored, answered = 0, [0]
        while not storm.done() and (stored < SHARE_BEFORE * minions or 0 in answered):
            time.sleep(0.01)
            answered = [node.metric("sign_ins_total", outcome="accepted") for node in nodes]
            stored = max(sum(answered), nodes[0].metric("keys", state="accepted"))
        fault(nodes)
        run = storm.result()
    yield Figure("keys stored before the fault", stored)
    yield Figure("minions in before the fault", sum(answered), target=("under", minions))
    yield all_in(run)
    yield Figure("until the last was in", run.seconds, "s")
    yield Figure("resends", run.retries, target=("at least", 1))
    # A minion that is in does not come again, so a key that was lost stays lost.
    yield Figure("accepted keys", accepted_keys(database), target=("exactly", minions))
    with rig.daemon(database) as strict:
        yield all_in(Fleet(rig.binaries, strict, minions).storm(), "known to a new node")


def node_killed(rig: NodeRig) -> Iterator[Figure]:
    """A storm on three nodes behind HAProxy, while one is killed."""

    def kill_the_busiest(nodes: list[Daemon]) -> None:
        def unanswered(node: Daemon) -> int:
            accepted = node.metric("sign_ins_total", outcome="accepted")
            return node.metric("sign_in_requests_total") - accepted

        os.kill(max(nodes, key=unanswered).pid, signal.SIGKILL)

    return storm_with(rig, kill_the_busiest)


def outage(rig: NodeRig, how: Literal["stop", "crash"]) -> Iterator[Figure]:
    def restart(_: list[Daemon]) -> None:
        rig.server.tell(how)
        time.sleep(max(OUTAGE_SECONDS * rig.scale, SHORTEST_OUTAGE_SECONDS))
        rig.server.tell("start")

    return storm_with(rig, restart)


def restart(rig: NodeRig) -> Iterator[Figure]:
    """The same, while the database shuts down and starts again."""
    return outage(rig, "stop")


def crash(rig: NodeRig) -> Iterator[Figure]:
    """The same, while it stops at once and recovers from its log."""
    return outage(rig, "crash")
