"""What the relay costs a request, and what requests leave behind in it."""

import filecmp
import os
import statistics
import time
from collections.abc import Callable, Iterator

from beside.rig import Rig, Site, Way
from harness.daemon import Daemon
from harness.figures import MEGABYTE, Figure, ratio
from harness.process import BenchError

SMALL_PAIRS, FILE_PAIRS = 200, 15
FILE_BYTES = 50 * MEGABYTE
CALLS = JOBS = 1_000
# The first is warm-up.
ROUNDS = 5
SETTLING_SECONDS = 0.5


def relayed(gate: Daemon) -> int:
    series = gate.metrics().items()
    return round(sum(count for name, count in series if name.startswith("saltgate_relayed_total")))


def stock_mine(site: Site) -> None:
    site.through.caller.ask("call", site.through.minion, "mine.send", "test.ping")


def mine_get(site: Site, way: Way) -> float:
    answer = way.caller.ask("call", way.minion, "mine.get", site.through.minion, "test.ping")
    if answer.result != {site.through.minion: True}:
        raise BenchError(f"mine.get gave {answer.result!r}")
    return answer.seconds


def compare(name: str, site: Site, pairs: int, timed: Callable[[Way], float]) -> Iterator[Figure]:
    """The two ways take turns, and turns at going first. The first pair is warm-up."""
    times: dict[str, list[float]] = {site.through.minion: [], site.direct.minion: []}
    for pair in range(1 + pairs):
        for way in (site.through, site.direct)[:: 1 if pair % 2 else -1]:
            before = relayed(site.master.gate)
            times[way.minion].append(timed(way))
            if pair and (relayed(site.master.gate) > before) != (way is site.through):
                raise BenchError(f"{name} took the wrong way to the master")
    through, direct = (statistics.median(seconds[1:]) for seconds in times.values())
    yield Figure(f"{name}: without saltgate, median of {pairs}", 1000 * direct, "ms")
    yield Figure(f"{name}: with saltgate", 1000 * through, "ms")
    yield Figure(f"{name}: added", 100 * (ratio(through, direct) - 1), "%", ("under", 10))


def relay(rig: Rig) -> Iterator[Figure]:
    """A small request and a 50 MB file, by turns through saltgate and straight to the master."""
    site = rig.site()
    source, copy = site.master.folder / "files/large", site.master.folder / "copy"
    source.write_bytes(os.urandom(rig.scaled(FILE_BYTES)))

    def fetch(way: Way) -> float:
        answer = way.caller.ask("call", way.minion, "cp.get_file", "salt://large", str(copy))
        if not (answer.result and filecmp.cmp(source, copy, shallow=False)):
            raise BenchError("the file did not arrive whole")
        copy.unlink()
        return answer.seconds

    stock_mine(site)
    yield from compare("mine.get", site, rig.scaled(SMALL_PAIRS), lambda way: mine_get(site, way))
    yield from compare("cp.get_file", site, rig.scaled(FILE_PAIRS), fetch)


def at_rest(gate: Daemon) -> tuple[int, int]:
    """Descriptors and bytes, once the last job's process has had time to hang up."""
    time.sleep(SETTLING_SECONDS)
    return gate.descriptors(), gate.resident_bytes()


def leaks(rig: Rig) -> Iterator[Figure]:
    """1,000 mine.get calls and 1,000 jobs, half of which fail."""
    site = rig.site()
    gate, way = site.master.gate, site.through
    calls, pairs = rig.scaled(CALLS / ROUNDS), rig.scaled(JOBS / ROUNDS / 2)

    stock_mine(site)
    relayed_before, codes, samples = relayed(gate), [], []
    for _ in range(ROUNDS):
        for _ in range(calls):
            mine_get(site, way)
        codes += site.probe.ask("jobs", way.minion, ["test.ping", "test.exception"] * pairs).result
        samples.append(at_rest(gate))
    (warm_descriptors, warm_bytes), (descriptors, memory) = samples[0], samples[-1]
    each, requests = ROUNDS * pairs, ROUNDS * (calls + 2 * pairs)
    yield Figure("jobs that succeeded", codes.count(0), "", ("exactly", each))
    yield Figure("jobs that failed", len(codes) - codes.count(0), "", ("exactly", each))
    yield Figure("requests relayed", relayed(gate) - relayed_before, "", ("at least", requests))
    yield Figure("saltgate's descriptors after the first fifth", warm_descriptors)
    yield Figure("their growth from then on", descriptors - warm_descriptors, "", ("at most", 0))
    yield Figure("saltgate's memory after the first fifth", warm_bytes / MEGABYTE, "MB")
    yield Figure("its growth from then on", 100 * (memory / warm_bytes - 1), "%", ("under", 2))
