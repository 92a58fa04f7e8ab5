#!/usr/bin/env python3
"""Measure a stock salt-master with and without saltgate, and print each figure beside its target.

The master, saltgate and the minions run on loopback, and keep their files under TMPDIR, whose
path must be short. The exit status is 0 if all targets are met, 1 if not, and 2 after an error.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

from beside import crowds, listing, relaying, waiting
from beside.master import WORKERS
from beside.rig import RELEASE, VERIFIED_SHARE, Rig
from harness import chart
from harness.figures import show
from harness.options import parse_scenarios, scenario_parser
from harness.process import build_release, run_command

# Those that swamp a master come last, so that the first five share one.
SCENARIOS = {
    "relay": relaying.relay,
    "leaks": relaying.leaks,
    "slow-pillar": waiting.slow_pillar,
    "large-returns": waiting.large_returns,
    "storm": crowds.storm,
    "cold-start": crowds.cold_start,
    "pools": crowds.pools,
    "patient": waiting.patient,
    "key-listing": listing.key_listing,
}

METHOD = f"""\
Salt {RELEASE} with {WORKERS} workers, on ZeroMQ. One real minion connects through saltgate.
For the figures without saltgate, another one and the load use the master's own port,
and a crowd stops after {crowds.CAP_SECONDS} s. A ping with no answer counts as the time it waited.
Calls are timed inside one long-lived Salt client, so Python's start-up is not in them.
Simulated minions resend as Salt's do, and {VERIFIED_SHARE:.0%} of them decrypt their replies."""


def parse_options() -> argparse.Namespace:
    parser = scenario_parser(__doc__, SCENARIOS)
    parser.add_argument("--svg", type=Path, metavar="FILE", help="draw the storm")
    options = parse_scenarios(parser, SCENARIOS)
    if options.svg and "storm" not in options.scenarios:
        parser.error("--svg draws the storm scenario: add it")
    if options.svg and not options.svg.parent.is_dir():
        parser.error(f"--svg: there is no folder {options.svg.parent}")
    return options


def draw_storm(rig: Rig, cores: int) -> str:
    title = f"{rig.scaled(crowds.STORM_MINIONS):,} minions sign in again at once"
    caption = (
        f"salt-master {RELEASE} with {WORKERS} workers, on {cores} cores shared with the load."
        f" The master alone is given {crowds.CAP_SECONDS} s."
    )
    return chart.compare(title, caption, "Minions signed in", rig.storm_curves)


def main() -> bool:
    options = parse_options()
    binaries = options.binaries or build_release()
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, shared by the master, saltgate, the minions and the load.\n{METHOD}")
    if options.scale < 1:
        print(f"At scale {options.scale} this is a trial: the targets are for the full size.")

    most = crowds.STORM_MINIONS if "storm" in options.scenarios else crowds.COLD_MINIONS
    missed, started = 0, time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="front-") as folder,
        contextlib.closing(Rig(binaries, Path(folder), options.scale, most)) as rig,
    ):
        for name in options.scenarios:
            print(f"\n{name}: {SCENARIOS[name].__doc__}", flush=True)
            missed += show(SCENARIOS[name](rig))
            if name == "storm" and options.svg:
                options.svg.write_text(draw_storm(rig, cores))
    print(f"\nTargets missed: {missed}. The run took {time.monotonic() - started:.0f} s.")
    return missed == 0


if __name__ == "__main__":
    run_command(main)
