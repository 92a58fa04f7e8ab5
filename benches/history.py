#!/usr/bin/env python3
"""Measure what the history costs sign-ins, and how fast it answers, each beside its target.

State is kept under TMPDIR, which should be on a real disk. The exit status is 0 if all targets are
met, 1 if not, and 2 after an error.
"""

import contextlib
import hashlib
import json
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from beside.master import write_settings
from harness.daemon import Daemon, saltgate
from harness.figures import Figure, ratio, show
from harness.fleet import Fleet
from harness.options import parse_scenarios, scenario_parser
from harness.process import REPOSITORY, BenchError, Command, build_release, output_of, run_command
from harness.stores import Stores, key_files
from scenarios.rig import Rig

SALT_RELEASE = "3006.30"
MINIONS = 4000
ROUNDS = 7
SMALL_FLEET, LARGE_FLEET = 1000, 100_000


def command(rig: Rig, state: Path, *words: object) -> Command:
    flags = ("--state-dir", state, "--config", state.with_suffix(".toml"))
    return [rig.binaries / "saltgate", *words, *flags]


def thread_seconds(daemon: Daemon, name: str = "") -> float:
    """The CPU time of the threads whose names start so, to the nanosecond."""
    tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
    chosen = (task for task in tasks if (task / "comm").read_text().startswith(name))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in chosen) / 1e9


def sign_ins(rig: Rig) -> Iterator[Figure]:
    """Known minions, with the history on and off by turns."""
    minions = rig.scaled(MINIONS)
    states = [rig.stores.copy_holding(minions) for _ in range(2)]

    def cost(daemon: Daemon, state: Path) -> tuple[float, float]:
        fleet, before = Fleet(rig.binaries, daemon, minions), thread_seconds(daemon)
        run = fleet.calm()
        # This has the last batch written, so that it is counted.
        output_of(command(rig, state, "why", "nobody"))
        return run.seconds, thread_seconds(daemon) - before

    with (
        saltgate(rig.binaries, states[0]) as on,
        saltgate(rig.binaries, states[1], {"history": False}) as off,
    ):
        sides, rounds = [(on, states[0]), (off, states[1])], []
        for number in range(ROUNDS):
            order = 1 if number % 2 else -1
            rounds.append([cost(*side) for side in sides[::order]][::order])
        yield Figure("sign-ins that the history lost", on.metric("history_dropped_total"))
        share = 100 * ratio(thread_seconds(on, "history"), thread_seconds(on))
    seconds = statistics.median(with_it[0] for with_it, _ in rounds)
    yield Figure("sign-ins a second, with the history", ratio(minions, seconds))
    yield Figure("the history writer's share of the daemon's CPU", share, "%")
    for place, name in enumerate(("time", "CPU")):
        times = statistics.median(ratio(one[place], other[place]) for one, other in rounds)
        yield Figure(f"{name}, with the history against without", times, "x", ("at most", 1.05))


def fill(rig: Rig, minions: int) -> Path:
    """A folder in which each minion was pending and then got in. Far quicker than sign-ins."""
    state, key = rig.stores.empty(), key_files(rig.stores.holding(1), "accepted")[0].read_text()
    finger = hashlib.sha256("".join(f"{line}\n" for line in key.splitlines()[1:-1]).encode())
    with saltgate(rig.binaries, state):
        pass
    names = [f"node-{number:06}.example.com" for number in range(minions)]
    for name in names:
        folder = state / "keys" / hashlib.sha256(name.encode()).hexdigest()[:2] / "accepted"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(key)
    row = "(?1, '10.0.0.1', ?2, ?3, ?2 = 'accepted', ?4, ?4, 1, 'zeromq', 3, NULL)"
    rows = (
        (name, outcome, finger.digest(), time.time_ns() // 1000)
        for name in names
        for outcome in ("pending", "accepted")
    )
    with contextlib.closing(sqlite3.connect(state / "history/history.db")) as history, history:
        history.executemany(f"INSERT INTO sightings VALUES {row}", rows)
    return state


def median_seconds(commands: Mapping[str, Command], rounds: int) -> dict[str, float]:
    """The commands take turns, so that a busy spell falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, words in commands.items():
            start = time.perf_counter()
            output_of(words)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def answers(rig: Rig) -> Iterator[Figure]:
    """`why` in a small fleet and a large one, and `minions` against salt-key."""
    sizes = rig.scaled(SMALL_FLEET), rig.scaled(LARGE_FLEET)
    small, large = (fill(rig, size) for size in sizes)
    etc = rig.stores.empty()
    write_settings(etc / "master")
    for folder in ("minions", "minions_pre", "minions_rejected", "minions_denied"):
        (etc / "pki" / folder).mkdir()
    for key in key_files(large, "accepted"):
        (etc / "pki/minions" / key.name).hardlink_to(key)
    venv = Path(output_of([REPOSITORY / "tests/interop/install", SALT_RELEASE]).strip())
    ours = command(rig, large, "minions")
    theirs = [venv / "bin/salt-key", "-c", etc, "-L"]

    with saltgate(rig.binaries, small), saltgate(rig.binaries, large):
        for kind, name in (("known", "node-000000"), ("mistyped", "ndoe-000000")):
            asked = {
                f"{size:,}": command(rig, state, "why", f"{name}.example.com")
                for size, state in zip(sizes, (small, large), strict=True)
            }
            medians = median_seconds(asked, 21)
            for size, seconds in medians.items():
                yield Figure(f"why, for a {kind} id among {size}", 1000 * seconds, "ms")
            few, many = medians.values()
            yield Figure("large fleet against small", ratio(many, few), "x", ("at most", 2))
        listed = json.loads(output_of([*ours, "--json"]))
        seen = sum(minion["address"] is not None for minion in listed)
        yield Figure("minions listed with an address", seen, target=("exactly", sizes[1]))
        if output_of(theirs).count("node-") != sizes[1]:
            raise BenchError("salt-key does not list the same keys")
        medians = median_seconds({"saltgate minions": ours, "salt-key -L": theirs}, 3)
    yield from (Figure(name, seconds, "s") for name, seconds in medians.items())
    yield Figure(f"against salt-key {SALT_RELEASE}", ratio(*medians.values()), "x", ("under", 1))


SCENARIOS = {"sign-ins": sign_ins, "answers": answers}


def main() -> bool:
    options = parse_scenarios(scenario_parser(__doc__, SCENARIOS), SCENARIOS)
    binaries, missed = options.binaries or build_release(), 0
    with tempfile.TemporaryDirectory(prefix="saltgate-history-") as folder:
        rig = Rig(binaries, Stores(binaries, Path(folder)), options.scale)
        for name in options.scenarios:
            print(f"{name}: {SCENARIOS[name].__doc__}", flush=True)
            missed += show(SCENARIOS[name](rig))
            print()
    print(f"Targets missed: {missed}.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
