"""A node against a daemon on files, and what nodes ask of the database and learn from it."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from harness.daemon import Daemon
from harness.figures import Figure, ratio
from harness.fleet import Fleet, Run
from harness.process import PATIENCE_SECONDS, BenchError
from harness.wire import ask, run_bounded, sign_in_request
from scenarios.rig import FLEET
from shared.rig import OPEN, NodeRig

WARM_MINIONS, WARM_ROUNDS = 4000, 9
FIRST_ROUNDS = 3
RATES, RATE_SECONDS = (100, 800), 10
CHANGES = 100


def by_turns(rounds: int, files: Callable[[], Run], node: Callable[[], Run]) -> list[list[Run]]:
    """Each round gives a run on files and one on the node. They take turns to go first."""
    orders = (1 if number % 2 else -1 for number in range(rounds))
    return [[side() for side in (files, node)[::order]][::order] for order in orders]


def warm(rig: NodeRig) -> Iterator[Figure]:
    """Known minions whose keys are cached, on files and on a node by turns."""
    minions = rig.scaled(WARM_MINIONS)
    with rig.daemon(None, OPEN) as one, rig.daemon(rig.server.database(), OPEN) as other:
        files, node = (Fleet(rig.binaries, daemon, minions) for daemon in (one, other))
        for fleet in (files, node):
            fleet.enrol()
            fleet.calm()
        rounds = by_turns(WARM_ROUNDS, files.calm, node.calm)
    for place, name in enumerate(("files", "PostgreSQL")):
        seconds = statistics.median(runs[place].seconds for runs in rounds)
        yield Figure(f"sign-ins a second: {name}", ratio(minions, seconds))
    ratios = [ratio(files.seconds, node.seconds) for files, node in rounds]
    yield Figure("rate against files: lowest round", min(ratios), "x")
    yield Figure("rate against files: highest round", max(ratios), "x")
    yield Figure("rate against files: median", statistics.median(ratios), "x", ("at least", 0.9))


def first_contact(rig: NodeRig) -> Iterator[Figure]:
    """New minions all at once, each durable before its reply, by turns."""

    def storm(on_files: bool) -> Run:
        with rig.daemon(None if on_files else rig.server.database(), OPEN) as daemon:
            return Fleet(rig.binaries, daemon, rig.scaled(FLEET)).run("--retry", "salt").complete()

    rounds = by_turns(FIRST_ROUNDS, lambda: storm(True), lambda: storm(False))
    for place, name in enumerate(("files", "PostgreSQL")):
        seconds = statistics.median(runs[place].seconds for runs in rounds)
        yield Figure(f"until the last was in: {name}", seconds, "s")
    ratios = [ratio(node.seconds, files.seconds) for files, node in rounds]
    yield Figure("time against files: highest round", max(ratios), "x")
    yield Figure("time against files: median", statistics.median(ratios), "x", ("at most", 2))


def queries(rig: NodeRig) -> Iterator[Figure]:
    """The statements in the server's log, while a node is idle and at two rates."""
    database, seconds = rig.server.database(), RATE_SECONDS * rig.scale
    database.sql(f"ALTER DATABASE {database.name} SET log_statement = 'all'")
    database.sql(f"ALTER DATABASE {database.name} SET log_parameter_max_length = 0")

    def each_second(node: Daemon, fleet: Fleet | None) -> float:
        def logged() -> int:
            return len(re.findall(r"LOG:  (statement:|execute )", rig.server.log()))

        def requests() -> int:
            return node.metric("sign_in_requests_total")

        with ThreadPoolExecutor() as pool:
            before = requests()
            load = pool.submit(fleet.steady if fleet else time.sleep, seconds)
            # loadgen first makes its keys, and that pause would thin the count.
            while fleet and requests() == before and not load.done():
                time.sleep(0.01)
            count, start = logged(), time.monotonic()
            run = load.result()
            rate = (logged() - count) / (time.monotonic() - start)
        if run:
            run.complete()
        return rate

    with rig.daemon(database, OPEN) as node:
        fleets = [Fleet(rig.binaries, node, rig.scaled(rate * RATE_SECONDS)) for rate in RATES]
        fleets[-1].enrol()
        fleets[-1].calm()
        node.ask("flush_history")
        idle, slow, fast = (each_second(node, fleet) for fleet in (None, *fleets))
    yield Figure("queries a second: idle", idle)
    for rate, measured in zip(RATES, (slow, fast), strict=True):
        yield Figure(f"queries a second: at {rate} warm sign-ins a second", measured)
    # The allowance is for a batch of the history that falls on one side of the count.
    yield Figure("the higher rate against the lower", ratio(fast, slow), "x", ("at most", 1.1))


def spreading(rig: NodeRig) -> Iterator[Figure]:
    """From a command's start on one node until its change is in force on another."""
    database, key = rig.server.database(), (rig.stores.holding(1) / "master.pub").read_text()
    times: dict[str, list[float]] = {"accept": [], "delete": [], "rotate": []}
    # Only `rotate` rotates, so that no other rotation can be taken for it.
    settings = {"rotate_aes_key": False}
    with rig.daemon(database, settings) as here, rig.daemon(database, settings) as there:

        def timed(command: str, observe: Callable[[], object], **fields: object) -> None:
            before, start = observe(), time.perf_counter()
            here.ask(command, **fields)
            while observe() == before:
                if time.perf_counter() > start + PATIENCE_SECONDS:
                    raise BenchError(f"{command} never reached the other node")
            times[command].append(1000 * (time.perf_counter() - start))

        def is_accepted() -> bool:
            return "key" in there.ask("session_key", id="web1")

        def sign_in(name: str) -> None:
            run_bounded(ask(there.port, "tcp", sign_in_request(name, key)))

        def rotations() -> int:
            # A node counts a rotation when it first hands the key out, at the latest.
            sign_in("stays")
            return there.metric("rotations_total")

        here.ask("add", id="stays", public_key=key)
        for _ in range(rig.scaled(CHANGES)):
            # This leaves the pending key in the other node's cache.
            sign_in("web1")
            timed("accept", is_accepted, id="web1")
            timed("delete", is_accepted, id="web1")
            timed("rotate", rotations)
    for command, each in times.items():
        yield Figure(f"{command}: median", statistics.median(each), "ms")
        yield Figure(f"{command}: slowest", max(each), "ms", ("under", 1000))
