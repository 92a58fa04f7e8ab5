#!/usr/bin/env python3
"""Measure stock masters that share a PostgreSQL, and print each figure beside its target.

It starts its own masters and PostgreSQL on loopback. All state is kept under TMPDIR, which should
be on a real disk, with a short path. The exit status is 0 if all targets are met, 1 if not, and 2
after an error.
"""

import contextlib
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from beside.master import Master, master, write_settings
from beside.rig import RELEASE
from harness.daemon import serving
from harness.figures import MEGABYTE, Figure, ratio, show
from harness.fleet import Fleet, Run
from harness.options import parse_scenarios, scenario_parser
from harness.postgres import Database, postgres
from harness.process import (
    PATIENCE_SECONDS,
    REPOSITORY,
    BenchError,
    build_release,
    free_port,
    output_of,
    run_command,
    wait_until,
)
from harness.stores import Stores, key_files
from shared.rig import NodeRig, accepted_keys
from shared.speed import by_turns

WARM_MINIONS, WARM_ROUNDS = 10_000, 5
MIRRORED_KEYS = 100_000
CHANGES = 100
# Other digits in the middle of the modulus make another key, to which nobody has the secret.
MANY_KEYS = """INSERT INTO saltgate.keys (id, state, pem)
    SELECT 'web' || n || '.example.com', 'accepted',
        convert_to(overlay('{pem}' placing md5(n::text) from 100), 'UTF8')
    FROM generate_series(1, {count}) AS n"""


@dataclass
class MastersRig(NodeRig):
    folder: Path

    def __post_init__(self) -> None:
        self.venv = Path(output_of([REPOSITORY / "tests/interop/install", RELEASE]).strip())
        self.folders = (self.folder / f"m{number}" for number in itertools.count())

    def master(self, database: Database | None) -> contextlib.AbstractContextManager[Master]:
        """Each has the same master key."""
        key_from, store = self.stores.holding(1), database.url if database else None
        # The events of one storm go out for minutes, and the next storm would pay for them.
        folder = next(self.folders)
        return master(
            self.binaries, self.venv, folder, key_from=key_from, store=store, auth_events=False
        )

    def public_key(self) -> str:
        return (self.stores.holding(1) / "master.pub").read_text()


def warm(rig: MastersRig) -> Iterator[Figure]:
    """Accepted minions sign in, in front of a master on files and of one on the database."""
    minions, database = rig.scaled(WARM_MINIONS), rig.server.database()
    keys = key_files(rig.stores.holding(minions), "accepted")
    with rig.master(None) as on_files, rig.master(database) as shared:

        def calm(server: Master) -> Run:
            return Fleet(rig.binaries, server.gate, minions).calm()

        for server in (on_files, shared):
            server.accept(keys)
        wait_until("the keys to reach the database", lambda: accepted_keys(database) == minions)
        rounds = by_turns(WARM_ROUNDS + 1, lambda: calm(on_files), lambda: calm(shared))[1:]
    for place, name in enumerate(("files", "PostgreSQL")):
        seconds = statistics.median(runs[place].seconds for runs in rounds)
        yield Figure(f"sign-ins a second: {name}", ratio(minions, seconds))
    ratios = [ratio(files.seconds, mirror.seconds) for files, mirror in rounds]
    yield Figure("rate against files: lowest round", min(ratios), "x")
    yield Figure("rate against files: highest round", max(ratios), "x")
    yield Figure("rate against files: median", statistics.median(ratios), "x", ("at least", 0.9))


