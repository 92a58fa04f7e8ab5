"""A real minion's jobs while a simulated fleet arrives."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from beside.rig import POOLED_RELEASE, RELEASE, Rig
from beside.watch import Watch, idle_ping, watch
from harness.chart import Curve
from harness.figures import MEGABYTE, Bound, Figure, ratio

STORM_MINIONS, COLD_MINIONS = 10_000, 1_000
# A master on its own would take many minutes, or never finish.
CAP_SECONDS = 30
IDLE_PINGS = 11
# A ping costs as much CPU as three pillars, on the master's cores. The storm is short and needs
# more of them.
STORM_PAUSE, COLD_PAUSE = 0.25, 8.0
# Few enough that all sign in within their 5 s, and then keep every worker busy with pillar.
BURST = 150
WARM_UP_MINIONS = 12
WITH, WITHOUT = "with saltgate", "without"


def ping_figures(label: str, idle: float, seen: Watch, most: int | None) -> Iterator[Figure]:
    def judged(limit: int | None) -> tuple[Bound, float] | None:
        return None if most is None or limit is None else ("at most", limit)

    median = statistics.median(seen.pings)
    yield Figure(f"{label}: test.ping, idle", 1000 * idle, "ms")
    yield Figure(f"{label}: test.ping, median of {len(seen.pings)}", 1000 * median, "ms")
    yield Figure(f"{label}: test.ping, slowest", 1000 * max(seen.pings), "ms")
    yield Figure(f"{label}: median against idle", ratio(median, idle), "x", judged(most))
    yield Figure(f"{label}: pings with no answer", seen.unanswered, "", judged(0))


def curve(label: str, report: Any) -> Curve:
    step, seconds = report["timeline"]["step_seconds"], report["seconds"]
    totals = enumerate(itertools.accumulate(report["timeline"]["signed_in"]), 1)
    points = [(0.0, 0.0), *((min(number * step, seconds), total) for number, total in totals)]
    return Curve(f"{label}: {report['signed_in']:,} in {seconds:.3g} s", points)


def storm(rig: Rig) -> Iterator[Figure]:
    """10,000 accepted minions sign in again, all at once."""
    site, minions = rig.site(), rig.scaled(STORM_MINIONS)
    rig.accept(site.master, minions)
    # The master goes last, since it does not recover.
    for label, way in ((WITH, site.through), (WITHOUT, site.direct)):
        gated, fleet = way is site.through, rig.fleet(way, minions)
        idle = idle_ping(site, way, rig.scaled(IDLE_PINGS))
        cap = [] if gated else ["--timeout", CAP_SECONDS]
        seen = watch(site, way, fleet.command(*fleet.known(), "--retry", "salt", *cap), STORM_PAUSE)
        everyone: tuple[Bound, float] | None = ("exactly", minions) if gated else None
        yield Figure(f"{label}: minions signed in", seen.report["signed_in"], "", everyone)
        yield Figure(f"{label}: in", seen.report["seconds"], "s")
        yield from ping_figures(label, idle, seen, 3 if gated else None)
        yield Figure(f"{label}: master's memory before", seen.memory_before / MEGABYTE, "MB")
        growth = f"{label}: its growth at the peak"
        yield Figure(growth, seen.memory_growth, "%", ("under", 10) if gated else None)
        rig.storm_curves.append(curve("With saltgate" if gated else "Master alone", seen.report))


def rate_after_sign_ins(report: Any) -> float:
    """Pillars a second from when the master had nothing else to do, or overall if that is more."""
    pillar = report["pillar"]
    step, served = pillar["timeline"]["step_seconds"], pillar["timeline"]["served"]
    first = math.ceil(report["seconds"] / step)
    overall: float = pillar["served"] / pillar["seconds"]
    # Over a shorter time, replies that come together would pass for a rate.
    rest = pillar["seconds"] - first * step
    return max(overall, sum(served[first:]) / rest if rest > pillar["seconds"] / 2 else 0)


def cold_start_on(rig: Rig, release: str, caps_both: bool) -> Iterator[Figure]:
    site, minions = rig.site(release), rig.scaled(COLD_MINIONS)
    rig.accept(site.master, minions)
    # From either side of the run, since the machine's speed drifts.
    bests: list[float] = []

    def start(gated: bool, count: int, pause: float | None, capped: bool) -> Watch:
        way = site.through if gated else site.direct
        fleet = rig.fleet(way, min(count, minions))
        flags = [*fleet.known("cold-start"), "--retry", "salt"]
        cap = ["--timeout", CAP_SECONDS] if capped else []
        return watch(site, way, fleet.command(*flags, *cap), pause)

    def best_rate(when: str) -> Iterator[Figure]:
        burst = start(False, BURST, None, False)
        bests.append(rate_after_sign_ins(burst.report))
        yield Figure(f"master's best {when}: pillars a second, with no pings", bests[-1])
        yield Figure(f"master's best {when}: cores that it used", burst.master_cores)

    start(False, WARM_UP_MINIONS, None, False)
    yield from best_rate("before")
    # Both now, since a capped run leaves the master busy.
    idle = [idle_ping(site, way, rig.scaled(IDLE_PINGS)) for way in (site.direct, site.through)]
    for label, gated in ((WITH, True), (WITHOUT, False)):
        capped = caps_both or not gated
        seen = start(gated, minions, COLD_PAUSE, capped)
        if gated:
            # saltgate has dropped what was left of its queue, so these wait for little.
            idle_ping(site, site.direct, 1)
            yield from best_rate("after")
        pillar = seen.report["pillar"]
        everyone: tuple[Bound, float] | None = None if capped else ("exactly", minions)
        yield Figure(f"{label}: minions signed in", seen.report["signed_in"], "", everyone)
        yield Figure(f"{label}: pillars served", pillar["served"], "", everyone)
        yield Figure(f"{label}: in", pillar["seconds"], "s")
        rate = ratio(pillar["served"], pillar["seconds"])
        yield Figure(f"{label}: pillars a second", rate)
        share = 100 * ratio(rate, statistics.mean(bests))
        yield Figure(f"{label}: of the best rate", share, "%", ("at least", 90) if gated else None)
        yield Figure(f"{label}: cores that the master used", seen.master_cores)
        yield from ping_figures(label, idle[gated], seen, 5 if gated else None)


def cold_start(rig: Rig) -> Iterator[Figure]:
    """1,000 accepted minions start at once: each signs in and fetches its pillar."""
    return cold_start_on(rig, RELEASE, caps_both=False)


def pools(rig: Rig) -> Iterator[Figure]:
    """The first 30 s of that on Salt 3008.7, which has a pool of its own for sign-ins."""
    return cold_start_on(rig, POOLED_RELEASE, caps_both=True)
