"""Whole fleets that arrive at once."""

import statistics
from collections.abc import Iterator

from harness.daemon import Daemon, saltgate
from harness.figures import MEGABYTE, Bound, Figure, ratio
from harness.fleet import Fleet, Run
from scenarios.rig import FLEET, Rig, all_in

LARGE_FLEET = 100_000
MINION_TIMEOUT_SECONDS = 5
OVERLOAD_FACTOR = 5
# The minions that the serving rate is measured with.
RATE_SAMPLE = 1000
# An easy pace takes this many times as long as the server needs.
EASE = 2


def peak_memory(daemon: Daemon, limit: int) -> Figure:
    return Figure("peak memory", daemon.peak_bytes() / MEGABYTE, "MB", ("under", limit))


def timing(run: Run) -> Iterator[Figure]:
    if run.in_flight < run.minions:
        yield Figure("in each wave", run.in_flight)
    yield Figure("until the last was in", run.seconds, "s")
    yield Figure("resends", run.retries)


def cpu_against(easy: Run, stormy: Run) -> Iterator[Figure]:
    easy_cost, storm_cost = (1000 * run.cpu_seconds / run.minions for run in (easy, stormy))
    yield Figure("CPU for each minion, in the storm", storm_cost, "ms")
    yield Figure("CPU for each minion, at half the storm's rate", easy_cost, "ms")
    yield Figure(
        "CPU, storm against easy pace", ratio(storm_cost, easy_cost), "x", ("at most", 1.3)
    )


def first_contact(rig: Rig) -> Iterator[Figure]:
    """New minions, each synced to disk before its reply, against known ones."""
    minions, state = rig.scaled(FLEET), rig.stores.empty()
    with saltgate(rig.binaries, state, {"auto_accept": True}) as daemon:
        fleet = Fleet(rig.binaries, daemon, minions)
        new = fleet.run("--retry", "salt")
        yield all_in(new)
        known = fleet.storm().complete()
    rig.stores.remember(minions, state)
    yield Figure("first contacts", new.seconds, "s")
    yield Figure("the same minions again, with a token", known.seconds, "s")
    yield Figure("time, new against known", ratio(new.seconds, known.seconds), "x", ("at most", 2))


def storm(rig: Rig) -> Iterator[Figure]:
    """Known minions all at once, against the same at an easy pace."""
    minions = rig.scaled(FLEET)
    state = rig.stores.holding(minions)
    with saltgate(rig.binaries, state) as daemon:
        stormy = Fleet(rig.binaries, daemon, minions).storm()
        yield all_in(stormy)
        yield from timing(stormy)
        yield peak_memory(daemon, 150)
    # A new daemon, so that both runs start with an empty key cache.
    with saltgate(rig.binaries, state) as daemon:
        easy = Fleet(rig.binaries, daemon, minions).steady(EASE * stormy.seconds).complete()
    yield from cpu_against(easy, stormy)


def overload(rig: Rig) -> Iterator[Figure]:
    """Five times what can be served in 5 s, with a 4096-bit master key."""
    sample = rig.scaled(RATE_SAMPLE)
    state = rig.stores.copy_holding(sample)
    with saltgate(rig.binaries, state, {"keysize": 4096}) as daemon:
        fleet = Fleet(rig.binaries, daemon, sample)
        # The first pass also pays for syncing each shard, which would understate the rate.
        fleet.storm().complete()
        calm = fleet.calm()
    rate = sample / calm.seconds
    yield Figure("serving rate", round(rate), "/s")
    with saltgate(rig.binaries, state) as daemon:
        easy = Fleet(rig.binaries, daemon, sample).steady(EASE * calm.seconds).complete()

    minions = rig.scaled(OVERLOAD_FACTOR * MINION_TIMEOUT_SECONDS * rate)
    full_state = rig.stores.copy_holding(minions)
    for name in ("master.pem", "master.pub"):
        (state / name).rename(full_state / name)
    with saltgate(rig.binaries, full_state) as daemon:
        stormy = Fleet(rig.binaries, daemon, minions).storm()
        yield all_in(stormy)
        yield from timing(stormy)
        yield peak_memory(daemon, 150)
        yield Figure(
            "requests shed before any RSA", daemon.metric("sign_ins_total", outcome="shed")
        )
        built = daemon.metric("replies_built_total")
    # A reply can be under way when its minion leaves, hence the allowance.
    yield Figure("replies built for each minion", built / minions, "x", ("at most", 1.01))
    yield from cpu_against(easy, stormy)


def large_fleet(rig: Rig) -> Iterator[Figure]:
    """Ten times the minions and the stored keys."""
    few, many = rig.scaled(FLEET), rig.scaled(LARGE_FLEET)
    # Both stores first, so that the storms are measured back to back.
    small_store, large_store = rig.stores.holding(few), rig.stores.holding(many)

    def small_storm() -> Run:
        with saltgate(rig.binaries, small_store) as daemon:
            return Fleet(rig.binaries, daemon, few).storm().complete()

    # A larger wave has more resends for each minion. Those of the small fleet's size show what
    # the size of the fleet and of the store costs by itself.
    before = small_storm()
    cases: list[tuple[str, list[object], tuple[Bound, float] | None]] = [
        ("the largest waves", [], None),
        ("ten waves", ["--waves", 10], ("at most", 1)),
    ]
    for name, flags, target in cases:
        with saltgate(rig.binaries, large_store) as daemon:
            large = Fleet(rig.binaries, daemon, many).storm(*flags)
            yield all_in(large, f"minions signed in, in {name}")
            stored = daemon.metric("keys", state="accepted")
            yield Figure("stored keys", stored, "", ("exactly", many))
            yield from timing(large)
            yield Figure("the server's CPU", large.cpu_seconds, "s")
            yield Figure("loadgen's CPU", large.own_cpu_seconds, "s")
            # The project's aim. It is judged where waves are of the usual size.
            alone = "the server's time, with two cores to itself"
            yield Figure(alone, large.cpu_seconds / 2, "s", target and ("under", 15))
            yield peak_memory(daemon, 150 if target else 500)
        # One from either side, since the machine's speed drifts.
        small = [before, before := small_storm()]
        seconds = statistics.mean(run.seconds for run in small)
        yield Figure(f"until the last of {few:,} was in", seconds, "s")
        cpu = ratio(large.cpu_seconds / many, statistics.mean(r.cpu_seconds for r in small) / few)
        yield Figure("CPU for each minion, large fleet against small", cpu, "x")
        time = ratio(large.seconds / many, seconds / few)
        yield Figure("time for each minion, large fleet against small", time, "x", target)