def fill(rig: MastersRig) -> Iterator[Figure]:
    """A new master gets all the keys. Then its saltgate starts again, and has missed a deletion."""
    count, database, etc = rig.scaled(MIRRORED_KEYS), rig.server.database(), next(rig.folders)
    write_settings(etc / "master", id="new", ret_port=free_port())
    (etc / "cache").mkdir()
    shutil.copy(rig.stores.holding(1) / "master.pub", etc / "pki")
    flags, accepted = ("--salt-config", etc, "--store", database.url), etc / "pki/minions"
    output_of([rig.binaries / "saltgate", "store", "move-in", *flags])
    database.sql(MANY_KEYS.format(pem=rig.public_key(), count=count))
    # The ids are mirrored in their order.
    last = accepted / database.sql("SELECT max(id) FROM saltgate.keys")

    start = time.monotonic()
    with serving(rig.binaries, flags, etc / "saltgate", etc / "pki/master.pub") as daemon:
        yield Figure("until it listened", time.monotonic() - start, "s")
        while not last.exists() and time.monotonic() < start + 10 * PATIENCE_SECONDS:
            time.sleep(0.1)
        wait_until("every file", lambda: sum(1 for _ in accepted.iterdir()) == count)
        yield Figure(
            f"until {count:,} keys were files", time.monotonic() - start, "s", ("under", 60)
        )
        time.sleep(2)
        yield Figure("peak memory", daemon.peak_bytes() / MEGABYTE, "MB", ("under", 150))

    database.sql(f"DELETE FROM saltgate.keys WHERE id = '{last.name}'")
    start = time.monotonic()
    with serving(rig.binaries, flags, etc / "saltgate", etc / "pki/master.pub") as daemon:
        yield Figure("the next start: until it listened", time.monotonic() - start, "s")
        yield Figure("the next start: revoked files left", int(last.exists()), "", ("exactly", 0))
        yield Figure("the next start: peak memory", daemon.peak_bytes() / MEGABYTE, "MB")
        wait_until("a rotation for the missed deletion", (etc / "cache/.dfn").exists)
        (etc / "cache/.dfn").unlink()
        rig.server.tell("stop")
        rig.server.tell("start")
        database.sql("DELETE FROM saltgate.keys WHERE id = 'web1.example.com'")
        seconds = until((etc / "cache/.dfn").exists) / 1000
        yield Figure("after an outage: until a rotation was asked for", seconds, "s", ("under", 2))


def until(condition: Callable[[], bool]) -> float:
    """In milliseconds."""
    start = time.perf_counter()
    while not condition():
        if time.perf_counter() > start + PATIENCE_SECONDS:
            raise BenchError("a change never reached the other master")
        time.sleep(0.001)
    return 1000 * (time.perf_counter() - start)


def spreading(rig: MastersRig) -> Iterator[Figure]:
    """From a change of a file on one master until the same change on the other."""
    database, times = rig.server.database(), dict[str, list[float]]()
    with rig.master(database) as here, rig.master(database) as there:

        def timed(name: str, minion: str, change: Callable[[Path], object]) -> None:
            mine, theirs = (it.folder / "pki/minions" / minion for it in (here, there))
            was_there = theirs.exists()
            change(mine)
            times.setdefault(name, []).append(until(lambda: theirs.exists() != was_there))

        def delete_with_event(path: Path) -> None:
            path.unlink()
            here.fire("salt/key", act="delete", id=path.name)

        for number in range(rig.scaled(CHANGES)):
            for name in (f"a{number}", f"b{number}"):
                timed("accept", name, lambda path: path.write_text(rig.public_key()))
            timed("revoke, with salt-key's event", f"a{number}", delete_with_event)
            timed("revoke, with rm", f"b{number}", Path.unlink)
    for name, each in times.items():
        worst = statistics.quantiles(each * 2, n=100, method="inclusive")[98]
        yield Figure(f"{name}: median", statistics.median(each), "ms")
        yield Figure(f"{name}: 99th percentile", worst, "ms", ("under", 2000))


SCENARIOS = {"warm": warm, "fill": fill, "spreading": spreading}


def main() -> bool:
    options = parse_scenarios(scenario_parser(__doc__, SCENARIOS), SCENARIOS)
    binaries, missed = options.binaries or build_release(), 0
    with tempfile.TemporaryDirectory(prefix="masters-") as name, postgres("--durable") as server:
        print(f"Salt {RELEASE}, and PostgreSQL {server.sql('SHOW server_version')} by default.")
        rig = MastersRig(binaries, Stores(binaries, Path(name)), options.scale, server, Path(name))
        for scenario in options.scenarios:
            print(f"\n{scenario}: {SCENARIOS[scenario].__doc__}", flush=True)
            missed += show(SCENARIOS[scenario](rig))
    print(f"\nTargets missed: {missed}.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
