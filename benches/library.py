#!/usr/bin/env python3
"""Measure a gate inside another program: against the daemon, and against Salt's own code.

The exit status is 1 if a figure misses its target, and 2 after an error.
"""

import argparse
import contextlib
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.daemon import saltgate
from harness.figures import Figure, ratio, show
from harness.fleet import Fleet
from harness.process import (
    LOOPBACK,
    REPOSITORY,
    Server,
    build_release,
    output_of,
    run_command,
    running,
)

SALT_RELEASES = ("3006.30", "3007.17", "3008.7")
MANIFEST = ("--manifest-path", REPOSITORY / "Cargo.toml")


@contextlib.contextmanager
def example_master(binaries: Path, state: Path) -> Iterator[Server]:
    log, anywhere = state.with_suffix(".log"), f"{LOOPBACK}:0"
    flags = ["--state-dir", state, "--listen", anywhere, "--publish-listen", anywhere]

    def port() -> int:
        found = re.search(r"listening on \S+:(\d+),", log.read_text())
        return int(found[1]) if found else 0

    with running([binaries / "examples/master", *flags], log, port) as pid:
        yield Server(pid, port(), state / "master.pub")


def sign_ins(binaries: Path, folder: Path, minions: int, rounds: int) -> Iterator[Figure]:
    with (
        saltgate(binaries, folder / "daemon", {"auto_accept": True}) as daemon,
        example_master(binaries, folder / "host") as host,
    ):
        fleets = [Fleet(binaries, server, minions) for server in (daemon, host)]
        for fleet in fleets:
            fleet.enrol()
        rates: list[list[float]] = [[], []]
        for number in range(rounds):
            # They take turns to go first, so that a drift in the machine favours neither.
            for place in (number % 2, 1 - number % 2):
                fleet = fleets[place]
                run = fleet.calm()
                rates[place].append(ratio(run.signed_in, run.cpu_seconds))
    for name, figures in zip(("the daemon", "the example master"), rates, strict=True):
        yield Figure(f"sign-ins per CPU second: {name}", round(statistics.median(figures)))
    ratios = [ratio(ours, theirs) for theirs, ours in zip(*rates, strict=True)]
    yield Figure("embedded against the daemon: lowest round", min(ratios), "x")
    yield Figure("embedded against the daemon: highest round", max(ratios), "x")
    median = round(statistics.median(ratios), 2)
    yield Figure("embedded against the daemon: median", median, "x", ("at least", 1))


def requests(folder: Path) -> Iterator[Figure]:
    ours = float(output_of(["cargo", "bench", *MANIFEST, "--bench", "requests"]).split()[-2])
    yield Figure("a request and its reply: saltgate", ours, "µs")
    times = []
    for release in SALT_RELEASES:
        venv = Path(output_of([REPOSITORY / "tests/interop/install", release]).strip())
        script = REPOSITORY / "benches/beside/salt_requests.py"
        (folder / release).mkdir()
        times.append(float(output_of([venv / "bin/python", "-P", script, folder / release])))
        yield Figure(f"a request and its reply: Salt {release}", times[-1], "µs")
    yield Figure("saltgate against the fastest Salt", min(times) / ours, "x", ("at least", 10))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minions", type=int, default=2000, help="sign-ins in each round")
    parser.add_argument("--rounds", type=int, default=6, help="timed rounds for each server")
    options = parser.parse_args()
    if min(options.minions, options.rounds) < 1:
        parser.error("--minions and --rounds must be at least 1")
    binaries = build_release()
    output_of(["cargo", "build", *MANIFEST, "--release", "--example", "master"])
    with tempfile.TemporaryDirectory() as folder:
        missed = show(sign_ins(binaries, Path(folder), options.minions, options.rounds))
        return missed + show(requests(Path(folder))) == 0


if __name__ == "__main__":
    run_command(main)
