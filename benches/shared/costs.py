"""The unit costs that docs/sizing.md works from."""

import random
import statistics
import time
from collections.abc import Iterator

from harness.daemon import Daemon
from harness.figures import Figure, ratio
from harness.fleet import CALM_IN_FLIGHT, Fleet
from harness.postgres import Database
from harness.process import BenchError
from shared.rig import OPEN, NodeRig

MINIONS = 20_000
# These many sign in before memory is counted, which fills the buffers that do not grow.
WARM_UP = 4000
FEW_KEYS, MANY_KEYS = 1000, 1_000_000


def table_bytes(database: Database) -> dict[str, int]:
    """With their indexes."""
    rows = database.sql(
        "SELECT relname, pg_total_relation_size(oid) FROM pg_class"
        " WHERE relnamespace = 'saltgate'::regnamespace AND relkind = 'r' ORDER BY 1"
    )
    return {name: int(size) for name, size in (row.split("|") for row in rows.splitlines())}


def unit_costs(rig: NodeRig) -> Iterator[Figure]:
    """CPU for each kind of sign-in, and bytes for each minion."""
    minions, database = rig.scaled(MINIONS), rig.server.database()

    def cpu(kind: str, node: Daemon) -> Iterator[Figure]:
        fleet = Fleet(rig.binaries, node, minions)
        position = database.sql("SELECT pg_current_wal_insert_lsn()")
        clocks = {"node": node.cpu_seconds, "database": rig.server.cpu_seconds}
        before = {name: clock() for name, clock in clocks.items()}
        known = [] if kind == "first" else fleet.known()
        fleet.run(*known, "--in-flight", CALM_IN_FLIGHT).complete()
        node.ask("flush_history")
        for name, clock in clocks.items():
            spent = clock() - before[name]
            yield Figure(f"a {kind} sign-in: CPU of the {name}", round(1e6 * spent / minions), "µs")
        written = int(database.sql(f"SELECT pg_current_wal_insert_lsn() - '{position}'"))
        yield Figure(f"a {kind} sign-in: write-ahead log", written // minions, "B")

    with rig.daemon(database, OPEN) as node:
        empty = table_bytes(database)
        yield from cpu("first", node)
    with rig.daemon(database) as node:
        yield from cpu("cold", node)
        yield from cpu("warm", node)
        lost = node.metric("history_dropped_total")
        yield Figure("sign-ins that the history lost", lost, target=("exactly", 0))
    for table, size in table_bytes(database).items():
        if each := (size - empty[table]) // minions:
            yield Figure(f"for each minion, after all three: table {table}", each, "B")
    with rig.daemon(database) as node:
        yield Figure("memory of a node at its start", node.resident_bytes() / 1e6, "MB")
        resident = []
        for count in (rig.scaled(WARM_UP), minions):
            Fleet(rig.binaries, node, count).calm()
            node.ask("flush_history")
            resident.append(node.resident_bytes())
    each = (resident[1] - resident[0]) // (minions - rig.scaled(WARM_UP))
    yield Figure("memory of a node for each cached key", each, "B")


def cold_lookups(rig: NodeRig) -> Iterator[Figure]:
    """One key that is not cached, among few and among many."""
    sizes = rig.scaled(FEW_KEYS), rig.scaled(MANY_KEYS)
    key = (rig.stores.holding(1) / "master.pub").read_text()
    databases = [rig.server.database() for _ in sizes]
    for database, size in zip(databases, sizes, strict=True):
        with rig.daemon(database):
            pass
        database.sql(
            "INSERT INTO saltgate.keys (id, state, pem)"
            f" SELECT 'web-' || n || '.example.com', 'accepted', '{key}'"
            f" FROM generate_series(0, {size - 1}) n"
        )
        database.sql("VACUUM ANALYZE")
    rig.server.sql("CHECKPOINT")
    each = table_bytes(databases[1])["keys"] // sizes[1]
    yield Figure(f"for each of {sizes[1]:,} keys: table keys", each, "B")

    def lookup(node: Daemon, number: int) -> float:
        start = time.perf_counter()
        if "key" not in node.ask("session_key", id=f"web-{number}.example.com"):
            raise BenchError("a stored key was not found")
        return time.perf_counter() - start

    chosen = (random.Random(1).sample(range(size), sizes[0]) for size in sizes)
    with rig.daemon(databases[0]) as small, rig.daemon(databases[1]) as large:
        turns = [
            (lookup(small, one), lookup(large, other), lookup(large, other))
            for one, other in zip(*chosen, strict=True)
        ]
    few, many, cached = (statistics.median(times) for times in zip(*turns, strict=True))
    yield Figure("a session key by the control socket, cached", round(1e6 * cached), "µs")
    for size, seconds in zip(sizes, (few, many), strict=True):
        yield Figure(f"the same, not cached, among {size:,}", round(1e6 * seconds), "µs")
    yield Figure("many against few", ratio(many, few), "x", ("at most", 2))
