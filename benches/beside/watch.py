"""Runs loadgen, and meanwhile pings a real minion and weighs the master."""

import json
import statistics
import subprocess
import time
from dataclasses import dataclass, field
from typing import Any

from beside.rig import Site, Way
from harness.process import BenchError, Command

SAMPLE_SECONDS = 0.5
# How long a ping may outlast the load before it is written off.
GRACE_SECONDS = 5


@dataclass
class Watch:
    # loadgen's JSON.
    report: Any = None
    # An unanswered ping is here with the time that it had waited.
    pings: list[float] = field(default_factory=list)
    unanswered: int = 0
    memory_before: int = 0
    memory_peak: int = 0
    master_cores: float = 0

    @property
    def memory_growth(self) -> float:
        return 100 * (self.memory_peak / self.memory_before - 1)


def idle_ping(site: Site, way: Way, count: int) -> float:
    """The median, after a round that lets each of the master's workers load its modules."""
    answers = [site.probe.ask("ping", way.minion) for _ in range(3 + count)]
    if not all(answer.result for answer in answers):
        raise BenchError("a minion of an idle master did not answer test.ping")
    return statistics.median(answer.seconds for answer in answers[-count:])


def watch(site: Site, way: Way, command: Command, pause: float | None) -> Watch:
    """Ping from the moment that the load starts, `pause` seconds apart, or with None not at all."""
    seen, words = Watch(), [str(word) for word in (*command, "--announce")]
    seen.memory_before = seen.memory_peak = site.master.memory_bytes()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as load:
        try:
            assert load.stderr
            notices = ""
            while "the clock has started" not in notices and (line := load.stderr.readline()):
                notices += line
            started, cpu_before = time.monotonic(), site.master.cpu_seconds()
            if pause is not None:
                ping_during(load, site, way, pause, seen)
            report, rest = load.communicate()
        finally:
            load.kill()
    # Status 1 comes with a report: some minions did not get in.
    if load.returncode not in (0, 1):
        raise BenchError(f"{' '.join(words)} failed:\n{notices}{rest}")
    seen.master_cores = (site.master.cpu_seconds() - cpu_before) / (time.monotonic() - started)
    seen.report = json.loads(report)
    site.is_spent |= seen.report["ended"] != "complete"
    return seen


def ping_during(
    load: subprocess.Popen[str], site: Site, way: Way, pause: float, seen: Watch
) -> None:
    def weigh() -> None:
        seen.memory_peak = max(seen.memory_peak, site.master.memory_bytes())

    while True:
        sent = last_load = time.monotonic()
        site.probe.send("ping", way.minion)
        while (answer := site.probe.receive(SAMPLE_SECONDS)) is None:
            weigh()
            if load.poll() is None:
                last_load = time.monotonic()
            elif time.monotonic() > last_load + GRACE_SECONDS:
                seen.pings.append(time.monotonic() - sent)
                seen.unanswered += 1
                site.is_spent = True
                return
        seen.pings.append(answer.seconds)
        seen.unanswered += not answer.result
        weigh()
        try:
            load.wait(pause)
        except subprocess.TimeoutExpired:
            continue
        weigh()
        return
