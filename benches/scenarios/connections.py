"""Connections that are open and do nothing."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from harness.daemon import Daemon, saltgate
from harness.figures import Figure
from harness.fleet import Fleet
from harness.stores import key_files
from harness.wire import (
    HALF_OPENINGS,
    TRANSPORTS,
    Connection,
    at_most,
    run_bounded,
    sign_in_request,
)
from scenarios.rig import FLEET, Rig, all_in

# Of a limit on descriptors, the daemon keeps this many for its files.
RESERVED_DESCRIPTORS = 128
SEATS = 896
# The default of limits.stall_seconds.
STALL_SECONDS = 10
IDLE_CONNECTIONS = 5000
WARM_UP_CONNECTIONS = 100


async def open_in_order(connections: list[Connection], port: int) -> None:
    for connection in connections:
        await connection.open(port)


def descriptors(rig: Rig) -> Iterator[Figure]:
    """A storm while idle connections hold every descriptor."""
    minions = rig.scaled(FLEET)
    # The daemon shrinks its reserve under a very low limit, so this one is not scaled to nothing.
    limit = RESERVED_DESCRIPTORS + max(rig.scaled(SEATS), RESERVED_DESCRIPTORS)
    state = rig.stores.holding(minions)
    with (
        saltgate(rig.binaries, state, descriptor_limit=limit) as daemon,
        contextlib.ExitStack() as stack,
    ):
        seats = daemon.metric("max_connections")
        idle = [stack.enter_context(Connection("zeromq")) for _ in range(seats)]
        run_bounded(open_in_order(idle, daemon.port))
        daemon.wait_for_connections(seats)
        yield Figure("descriptor limit", limit)
        yield Figure("idle connections", seats)

        # A few minions first: a storm closes them all, which would not show the order.
        Fleet(rig.binaries, daemon, min(minions, seats // 4)).storm().complete()
        closed = [connection.is_closed() for connection in idle]
        yield Figure("closed to let a few minions in", sum(closed), "", ("at least", 1))
        yield Figure("closed ahead of an older one", sum(closed[sum(closed) :]), "", ("exactly", 0))

        refill = [stack.enter_context(Connection("zeromq")) for _ in range(sum(closed))]
        run_bounded(open_in_order(refill, daemon.port))
        run = Fleet(rig.binaries, daemon, minions).storm()
    yield all_in(run)
    yield Figure("until the last was in", run.seconds, "s")
    yield Figure("resends", run.retries)


async def longest_half_opening(port: int) -> float:
    async def stall(opening: bytes) -> None:
        with Connection("tcp") as connection:
            await connection.connect(port)
            await connection.send(opening)
            await connection.closed_by_server()

    started = time.monotonic()
    await asyncio.gather(*map(stall, HALF_OPENINGS))
    return time.monotonic() - started


def slow_openings(rig: Rig) -> Iterator[Figure]:
    """A silent connection, and one that stops half-way on each transport."""
    stall = rig.scaled(STALL_SECONDS)
    with saltgate(rig.binaries, rig.stores.empty(), {"limits.stall_seconds": stall}) as daemon:
        seconds = run_bounded(longest_half_opening(daemon.port), stall)
        daemon.wait_for_connections(0)
        closed = daemon.metric("closed_connections_total", cause="slow")
    yield Figure("closed as slow", closed, "", ("exactly", len(HALF_OPENINGS)))
    yield Figure("until the last was closed", seconds, "s", ("under", stall + 1))


def resident_after_sign_ins(daemon: Daemon, connections: list[Connection], request: bytes) -> int:
    async def sign_in(connection: Connection) -> None:
        await connection.open(daemon.port)
        await connection.exchange(request)

    before = daemon.metric("connections")
    run_bounded(at_most(8, map(sign_in, connections)))
    daemon.wait_for_connections(before + len(connections))
    return daemon.resident_bytes()


def idle_memory(rig: Rig) -> Iterator[Figure]:
    """Process memory for each connection that stays open after its sign-in."""
    count, warm_up = rig.scaled(IDLE_CONNECTIONS), rig.scaled(WARM_UP_CONNECTIONS)
    state = rig.stores.holding(rig.scaled(FLEET))
    # One minion on every connection, so that the key cache is not counted.
    key_file = key_files(state, "accepted")[0]
    request = sign_in_request(key_file.name, key_file.read_text())
    for transport in TRANSPORTS:
        with saltgate(rig.binaries, state) as daemon, contextlib.ExitStack() as stack:
            held = [stack.enter_context(Connection(transport)) for _ in range(warm_up + count)]
            before = resident_after_sign_ins(daemon, held[:warm_up], request)
            growth = resident_after_sign_ins(daemon, held[warm_up:], request) - before
            accepted = daemon.metric("sign_ins_total", outcome="accepted") - warm_up
        yield Figure(f"{transport}: minions signed in", accepted, "", ("exactly", count))
        yield Figure(f"{transport}: memory for each", growth / count / 1000, "KB", ("under", 8))
