"""Traffic from strangers, aimed at the daemon that the scenario itself started."""

import asyncio
import contextlib
import ipaddress
import itertools
import os
from collections.abc import Iterator

from harness.daemon import Daemon, saltgate
from harness.figures import MEGABYTE, Figure
from harness.fleet import Fleet, Run
from harness.process import BenchError
from harness.stores import add_pending_keys, key_files
from harness.wire import (
    HALF_OPENINGS,
    MALFORMED_REQUEST,
    TRANSPORTS,
    Connection,
    ask,
    at_most,
    run_bounded,
    sign_in_request,
)
from scenarios.rig import Rig, all_in

FLOOD_SECONDS = 20
ACCEPTED_PER_SECOND = 200
# The default of max_pending_keys, and how far below it the store starts.
PENDING_CAP = 100_000
PENDING_ROOM = 2000
# Each sends its next unknown key when the last is answered, so the RSA threads never rest.
STRANGERS = 500
JUNK_SENDERS = 20
JUNK_PAUSE_SECONDS = 0.04
HALF_OPEN = 2000
# An overloaded daemon answers with silence.
STRANGER_TIMEOUT_SECONDS = 5

# Several times the slots in the daemon's tables, so that the first batch fills them.
SOURCES = 50_000
FIRST_SOURCE = ipaddress.IPv4Address("127.1.0.0")


async def offer_unknown_keys(port: int, transport: str, ids: Iterator[str], key: str) -> None:
    while True:
        with Connection(transport) as connection, contextlib.suppress(TimeoutError):
            await connection.open(port)
            for minion_id in ids:
                async with asyncio.timeout(STRANGER_TIMEOUT_SECONDS):
                    await connection.exchange(sign_in_request(minion_id, key))


async def send_junk(port: int, transport: str) -> None:
    while True:
        await ask(port, transport, MALFORMED_REQUEST)
        with Connection(transport) as connection:
            await connection.connect(port)
            await connection.send(b"\0" + os.urandom(1000))
            await connection.closed_by_server()
        await asyncio.sleep(JUNK_PAUSE_SECONDS)


async def stay_half_open(port: int, opening: bytes) -> None:
    while True:
        with Connection("tcp") as connection:
            await connection.connect(port)
            await connection.send(opening)
            await connection.closed_by_server()


async def sign_in_during_flood(rig: Rig, fleet: Fleet, seconds: int) -> Run:
    port, key = fleet.server.port, fleet.server.master_pub.read_text()
    ids = (f"stranger-{number}" for number in itertools.count())
    transports, openings = itertools.cycle(TRANSPORTS), itertools.cycle(HALF_OPENINGS)
    senders = [
        *(
            offer_unknown_keys(port, next(transports), ids, key)
            for _ in range(rig.scaled(STRANGERS))
        ),
        *(send_junk(port, next(transports)) for _ in range(rig.scaled(JUNK_SENDERS))),
        *(stay_half_open(port, next(openings)) for _ in range(rig.scaled(HALF_OPEN))),
    ]
    tasks = [asyncio.create_task(sender) for sender in senders]
    try:
        run = await asyncio.to_thread(fleet.steady, seconds)
        # A sender ends only by an error, and a flood that stopped early would prove nothing.
        for task in filter(asyncio.Task.done, tasks):
            raise BenchError(f"the flood broke off: {task.exception()!r}")
        return run
    finally:
        for task in tasks:
            task.cancel()


def flood(rig: Rig) -> Iterator[Figure]:
    """Accepted minions during a flood of unknown keys, junk and half-open connections."""
    seconds, cap = rig.scaled(FLOOD_SECONDS), rig.scaled(PENDING_CAP)
    minions = rig.scaled(FLOOD_SECONDS * ACCEPTED_PER_SECOND)
    state = rig.stores.copy_holding(minions)
    any_key = key_files(state, "accepted")[0].read_text()
    add_pending_keys(state, cap - rig.scaled(PENDING_ROOM), any_key)
    with saltgate(rig.binaries, state, {"max_pending_keys": cap}) as daemon:
        fleet = Fleet(rig.binaries, daemon, minions)
        # With time for loadgen to make its keys and to reach its own timeout.
        run = run_bounded(sign_in_during_flood(rig, fleet, seconds), seconds + 120)
        stored, turned_away, malformed = (
            daemon.metric("sign_ins_total", outcome=outcome)
            for outcome in ("pending", "retry", "malformed")
        )
        unframed = daemon.metric("closed_connections_total", cause="malformed")
        peak = daemon.peak_bytes()
    yield all_in(run)
    yield Figure("p99 for accepted minions", run.p99_seconds * 1000, "ms", ("under", 1000))
    yield Figure("unknown keys stored", stored)
    yield Figure("unknown keys turned away at the cap", turned_away, "", ("at least", 1))
    yield Figure("pending keys on disk", len(key_files(state, "pending")), "", ("at most", cap))
    yield Figure("junk messages", malformed + unframed)
    yield Figure("half-open connections at a time", rig.scaled(HALF_OPEN))
    yield Figure("peak memory", peak / MEGABYTE, "MB")


def resident_after_junk(daemon: Daemon, numbers: range) -> int:
    addresses = (str(FIRST_SOURCE + number) for number in numbers)
    requests = (ask(daemon.port, "tcp", MALFORMED_REQUEST, address) for address in addresses)
    run_bounded(at_most(16, requests), len(numbers) / 1000)
    daemon.wait_for_connections(0)
    return daemon.resident_bytes()


def sources(rig: Rig) -> Iterator[Figure]:
    """Junk from ever new loopback addresses: what is kept of each has a fixed total size."""
    count = rig.scaled(SOURCES)
    with saltgate(rig.binaries, rig.stores.empty()) as daemon:
        filled = resident_after_junk(daemon, range(count))
        growth = resident_after_junk(daemon, range(count, 2 * count)) - filled
        refused = daemon.metric("sign_ins_total", outcome="malformed")
    yield Figure("addresses refused", refused, "", ("exactly", 2 * count))
    yield Figure("memory after the first half", filled / MEGABYTE, "MB")
    # Less than it would take to remember a hash of each.
    yield Figure("memory for each address of the second half", growth / count, "B", ("under", 8))
