"""What the processor's speed comes to: in a first run, under a light load, and on more cores."""

import contextlib
import json
import os
import statistics
import time
from collections.abc import Iterator

from harness.daemon import saltgate
from harness.figures import Figure, ratio
from harness.fleet import CALM_IN_FLIGHT, Fleet, Run
from harness.process import output_of
from harness.profile import NoProfileError, profile
from scenarios.rig import FLEET, Rig, all_in

ROUND = 1500
TURNS = 3


def first_run(rig: Rig) -> Iterator[Figure]:
    """`loadgen --minions 10000`, as a newcomer runs it."""
    started = time.monotonic()
    command = [rig.binaries / "loadgen", "--json", "--minions", rig.scaled(FLEET)]
    report = json.loads(output_of(command))
    whole = time.monotonic() - started
    own, servers = (report[side]["cpu_seconds"] for side in ("loadgen", "server"))
    yield Figure("reported", float(report["seconds"]), "s")
    yield Figure("the whole command", whole, "s")
    yield Figure(
        "time, whole against reported", ratio(whole, report["seconds"]), "x", ("at most", 2)
    )
    yield Figure("the server's CPU", float(servers), "s")
    yield Figure("loadgen's CPU", float(own), "s")
    yield Figure("CPU, loadgen against the server", ratio(own, servers), "x", ("at most", 0.5))


def light_load(rig: Rig) -> Iterator[Figure]:
    """Known minions with few in flight, against a full load."""
    minions = rig.scaled(ROUND)
    runs: dict[int, list[Run]] = {in_flight: [] for in_flight in (1, 2, 4, CALM_IN_FLIGHT)}
    with saltgate(rig.binaries, rig.stores.holding(minions)) as daemon:
        fleet = Fleet(rig.binaries, daemon, minions)
        yield all_in(fleet.calm())
        for in_flight, each in [*runs.items()] * TURNS:
            each.append(fleet.run(*fleet.known(), "--in-flight", in_flight).complete())
    for in_flight, each in runs.items():
        rate = statistics.median(ratio(minions, run.cpu_seconds) for run in each)
        yield Figure(f"sign-ins per CPU second, {in_flight} in flight", rate)


@contextlib.contextmanager
def only_cores(count: int) -> Iterator[None]:
    """Processes that start meanwhile keep to so many cores."""
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(every)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, every)


def cores(rig: Rig) -> Iterator[Figure]:
    """The daemon and its load on one core, against both on two. Then the serial share."""
    minions = rig.scaled(2 * ROUND)
    state = rig.stores.holding(minions)
    rates: dict[int, list[float]] = {1: [], 2: []}
    for count, each in [*rates.items()] * TURNS:
        with only_cores(count), saltgate(rig.binaries, state) as daemon:
            fleet = Fleet(rig.binaries, daemon, minions)
            fleet.calm()
            each.append(ratio(minions, fleet.calm().seconds))
    one, two = map(statistics.median, rates.values())
    yield Figure("sign-ins a second, on one core", one)
    yield Figure("sign-ins a second, on two cores", two)
    yield Figure("two cores against one", ratio(two, one), "x")
    with saltgate(rig.binaries, state) as daemon:
        fleet = Fleet(rig.binaries, daemon, minions)
        yield all_in(fleet.calm())
        try:
            samples = profile(
                daemon.pid, fleet.command(*fleet.known(), "--in-flight", CALM_IN_FLIGHT)
            )
        except NoProfileError as error:
            print(f"  No profile: {error}.")
            return
    on_io = sum(sample.thread == "io" for sample in samples)
    yield Figure("CPU time on the I/O threads", 100 * on_io / len(samples), "%")
    serial = sum(not sample.is_parallel() for sample in samples)
    yield Figure("CPU time that may be serial, at most", 100 * serial / len(samples), "%")
